"""The jobs of each step."""

import random
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from bench.gpu.jobs import Job, Plan
from bench.gpu.tool import SETUP_SECONDS, Kiln, ToolError, run

KERNEL_TESTS = [
    f"test/python/test_{part}.py"
    for part in ("gpu_engine", "gpu_quantized", "gpu", "elementary_functions")
]
PYTHON_TESTS = ["test/torch/test_gpu_tensors.py"]
# Output is not captured, as the name of a kernel that hangs is its process's last words.
PYTEST: list[str | Path] = [sys.executable, "-m", "pytest", "-qs", "-rs", "--tb=short"]
PYTEST += ["-p", "no:cacheprovider"]

SANITIZER_TOOLS = ["memcheck", "racecheck", "synccheck", "initcheck"]
SANITIZED_TESTS = 40
"""The tools are slow, so they see a sample."""
WORKLOAD_SECONDS = 180
"""So that one peer that takes long to compile does not use up the step."""


@dataclass(frozen=True)
class Settings:
    kiln: Kiln
    target: str
    out: Path
    only: str
    at_once: int
    budget: float
    rehearse: bool


def _find_tests(settings: Settings, files: list[str]) -> list[Job]:
    listing = run([*PYTEST, "--collect-only", *files], SETUP_SECONDS)
    names = [line for line in listing.splitlines() if line.startswith("test/") and "::" in line]
    return [Job(name, [*PYTEST, name]) for name in names if settings.only in name]


def plan_tests(settings: Settings) -> Plan:
    return Plan(_find_tests(settings, KERNEL_TESTS), settings.at_once)


def plan_python(settings: Settings) -> Plan:
    if not settings.rehearse:
        _require_cuda_in_torch()
    return Plan(_find_tests(settings, PYTHON_TESTS), settings.at_once)


def plan_sanitizer(settings: Settings) -> Plan:
    if not (sanitizer := shutil.which("compute-sanitizer")):
        raise ToolError("compute-sanitizer is neither on the PATH nor in $CUDA_HOME/bin")
    tests = _find_tests(settings, KERNEL_TESTS)
    flags = ["--error-exitcode", "1", "--require-cuda-init", "no"]
    jobs = [
        Job(f"{tool} {test.name}", [sanitizer, *flags, "--tool", tool, *test.command])
        for test in random.Random(0).sample(tests, min(len(tests), SANITIZED_TESTS))
        for tool in SANITIZER_TOOLS
    ]
    return Plan(jobs, settings.at_once)


def _require_cuda_in_torch() -> None:
    question = "import torch; print(torch.cuda.is_available())"
    if run([sys.executable, "-c", question], SETUP_SECONDS).split()[-1] != "True":
        raise ToolError("this PyTorch cannot use CUDA; install one that can, or add --rehearse")


def _find_workloads(settings: Settings) -> list[str]:
    if not settings.rehearse:
        _require_cuda_in_torch()
    try:
        from bench.gpu.workloads import WORKLOADS  # PyTorch takes seconds to import.
    except ImportError as error:
        raise ToolError(f"the benchmark needs PyTorch: {error}") from None
    return [name for name in WORKLOADS if settings.only in name]


def _compare(settings: Settings, name: str, *flags: str) -> list[str | Path]:
    common = [f"--device={settings.kiln.device}", f"--target={settings.target}"]
    common += [f"--out={settings.out}", *(["--rehearse"] if settings.rehearse else [])]
    return [sys.executable, "-m", "bench.gpu.compare", name, *common, *flags]


def plan_benchmark(settings: Settings) -> Plan:
    """Peers that must first be compiled come last, starting with those of whole models."""
    names = _find_workloads(settings)
    jobs = [Job(name, _compare(settings, name)) for name in names]
    jobs += [
        Job(f"{name}, compiled peers", _compare(settings, name, "--compiled"))
        for name in reversed(names)
    ]
    return Plan(jobs, seconds_each=WORKLOAD_SECONDS, shows_output=True)


def plan_tune(settings: Settings) -> Plan:
    """Most of the budget is left for setting up, checking and timing."""
    names = _find_workloads(settings)
    seconds = 0.1 if settings.rehearse else settings.budget / 4 / max(len(names), 1)
    jobs = [Job(name, _compare(settings, name, f"--tune={seconds}")) for name in names]
    return Plan(jobs, shows_output=True)


STEPS: dict[str, Callable[[Settings], Plan]] = {
    "tests": plan_tests,
    "python": plan_python,
    "sanitizer": plan_sanitizer,
    "benchmark": plan_benchmark,
    "tune": plan_tune,
}
