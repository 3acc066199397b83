"""Runs a model on PyTorch's tensors, in their own memory, and on PyTorch's threads."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kiln import _runtime
from kiln._errors import Error
from kiln._model import Input, Model, as_input

_BF16 = _runtime.DTYPES["bf16"]


def run(model: Model, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Copies an input only if it is not dense and row-major, and never an output."""
    given = [_as_input(name, value) for name, value in inputs.items()]
    openmp = _openmp()
    arrays = model._execute(given, (openmp, torch.get_num_threads()) if openmp else None)
    return [
        torch.from_numpy(array).view(torch.bfloat16) if type == "bf16" else torch.from_numpy(array)
        for array, type in zip(arrays, model._output_types, strict=True)
    ]


def _as_input(name: str, value: Any) -> Input:
    if not isinstance(value, torch.Tensor):
        return as_input(name, value)
    if value.requires_grad and torch.is_grad_enabled():
        raise Error(
            f"input '{name}' needs gradients, which Kiln does not compute; "
            "call the model under torch.inference_mode()"
        )
    if not value.is_cpu:
        raise Error(f"input '{name}' is on the device {value.device}, not on the CPU")
    try:
        if value.dtype != torch.bfloat16:
            return as_input(name, value.numpy(force=True))
        _, _, bits = as_input(name, value.detach().resolve_neg().view(torch.uint16).numpy())
    except (TypeError, RuntimeError) as error:
        raise Error(f"input '{name}' cannot be read: {error}") from None
    return name, _BF16, bits


@cache
def _openmp() -> _runtime.OpenMP | None:
    """A second pool would compete with PyTorch's threads, which spin after each operator."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        return _runtime.OpenMP(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    except Error:
        return None
