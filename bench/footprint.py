"""The time and peak memory of `kiln compile` in a process of its own."""

import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import onnx

from bench.cache import onnx_file
from bench.workloads import Workload

KILN = Path(__file__).resolve().parent.parent / "build/bin/kiln"

# A child starts with its parent's peak memory on record, so a small process has to be the parent.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclass(frozen=True)
class Footprint:
    workload: str
    build: str
    seconds: float
    peak_bytes: int
    weight_bytes: int


def measure_footprint(workload: Workload, build: str, target: str) -> Footprint:
    source = onnx_file(workload, build)
    with tempfile.TemporaryDirectory() as folder:
        command = [str(KILN), "compile", str(source), "--target", target, "-o", f"{folder}/m.kiln"]
        seconds, peak = subprocess.check_output([sys.executable, "-c", LAUNCHER, *command]).split()
    weights = sum(len(tensor.raw_data) for tensor in onnx.load(source).graph.initializer)
    return Footprint(workload.name, build, float(seconds), int(peak), weights)
