"""Runs clang-tidy in parallel, skipping each unit that passed before with the same inputs.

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
# protoc's source is part of a unity build, so its header does not count as a system one.
OPTIONS = ("--quiet", f"--config-file={ROOT / '.clang-tidy'}", r"--exclude-header-filter=\.pb\.h$")
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "clang-tidy"


def clang_tidy(files: list[Path]) -> bool:
    """Checks the translation units that compile one of `files`, and the headers they include."""
    setup = capture(TIDY, "--version").stdout + (ROOT / ".clang-tidy").read_text()
    sources = {file for file in files if file.suffix != ".h"}
    CACHE.mkdir(parents=True, exist_ok=True)

    def check(entry: dict[str, str]) -> bool:
        unit, command = Path(entry["file"]).resolve(), entry["command"]
        folders = [Path(folder) for folder in re.findall(r"(?:-I|-isystem )(\S+)", command)]
        inputs = _project_includes(unit, [f for f in folders if f.is_relative_to(ROOT)])
        text = "\0".join([setup, command, *(path.read_text() for path in sorted(inputs))])
        record = CACHE / hashlib.sha256(text.replace(str(ROOT), "").encode()).hexdigest()
        if record.exists() or not inputs & sources:
            return True
        result = capture(TIDY, *OPTIONS, "-p", BUILD, unit)
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
            return False
        record.touch()
        return True

    database = json.loads((BUILD / "compile_commands.json").read_text())
    with ThreadPoolExecutor(JOBS) as pool:
        return all(list(pool.map(check, database)))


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
