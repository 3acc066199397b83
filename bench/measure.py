"""Checks and times one workload."""

import functools
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench import engines
from bench.cache import onnx_file
from bench.timing import fma_peak_function, time_alternately
from bench.workloads import Workload

PEERS = ["onnxruntime", "torch"]

# Of the largest value in ONNX Runtime's output.
TOLERANCE = 1e-4


class WrongResultError(Exception):
    pass


@dataclass(frozen=True)
class Settings:
    threads: list[int]
    builds: list[str]
    peers: list[str]
    target: str
    rounds: int
    block_seconds: float


@dataclass(frozen=True)
class Result:
    workload: str
    build: str
    threads: int
    compile_seconds: float
    error: float
    milliseconds: dict[str, float]
    # The peer's time over Kiln's: above 1, Kiln is faster.
    speedup: dict[str, float]
    peak_gflops: float
    share_of_peak: float


def measure(workload: Workload, settings: Settings) -> Iterator[Result]:
    builds = [build for build in workload.builds if build in settings.builds]
    with tempfile.TemporaryDirectory() as folder:
        artifacts = {build: Path(folder) / f"{build}.kiln" for build in builds}
        compile_seconds = {
            build: engines.compile_with_kiln(onnx_file(workload, build), path, settings.target)
            for build, path in artifacts.items()
        }
        for threads in settings.threads if builds else []:
            runs, errors = _prepare(workload, artifacts, threads, settings.peers)
            seconds, peak = _time(runs, threads, settings)
            for build in builds:
                times = {name: seconds[run] for name, run in runs[build].items()}
                yield Result(
                    workload=workload.name,
                    build=build,
                    threads=threads,
                    compile_seconds=compile_seconds[build],
                    error=errors[build],
                    milliseconds={name: 1e3 * time for name, time in times.items()},
                    speedup={peer: times[peer] / times["kiln"] for peer in settings.peers},
                    peak_gflops=peak,
                    share_of_peak=workload.gflop / times["kiln"] / peak,
                )


def _prepare(
    workload: Workload, artifacts: dict[str, Path], threads: int, peers: list[str]
) -> tuple[dict[str, dict[str, engines.Run]], dict[str, float]]:
    """For each build, the checked runs by engine and Kiln's error."""
    inputs = workload.make_inputs()
    # Eager PyTorch has no builds, so one run serves them all.
    shared = {"torch": engines.torch_run(workload, inputs, threads)} if "torch" in peers else {}
    runs, errors = {}, {}
    for build, artifact in artifacts.items():
        reference = engines.onnxruntime_run(onnx_file(workload, build), inputs, threads)
        checked = {"kiln": engines.kiln_run(artifact, inputs, threads), **shared}
        errors[build] = {
            name: _check(run, reference, f"{workload.name} ({build}): {name}")
            for name, run in checked.items()
        }["kiln"]
        runs[build] = checked | ({"onnxruntime": reference} if "onnxruntime" in peers else {})
    return runs, errors


def _check(run: engines.Run, reference: engines.Run, label: str) -> float:
    worst = 0.0
    for actual, expected in zip(run(), reference(), strict=True):
        if actual.shape != expected.shape:
            raise WrongResultError(f"{label} gives shape {actual.shape}, not {expected.shape}")
        error = float(np.abs(actual - expected).max() / np.abs(expected).max())
        if not error <= TOLERANCE:
            raise WrongResultError(f"{label} differs from ONNX Runtime by {error:.1e}")
        worst = max(worst, error)
    return worst


def _time(
    runs: dict[str, dict[str, engines.Run]], threads: int, settings: Settings
) -> tuple[dict[engines.Run, float], float]:
    """Each run's seconds, and the FMA peak in GFLOP/s over the same period."""
    peak = functools.partial(fma_peak_function(), threads)
    distinct = dict.fromkeys(run for by_engine in runs.values() for run in by_engine.values())
    blocks = time_alternately([peak, *distinct], settings.rounds, settings.block_seconds)
    seconds = {run: statistics.median(map(statistics.median, blocks[run])) for run in distinct}
    # Taking each block's best keeps a disturbed peak from flattering the share.
    return seconds, peak() / statistics.median(map(min, blocks[peak])) / 1e9
