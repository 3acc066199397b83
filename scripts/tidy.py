"""Runs clang-tidy in parallel, skipping each file that passed before with the same inputs.

Most of a file's time goes to MLIR's headers, so files with the same flags are read as one.
Passes are recorded outside the checkout, so that every clone shares them.
"""

import hashlib
import json
import os
import re
import shlex
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from subprocess import CompletedProcess
from tempfile import NamedTemporaryFile

from scripts.shell import BUILD, JOBS, ROOT, capture

TIDY = "clang-tidy-22"
BATCH = 8
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "clang-tidy"


def clang_tidy(files: list[Path]) -> bool:
    """Checks the translation units among `files`, and with them the headers they include."""
    database = json.loads((BUILD / "compile_commands.json").read_text())
    commands = {Path(entry["file"]).resolve(): entry["command"] for entry in database}
    setup = capture(TIDY, "--version").stdout + (ROOT / ".clang-tidy").read_text()
    CACHE.mkdir(parents=True, exist_ok=True)

    records = {f: CACHE / _fingerprint(f, commands[f], setup) for f in files if f in commands}
    batches: dict[tuple[str, ...], list[Path]] = defaultdict(list)
    for file, record in records.items():
        if not record.exists():
            batches[_flags(commands[file])].append(file)

    def check(flags: tuple[str, ...], batch: list[Path]) -> bool:
        result = _run_together(flags, batch)
        # Files whose private names clash cannot be read as one.
        if len(batch) > 1 and "[clang-diagnostic-error]" in result.stdout:
            halves = batch[: len(batch) // 2], batch[len(batch) // 2 :]
            return all([check(flags, half) for half in halves])  # noqa: C419
        if result.returncode:
            print(result.stdout or result.stderr, flush=True)
            return False
        for file in batch:
            records[file].touch()
        return True

    work = [
        (flags, batch[start : start + BATCH])
        for flags, batch in batches.items()
        for start in range(0, len(batch), BATCH)
    ]
    with ThreadPoolExecutor(JOBS) as pool:
        return all(list(pool.map(lambda item: check(*item), work)))


def _flags(command: str) -> tuple[str, ...]:
    """The compiler and its options, without the `-o OBJECT -c SOURCE` at the end."""
    words = shlex.split(command)
    return tuple(words[: words.index("-o")])


def _run_together(flags: tuple[str, ...], files: list[Path]) -> CompletedProcess[str]:
    options = ["--quiet", f"--config-file={ROOT / '.clang-tidy'}"]
    with NamedTemporaryFile("w", suffix=files[0].suffix, dir=BUILD) as unit:
        unit.writelines(f'#include "{f}" // NOLINT(bugprone-suspicious-include)\n' for f in files)
        unit.flush()
        source = files[0] if len(files) == 1 else unit.name
        return capture(TIDY, *options, source, "--", *flags[1:])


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
