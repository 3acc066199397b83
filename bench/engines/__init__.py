"""The engines that the benchmark times. Each module here sets one library up for low latency.

An engine is only ever made in a worker process, which imports no other engine's library.
"""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from numpy.typing import NDArray

from bench.workloads import Arrays, Workload

Run = Callable[[], list[NDArray[Any]]]


class Peer(NamedTuple):
    title: str
    implementation: str
    package: str
    compiles_for_threads: bool = False


PEERS = {
    "onnxruntime": Peer("ONNX Runtime", "onnxruntime:OnnxRuntime", "onnxruntime"),
    "openvino": Peer("OpenVINO", "openvino:OpenVino", "openvino"),
    "torch": Peer("PyTorch eager", "pytorch:Eager", "torch"),
    "inductor": Peer("Inductor", "pytorch:AheadOfTimeInductor", "torch", True),
    "torch.compile": Peer("torch.compile", "pytorch:TorchCompile", "torch", True),
    "iree": Peer("IREE", "iree:Iree", "iree-base-compiler"),
}


@dataclass(frozen=True)
class Job:
    """One engine on one workload."""

    engine: str
    workload: Workload
    onnx: Path
    folder: Path
    """Where the compiled form goes."""
    target: str = "native"
    threads: int | None = None
    """Set if the compiled form serves one thread count alone."""
    build: Path | None = None
    """The build folder of another Kiln than this one."""


class Engine(ABC):
    def __init__(self, job: Job) -> None:
        """Imports what the engine needs, which no measurement includes."""
        self.job = job

    @abstractmethod
    def compile(self) -> None:
        """Fills the job's empty folder."""

    @abstractmethod
    def load(self, inputs: Arrays, threads: int) -> Run:
        """Reads that folder, in another process."""


def create_engine(job: Job) -> Engine:
    implementation = PEERS[job.engine].implementation if job.engine in PEERS else "kiln:Kiln"
    engine: Engine = pkgutil.resolve_name(f"{__name__}.{implementation}")(job)
    return engine
