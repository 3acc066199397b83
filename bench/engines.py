"""Prepares Kiln and its peers to run a workload, each as its users would by default."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

import kiln
from bench.workloads import Arrays, Workload

Run = Callable[[], list[NDArray[Any]]]


def compile_with_kiln(source: Path, artifact: Path, target: str) -> float:
    """Returns the seconds that compiling took."""
    start = time.perf_counter()
    model = kiln.compile(source, target=target)
    seconds = time.perf_counter() - start
    model.save(artifact)
    return seconds


def kiln_run(artifact: Path, inputs: Arrays, threads: int) -> Run:
    model = kiln.load(artifact, threads=threads)
    return lambda: list(model.run(inputs).values())


def onnxruntime_run(source: Path, inputs: Arrays, threads: int) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def torch_run(workload: Workload, inputs: Arrays, threads: int) -> Run:
    """Eager mode. The thread count is global, so it holds until the next call of this."""
    import torch

    from bench.networks import build_network

    torch.set_num_threads(threads)
    network = build_network(workload)
    tensors = [torch.from_numpy(array) for array in inputs.values()]

    def run() -> list[NDArray[Any]]:
        with torch.inference_mode():
            result = network(*tensors)
        return [tensor.numpy() for tensor in (result if isinstance(result, tuple) else [result])]

    return run
