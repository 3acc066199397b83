"""Compiles one workload with each engine, checks the results, and times the engines in turn."""

import contextlib
import os
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from bench import cache
from bench.accuracy import find_error
from bench.engines import Job
from bench.probes import Block
from bench.results import KILN, KILN_BASELINE, KILN_DYNAMIC, KILN_FLOAT, Entry, Result
from bench.worker import Worker, WorkerError
from bench.workloads import Workload

# Against eager PyTorch's output, as `find_error` measures.
TOLERANCE = 1e-4
# Of its norm, for a quantised model. This only rules out nonsense: the report has each error.
QUANTIZED_TOLERANCE = 0.5

# An engine that has been timed for this long sits out the rounds after the third.
ALLOWANCE_SECONDS = 3.0
MINIMUM_ROUNDS = 3


class RejectedError(Exception):
    """An engine ran, but its times would mean nothing."""


@dataclass(frozen=True)
class Settings:
    threads: list[int]
    builds: list[str]
    peers: list[str] | None
    """None leaves the choice to each workload."""
    target: str
    rounds: int
    block_seconds: float
    compile_peers: cache.When
    baseline: Path | None

    def peer_jobs(self, workload: Workload) -> list[Job]:
        peers = workload.peers if self.peers is None else self.peers
        return [job for peer in peers for job in cache.peer_jobs(peer, workload, self.threads)]


@dataclass
class Contestant:
    entry: Entry
    worker: Worker
    blocks: list[Block] = field(default_factory=list)

    @contextlib.contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except (WorkerError, RejectedError) as error:
            self.entry.failure = str(error)

    def start(self, expected: list[Any], is_quantized: bool) -> None:
        self.entry.start, outputs = self.worker.call("start", self.entry.threads)
        self.entry.error = check(
            outputs, expected, is_quantized and self.entry.engine != KILN_FLOAT
        )

    def take_turn(self, seconds: float) -> None:
        spent = sum(block.seconds for block in self.blocks)
        if len(self.blocks) < MINIMUM_ROUNDS or spent < ALLOWANCE_SECONDS:
            self.blocks.append(self.worker.call("time", seconds))

    def finish(self) -> None:
        _, seconds, cpu_seconds = map(sum, zip(*self.blocks, strict=True))
        self.entry.busy_cores = busy = cpu_seconds / seconds
        if busy > self.entry.threads + 0.25:
            raise RejectedError(f"kept {busy:.1f} cores busy")
        self.entry.rounds = [block.call_seconds for block in self.blocks]


def measure(workload: Workload, settings: Settings) -> Result:
    expected, operations = cache.export(workload)
    result = Result(workload.name, workload.group, workload.description, operations, [], {})
    with contextlib.ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        ready = _compile(workload, settings, scratch, result)
        os.sync()  # Writing the compiled files back would disturb the timing.
        peak = stack.enter_context(
            Worker(
                "bench.probes:PeakProbe", build_library(Path(__file__).with_name("peak.c"), scratch)
            )
        )
        contestants = []
        for entry, job in ready:
            worker = Worker("bench.probes:EngineProbe", job, threads=entry.threads)
            contestants.append(Contestant(entry, stack.enter_context(worker)))

        # The workers import their libraries side by side, and nothing is timed until all are done.
        for contestant in contestants:
            with contestant.recording_failure():
                contestant.worker.wait_until_started()
        for contestant in _remaining(contestants):
            with contestant.recording_failure():
                contestant.start(expected, bool(workload.quantize))
        result.peak_flops = _time_alternately(contestants, peak, settings)
    return result


def check(outputs: list[Any], expected: list[Any], is_quantized: bool = False) -> float:
    """The largest difference in any output, relative to the value or to the usual magnitude.

    For a quantised model, it is the norm of the difference over that of the output.
    """
    shapes, wanted = ([array.shape for array in arrays] for arrays in (outputs, expected))
    if shapes != wanted:
        raise RejectedError(f"gives shapes {shapes}, not {wanted}")
    pairs = zip(outputs, expected, strict=True)
    error = float(np.max([find_error(a, b, 2 if is_quantized else np.inf) for a, b in pairs]))
    if not error <= (QUANTIZED_TOLERANCE if is_quantized else TOLERANCE):
        raise RejectedError(f"differs from eager PyTorch by {error:.1e}")
    return error


def _compile(
    workload: Workload, settings: Settings, scratch: Path, result: Result
) -> list[tuple[Entry, Job]]:
    """Adds every entry to `result`, and returns those that can run."""
    outcomes = []
    builds = {*workload.builds} & {*settings.builds} | ({"float"} if workload.quantize else set())
    for build, name in (("dynamic", KILN_DYNAMIC), ("float", KILN_FLOAT), ("static", KILN)):
        if build in builds:
            job = Job(
                name, workload, cache.onnx_file(workload, build), scratch / name, settings.target
            )
            outcomes.append((job, cache.compile_job(job)))
    if settings.baseline:
        source, folder = cache.onnx_file(workload, "static"), scratch / KILN_BASELINE
        job = Job(KILN_BASELINE, workload, source, folder, settings.target, build=settings.baseline)
        outcomes.append((job, cache.compile_job(job)))
    for job in settings.peer_jobs(workload):
        outcomes.append((job, cache.compile_peer(job, settings.compile_peers)))
    ready = []
    for threads in settings.threads:
        for job, outcome in outcomes:
            if job.threads not in (None, threads):
                continue
            result.entries.append(entry := Entry(job.engine, threads))
            if isinstance(outcome, str):
                entry.failure = outcome
            else:
                entry.compilation = outcome
                ready.append((entry, job))
    return ready


def _time_alternately(
    contestants: list[Contestant], peak: Worker, settings: Settings
) -> dict[int, list[float]]:
    """Returns the FMA peak in each round, by thread count."""
    flops: dict[int, list[float]] = {threads: [] for threads in settings.threads}
    for _ in range(settings.rounds):
        for threads in settings.threads:
            for contestant in _remaining(contestants):
                if contestant.entry.threads != threads:
                    continue
                if contestant.entry.engine == KILN:
                    flops[threads].append(peak.call("flops", threads, settings.block_seconds / 2))
                with contestant.recording_failure():
                    contestant.take_turn(settings.block_seconds)
    for contestant in _remaining(contestants):
        with contestant.recording_failure():
            contestant.finish()
    return flops


def _remaining(contestants: list[Contestant]) -> list[Contestant]:
    return [contestant for contestant in contestants if not contestant.entry.failure]


def build_library(source: Path, folder: Path) -> Path:
    library = folder / f"{source.stem}.so"
    flags = ["-O2", "-march=native", "-mprefer-vector-width=512", "-shared", "-fPIC", "-pthread"]
    subprocess.run(["clang-22", *flags, source, "-o", library], check=True)
    return library
