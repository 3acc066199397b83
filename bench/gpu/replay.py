"""Repeats on a GPU the runs that test/python/recording.py saved from the emulator."""

import json
import textwrap
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from bench.gpu.tool import Kiln, ToolError

SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]


class Run(NamedTuple):
    name: str
    arguments: list[str | Path]


def find(cases: Path, targets: Sequence[str]) -> list[Run]:
    """The runs that were compiled for any of `targets`."""
    recorded = sorted(cases.glob("*/*-inputs.npz"))
    runs = []
    for inputs in recorded:
        flags = json.loads(inputs.with_name("flags.json").read_text())
        if not set(flags[0].removeprefix("--target=").split(",")) & set(targets):
            continue
        number = inputs.name.partition("-")[0]
        outputs = inputs.with_name(f"{number}-outputs.npz")
        model = next(inputs.parent.glob("model.*"))
        files: list[str | Path] = [model, "--input", inputs, "--expect", outputs]
        runs.append(Run(f"{inputs.parent.name}/{number}", ["check", *files, *flags]))
    if not runs:
        raise ToolError(f"{cases} has no tests for this GPU; ./dev gpu-kit records them")
    if len(runs) < len(recorded):
        print(f"leaving out {len(recorded) - len(runs)} tests for other GPUs")
    return runs


def check(kiln: Kiln, runs: Sequence[Run], jobs: int, under: Sequence[str] = ()) -> bool:
    def attempt(run: Run) -> bool:
        try:
            kiln.run(*run.arguments, under=under)
        except ToolError as error:
            print(f"FAILED {run.name}\n{textwrap.indent(str(error)[:2000], '  ')}", flush=True)
            return False
        return True

    with ThreadPoolExecutor(jobs) as pool:
        passed = sum(pool.map(attempt, runs))
    print(f"{under[-1] if under else 'tests'}: {passed} of {len(runs)} passed", flush=True)
    return passed == len(runs)


def sanitize(kiln: Kiln, runs: Sequence[Run], jobs: int, sanitizer: str, count: int) -> bool:
    """The tools are slow, so each sees `count` runs that are spread over all."""
    sample = runs[:: -(-len(runs) // max(count, 1))]
    under = [sanitizer, "--error-exitcode", "1", "--tool"]
    results = [check(kiln, sample, jobs, [*under, tool]) for tool in SANITIZER_TOOLS]
    return all(results)
