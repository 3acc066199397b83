"""Times several functions in alternating blocks, so that a drifting machine affects all alike."""

import ctypes
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

Function = Callable[[], object]


def time_alternately(
    functions: list[Function], rounds: int, block_seconds: float
) -> dict[Function, list[list[float]]]:
    """For each function, the seconds of each call in each of its blocks."""
    blocks: dict[Function, list[list[float]]] = {function: [] for function in functions}
    for _ in range(rounds):
        for function in functions:
            _wait_until_idle()
            function()  # Wakes its threads and refills the caches.
            blocks[function].append(_time_block(function, block_seconds))
    return blocks


def _time_block(function: Function, seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while (start := time.perf_counter()) < end or len(times) < 2:
        function()
        times.append(time.perf_counter() - start)
    return times


def _wait_until_idle() -> None:
    """Sleeps until the previous engine's threads stop spinning.

    Every engine keeps its default spin, which helps it, without taking a core from the next.
    """
    window = 0.01
    for _ in range(500):
        used = time.process_time()
        time.sleep(window)
        if time.process_time() - used < window / 10:
            return
    raise RuntimeError("a thread pool never goes idle; is OMP_WAIT_POLICY set to active?")


@functools.cache
def fma_peak_function() -> Callable[[int], float]:
    """`runPeak` from peak.c, built for this machine."""
    source = Path(__file__).with_name("peak.c")
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "peak.so"
        flags = ["-O2", "-march=native", "-mprefer-vector-width=512", "-shared", "-fPIC"]
        subprocess.run(["clang-22", *flags, "-pthread", str(source), "-o", library], check=True)
        function = ctypes.CDLL(str(library)).runPeak
    function.restype = ctypes.c_double
    return function
