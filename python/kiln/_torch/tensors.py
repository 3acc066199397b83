"""Runs a model on PyTorch's tensors, in their own memory, and on PyTorch's threads or stream."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from kiln import _runtime
from kiln._errors import Error
from kiln._inputs import Input, as_input

_ALIGNMENT = 16
"""Of a tensor on a GPU."""
_NOT_NUMPYS: dict[str, torch.dtype] = {
    "bf16": torch.bfloat16,
    "f8e4m3fn": torch.float8_e4m3fn,
    "f8e4m3fnuz": torch.float8_e4m3fnuz,
    "f8e5m2": torch.float8_e5m2,
    "f8e5m2fnuz": torch.float8_e5m2fnuz,
    "f8e8m0": torch.float8_e8m0fnu,
}
"""These cross NumPy as their bits."""
_TYPES: dict[str, torch.dtype] = {
    "bool": torch.bool,
    **_NOT_NUMPYS,
    **{f"f{bits}": getattr(torch, f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TYPE_CODES = {dtype: _runtime.DTYPES[name] for name, dtype in _TYPES.items()}
_TYPE_NAMES = {code: name for name, code in _runtime.DTYPES.items()}


class Runnable(Protocol):
    """What this file needs of a `kiln.Model`."""

    _output_types: list[str]

    @property
    def device(self) -> str: ...

    def _execute(self, inputs: list[Input], team: Any) -> list[NDArray[Any]]: ...

    def _execute_on_device(self, inputs: list[Any], stream: int, allocate: Any) -> list[Any]: ...


def run(model: Runnable, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
    """Copies an input only if it is not dense and row-major, and never an output."""
    for value in inputs.values():
        if isinstance(value, torch.Tensor) and value.is_cuda:
            return _run_on_gpu(model, inputs, value.device)
    given = [as_host_input(name, value) for name, value in inputs.items()]
    arrays = model._execute(given, get_team())
    # PyTorch knows only one of NumPy's two spellings of uint64.
    return [
        _as_type(torch.from_numpy(array.view(np.uint64) if type == "u64" else array), type)
        for array, type in zip(arrays, model._output_types, strict=True)
    ]


def _get_type(name: str) -> torch.dtype:
    if name not in _TYPES:
        raise Error(f"PyTorch has no tensors of {name}; call this model with NumPy arrays")
    return _TYPES[name]


def _as_type(bits: torch.Tensor, type: str) -> torch.Tensor:
    dtype = _get_type(type)
    return bits if bits.dtype == dtype else bits.view(dtype)


def as_bytes(tensor: torch.Tensor) -> NDArray[np.uint8]:
    """The elements in row-major order. Unlike `numpy()`, it does not mark the storage as shared."""
    flat = tensor.detach().resolve_neg().contiguous().as_strided([tensor.numel()], [1])
    return np.from_dlpack(flat.view(torch.uint8).cpu()).view(np.uint8)


def measure_span(x: torch.Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return int((last + 1) * x.element_size()) if x.numel() else 0


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    def end(x: torch.Tensor) -> int:
        return int(x.const_data_ptr()) + measure_span(x)

    return bool(
        a.numel() and b.numel() and a.const_data_ptr() < end(b) and b.const_data_ptr() < end(a)
    )


def hash_memory(tensors: Iterable[torch.Tensor], spans: Iterable[int]) -> object:
    """Reads so many bytes from the start of each tensor, on PyTorch's threads."""
    from kiln import _compiler

    # Any other way to the elements counts as a write.
    memory = [(x.const_data_ptr(), span) for x, span in zip(tensors, spans, strict=True)]
    return _compiler.hash(memory, *(get_team() or (None, 1)))


def _run_on_gpu(
    model: Runnable, inputs: Mapping[str, Any], gpu: torch.device
) -> list[torch.Tensor]:
    """Returns once the work is on PyTorch's current stream, as PyTorch's own operators do."""
    for name, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.is_cuda and str(value.device) != model.device:
            raise Error(
                f"input '{name}' is on {value.device}, but the model is on {model.device}; "
                f"compile it with a GPU's target and device='{value.device}'"
            )

    def allocate(type: str, shape: list[int]) -> tuple[torch.Tensor, int]:
        output = torch.empty(shape, dtype=_get_type(type), device=gpu)
        return output, output.data_ptr()

    # PyTorch reuses the memory of a copy made here only later on the same stream.
    dense = {name: _as_dense(name, value, gpu) for name, value in inputs.items()}
    given = [(name, _TYPE_CODES[x.dtype], x.shape, x.data_ptr()) for name, x in dense.items()]
    return model._execute_on_device(given, torch.cuda.current_stream(gpu).cuda_stream, allocate)


def _as_dense(name: str, value: Any, gpu: torch.device) -> torch.Tensor:
    """Numbers and tensors on the CPU, which may come beside CUDA tensors, are moved."""
    if not isinstance(value, torch.Tensor):
        _, code, array = as_input(name, value)
        value = _as_type(torch.tensor(array), _TYPE_NAMES[code])
    _check_needs_no_gradients(name, value)
    if value.dtype not in _TYPE_CODES or value.layout != torch.strided:
        raise Error(f"input '{name}' is a {value.layout} tensor of {value.dtype}: not supported")
    dense: torch.Tensor = value.to(gpu).resolve_neg().contiguous()
    return dense.clone() if dense.data_ptr() % _ALIGNMENT else dense


def _check_needs_no_gradients(name: str, value: torch.Tensor) -> None:
    if value.requires_grad and torch.is_grad_enabled():
        raise Error(
            f"input '{name}' needs gradients, which Kiln does not compute; "
            "call the model under torch.inference_mode()"
        )


def as_host_input(name: str, value: Any) -> Input:
    if not isinstance(value, torch.Tensor):
        return as_input(name, value)
    _check_needs_no_gradients(name, value)
    if not value.is_cpu:
        raise Error(f"input '{name}' is on the device {value.device}, not on the CPU or a GPU")
    try:
        if value.dtype not in _NOT_NUMPYS.values():
            return as_input(name, value.numpy(force=True))
        unsigned = _TYPES[f"u{8 * value.element_size()}"]
        _, _, bits = as_input(name, value.detach().resolve_neg().view(unsigned).numpy())
    except (TypeError, RuntimeError) as error:
        raise Error(f"input '{name}' cannot be read: {error}") from None
    return name, _TYPE_CODES[value.dtype], bits


def as_plain_input(name: str, value: Any) -> Input:
    """Only the values of a tensor count, and not its device or its gradients."""
    if isinstance(value, torch.Tensor) and not value.is_meta:
        value = value.detach().cpu()
    return as_host_input(name, value)


def get_team() -> tuple[_runtime.OpenMP, int] | None:
    """PyTorch's threads, and how many of them it is set to use."""
    openmp = _openmp()
    return (openmp, torch.get_num_threads()) if openmp else None


@cache
def _openmp() -> _runtime.OpenMP | None:
    """A second pool would compete with PyTorch's threads, which spin after each operator."""
    if not torch.backends.openmp.is_available():
        return None
    try:
        return _runtime.OpenMP(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    except Error:
        return None
