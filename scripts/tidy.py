"""Runs clang-tidy in parallel, skipping each file that passed before with the same inputs.

Passes are recorded outside the checkout, so that every clone shares them.
"""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scripts.shell import BUILD, JOBS, ROOT, capture

TIDY = "clang-tidy-22"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "clang-tidy"


def clang_tidy(files: list[Path]) -> bool:
    """Checks the translation units among `files`, and with them the headers they include."""
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    setup = capture(TIDY, "--version").stdout + (ROOT / ".clang-tidy").read_text()
    CACHE.mkdir(parents=True, exist_ok=True)

    def check(file: Path) -> bool:
        record = CACHE / _fingerprint(file, commands[file], setup)
        if record.exists():
            return True
        result = capture(TIDY, "--quiet", "-p", BUILD, file)
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
            return False
        record.touch()
        return True

    with ThreadPoolExecutor(JOBS) as pool:
        failed = [not passed for passed in pool.map(check, filter(commands.__contains__, files))]
    return not any(failed)


def _fingerprint(file: Path, command: str, setup: str) -> str:
    folders = [Path(folder) for folder in re.findall(r"(?:-I|-isystem )(\S+)", command)]
    headers = _project_includes(file, [f for f in folders if f.is_relative_to(ROOT)])
    text = "\0".join([setup, command, *(path.read_text() for path in sorted(headers))])
    return hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()


def _project_includes(file: Path, folders: list[Path]) -> set[Path]:
    """`file` and every header of the project, generated ones too, that it reaches."""
    found = {file}
    pending = [file]
    while pending:
        current = pending.pop()
        for name in re.findall(r'^\s*#\s*include\s+"([^"]+)"', current.read_text(), re.MULTILINE):
            candidates = ((folder / name).resolve() for folder in [current.parent, *folders])
            header = next(filter(Path.is_file, candidates), None)
            if header and header not in found:
                found.add(header)
                pending.append(header)
    return found
