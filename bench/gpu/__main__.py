"""Runs the numerical tests, compute-sanitizer, the benchmark and `kiln tune` on a GPU."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

from bench.gpu import replay
from bench.gpu.tool import Kiln, ToolError

STEPS = ["tests", "sanitizer", "benchmark", "tune"]
KIT = Path(__file__).resolve().parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description=__doc__,
        epilog="example: python -m bench.gpu --steps tests benchmark",
    )
    add = parser.add_argument
    add("--steps", nargs="+", choices=STEPS, default=STEPS, help="default: all")
    add("--gpu", type=int, default=0, help="the N of cuda:N")
    add("--kiln", type=Path, default=KIT / "kiln", help="the kiln binary")
    add("--cases", type=Path, default=KIT / "cases", help="the recorded tests")
    add("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="tests to run at once")
    add("--sanitized", type=int, default=40, help="how many tests each sanitizer tool sees")
    add("--budget", type=float, default=20, help="seconds of tuning for each workload")
    add("--rehearse", action="store_true", help="tiny sizes, PyTorch on the CPU, and no times")
    return parser.parse_args()


def find_sanitizer() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def run_steps(options: argparse.Namespace, folder: Path) -> dict[str, bool]:
    kiln = Kiln(options.kiln, f"cuda:{options.gpu}", folder)
    targets = kiln.find_targets()
    print(f"{kiln.device} runs {', '.join(targets)}")
    passed = {}
    if "tests" in options.steps:
        passed["tests"] = replay.check(kiln, replay.find(options.cases, targets), options.jobs)
    if "sanitizer" in options.steps:
        if not (sanitizer := find_sanitizer()):
            print("compute-sanitizer is neither on the PATH nor in $CUDA_HOME/bin")
        runs = replay.find(options.cases, targets)
        passed["sanitizer"] = sanitizer is not None and replay.sanitize(
            kiln, runs, options.jobs, sanitizer, options.sanitized
        )
    if timed := [step for step in ("benchmark", "tune") if step in options.steps]:
        from bench.gpu.compare import Comparison  # PyTorch takes seconds to import.

        comparison = Comparison(kiln, targets[0], options.rehearse)
        if "benchmark" in timed:
            passed["benchmark"] = comparison.benchmark()
        if "tune" in timed:
            passed["tune"] = comparison.tune(options.budget)
    return passed


def main() -> int:
    options = parse_arguments()
    with tempfile.TemporaryDirectory() as folder:
        try:
            passed = run_steps(options, Path(folder))
        except ToolError as error:
            sys.exit(f"error: {error}")
    print("; ".join(f"{step} {'passed' if ok else 'FAILED'}" for step, ok in passed.items()))
    return 0 if all(passed.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
