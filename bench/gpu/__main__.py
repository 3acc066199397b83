"""Runs the numerical tests, compute-sanitizer, the benchmark and `kiln tune` on a GPU."""

import argparse
import math
import os
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from bench.gpu.jobs import Results, Status, run_jobs
from bench.gpu.steps import STEPS, Settings
from bench.gpu.tool import ROOT, Kiln, ToolError

KERNEL_TIMEOUT = 15
"""In seconds. A kernel that waits on the wrong barrier never ends."""


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise ValueError(text)
    return value


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m bench.gpu",
        description=__doc__,
        epilog="example: python -m bench.gpu --steps tests benchmark --budget 240",
    )
    add = parser.add_argument
    add("--steps", nargs="+", choices=list(STEPS), default=list(STEPS), help="default: all")
    add("--budget", type=positive, default=420, help="seconds for each step (default: 420)")
    add("--out", type=Path, default=Path("gpu-results"), help="folder for results and records")
    add("--only", default="", metavar="TEXT", help="only tests and workloads with this in the name")
    add("--gpu", type=int, default=0, help="the N of cuda:N")
    add("--jobs", type=int, default=min(8, os.cpu_count() or 1), help="tests to run at once")
    add("--rehearse", action="store_true", help="tiny sizes, PyTorch on the CPU, and no times")
    options = parser.parse_args()
    if options.jobs < 1:
        parser.error("--jobs must be 1 or more")
    return options


def set_environment(device: str, scratch: Path) -> None:
    """Gives every child this Python, this Kiln, the CUDA toolkit and a folder for its files."""

    def join(*folders: str | Path) -> str:
        return os.pathsep.join(map(str, filter(None, folders)))

    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda")) / "bin"
    os.environ.setdefault("KILN_KERNEL_TIMEOUT", str(KERNEL_TIMEOUT))
    os.environ.update(
        PATH=join(Path(sys.executable).parent, os.environ["PATH"], toolkit),
        PYTHONPATH=join(ROOT / "build/python", ROOT, os.environ.get("PYTHONPATH", "")),
        PYTHONUNBUFFERED="1",
        KILN_CACHE_DIR=str(scratch / "cache"),
        KILN_TEST_DEVICE=device,
        TMPDIR=str(scratch),
    )


def run_steps(options: argparse.Namespace, scratch: Path) -> Counter[Status]:
    kiln, results = Kiln(f"cuda:{options.gpu}"), Results(options.out.resolve())
    results.folder.mkdir(parents=True, exist_ok=True)
    set_environment(kiln.device, scratch)
    target = kiln.find_target(scratch)
    print(f"{kiln.device} runs {target}; results go to {results.folder}", flush=True)
    results.add(device=kiln.device, target=target, rehearsal=options.rehearse)
    settings = Settings(
        kiln, target, results.folder, options.only, options.jobs, options.budget, options.rehearse
    )
    total: Counter[Status] = Counter()
    for step in options.steps:
        deadline = time.monotonic() + options.budget
        try:
            counts = run_jobs(step, STEPS[step](settings), deadline, results)
        except ToolError as error:
            print(f"FAILED {step}: {error}")
            results.add(step=step, status="failed", output=str(error))
            counts = Counter({"failed": 1})
        summary = ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
        print(f"{step}: {summary or 'nothing is selected'}", flush=True)
        total += counts
    return total


def main() -> int:
    options = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory() as scratch:
            counts = run_steps(options, Path(scratch))
    except (ToolError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        return 130
    if counts["failed"]:
        return 1
    return 3 if counts["unfinished"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main())
