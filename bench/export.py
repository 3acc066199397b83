"""Exports workloads to ONNX, and keeps the files until their definition changes."""

import hashlib
import warnings
from importlib.metadata import version
from pathlib import Path

import torch
from torch import nn

from bench import networks
from bench.workloads import Workload, cache_folder

OPSET = 17


def export(network: nn.Module, workload: Workload, build: str, path: Path) -> None:
    symbols = {
        name: {axis: dim for axis, dim in enumerate(spec.shape) if isinstance(dim, str)}
        for name, spec in workload.inputs.items()
    }
    with warnings.catch_warnings(action="ignore"):
        # Only the TorchScript exporter writes opset 17 directly.
        torch.onnx.export(
            network,
            networks.example_inputs(workload),
            path,
            input_names=list(workload.inputs),
            output_names=workload.outputs,
            dynamic_axes=symbols if build == "dynamic" else None,
            opset_version=OPSET,
            dynamo=False,
        )


def onnx_file(workload: Workload, build: str) -> Path:
    """The workload's ONNX file, exported now if the cached one is missing or stale."""
    path = cache_folder() / f"{workload.name}-{build}.onnx"
    stamp = path.with_suffix(".key")
    recipe = (workload, OPSET, version("torch"), version("transformers"))
    key = hashlib.sha256(repr(recipe).encode() + Path(networks.__file__).read_bytes()).hexdigest()
    if not (path.exists() and stamp.exists() and stamp.read_text() == key):
        partial = path.with_suffix(".partial")
        export(networks.build_network(workload), workload, build, partial)
        partial.replace(path)
        stamp.write_text(key)
    return path
