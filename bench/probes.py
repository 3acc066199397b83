"""The objects that live in worker processes and take the measurements."""

import ctypes
import re
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from bench.engines import Job, create_engine
from bench.results import Compilation, Start


class Block(NamedTuple):
    call_seconds: float
    seconds: float
    cpu_seconds: float


class EngineProbe:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.engine = create_engine(job)

    def compile(self) -> Compilation:
        cpu, start = _cpu_seconds(), time.perf_counter()
        self.engine.compile()
        seconds = time.perf_counter() - start
        tools = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
        size = sum(path.stat().st_size for path in self._files())
        return Compilation(seconds, _cpu_seconds() - cpu, max(tools, read_memory("VmHWM")), size)

    def start(self, threads: int) -> tuple[Start, list[Any]]:
        inputs = self.job.workload.make_inputs()
        for path in self._files():
            _read_into_page_cache(path)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak to the present size.
        before, start = read_memory("VmRSS"), time.perf_counter()
        self.run = self.engine.load(inputs, threads)
        loaded = time.perf_counter()
        outputs = self.run()
        finished, peak = time.perf_counter(), read_memory("VmHWM")
        return Start(loaded - start, finished - start, peak, peak - before), outputs

    def time(self, seconds: float) -> Block:
        return _time_block(self.run, seconds)

    def _files(self) -> list[Path]:
        return [path for path in self.job.folder.rglob("*") if path.is_file()]


class PeakProbe:
    """Runs the library built from peak.c."""

    def __init__(self, library: Path) -> None:
        self.run = ctypes.CDLL(str(library)).runPeak
        self.run.restype = ctypes.c_double

    def flops(self, threads: int, seconds: float) -> float:
        operations: float = self.run(threads)
        return operations / _time_block(lambda: self.run(threads), seconds).call_seconds


def _time_block(function: Callable[[], object], seconds: float) -> Block:
    times: list[float] = []
    cpu, begin = time.process_time(), time.perf_counter()
    while (start := time.perf_counter()) < begin + seconds or not times:
        function()
        times.append(time.perf_counter() - start)
    # The first call wakes threads and refills caches, which is lost in a call that fills the block.
    return Block(statistics.median(times[1:] or times), start - begin, time.process_time() - cpu)


def _cpu_seconds() -> float:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


def read_memory(field: str) -> int:
    """Not from `getrusage`, whose peak starts at that of the parent process."""
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def _read_into_page_cache(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 16):
            pass
