"""Takes and gives tensors by DLPack, in their own memory."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kiln import _runtime
from kiln._errors import Error

_CPU, _CUDA, _CUDA_HOST = 1, 2, 3
_FLOAT8_CODES = {"e4m3fn": 10, "e4m3fnuz": 11, "e5m2": 12, "e5m2fnuz": 13}
_TYPES = {
    "bool": (6, 8),
    "bf16": (4, 16),
    **{f"f8{layout}": (code, 8) for layout, code in _FLOAT8_CODES.items()},
    "f8e8m0": (14, 8),
    **{f"f{bits}": (2, bits) for bits in (16, 32, 64)},
    **{f"i{bits}": (0, bits) for bits in (8, 16, 32, 64)},
    **{f"u{bits}": (1, bits) for bits in (8, 16, 32, 64)},
}
_TYPE_NAMES = {type: name for name, type in _TYPES.items()}
_NOT_NUMPYS = {
    "bfloat16": _TYPES["bf16"],
    **{f"float8_{layout}": _TYPES[f"f8{layout}"] for layout in _FLOAT8_CODES},
    "float8_e8m0fnu": _TYPES["f8e8m0"],
}
"""The types of `ml_dtypes` that DLPack has."""

DeviceInput = tuple[str, int, tuple[int, ...], int]
"""A name, the code of an element type, a shape, and an address on the GPU."""
RunOnDevice = Callable[[list[DeviceInput], None, Callable[[str, list[int]], Any]], list[Any]]


class Array(np.ndarray[Any, Any]):
    """A NumPy array that can be exported although NumPy does not know its element type."""

    def __dlpack__(self, /, **options: Any) -> Any:
        if self.dtype.name not in _NOT_NUMPYS:
            return super().__dlpack__(**options)
        array = self.copy() if options.pop("copy", None) else self
        bits = array.view(f"u{self.itemsize}", np.ndarray)
        return _runtime.lend_as(bits, _NOT_NUMPYS[self.dtype.name]).__dlpack__(**options)


def is_on_host(value: object) -> bool:
    return _get_device(value)[0] in (_CPU, _CUDA_HOST)


def is_on_gpu(value: object) -> bool:
    return _get_device(value)[0] == _CUDA


def view(name: str, value: object) -> tuple[int, NDArray[Any]]:
    """The code of the element type of a tensor on the host, and the bits of its elements."""
    code, tensor = _borrow(name, value)
    return code, tensor.view_bits()


def run_on_gpu(model: _runtime.Model, run: RunOnDevice, inputs: Mapping[str, Any]) -> list[Any]:
    """Waits for the outputs, which belong to the inputs' library if that follows the array API."""
    # Asked for no stream, a library has its tensor ready for CUDA's default one.
    borrowed = {name: _borrow_from_gpu(name, x, model.device()) for name, x in inputs.items()}
    given = [(name, code, tuple(x.shape()), x.address()) for name, (code, x) in borrowed.items()]
    first = next(iter(inputs.values()))
    ordinal = _get_device(first)[1]

    def allocate(type: str, shape: list[int]) -> tuple[Any, int]:
        if type not in _TYPES:
            raise Error(f"an output has elements of type {type}, which DLPack cannot hold")
        return _runtime.allocate(model.handle(), ordinal, _TYPES[type], shape)

    outputs = run(given, None, allocate)
    if hasattr(first, "__array_namespace__"):
        return list(map(first.__array_namespace__().from_dlpack, outputs))
    return outputs


def _get_device(value: Any) -> tuple[int, int]:
    """Is (0, 0) for what NumPy reads by itself."""
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack_device__"):
        return 0, 0
    kind, ordinal = value.__dlpack_device__()
    return kind, ordinal


def _borrow(name: str, value: Any) -> tuple[int, _runtime.Borrowed]:
    try:
        tensor = _runtime.Borrowed(value)
    except TypeError:
        raise Error(f"input '{name}' refuses to be exported by DLPack") from None
    if (type := tensor.type()) not in _TYPE_NAMES:
        raise Error(f"input '{name}' has elements of DLPack's type {type}: not supported")
    return _runtime.DTYPES[_TYPE_NAMES[type]], tensor


def _borrow_from_gpu(name: str, value: Any, device: str) -> tuple[int, _runtime.Borrowed]:
    kind, ordinal = _get_device(value)
    if (place := f"cuda:{ordinal}" if kind == _CUDA else "the host") != device:
        raise Error(f"input '{name}' is on {place}, but the model and other inputs are on {device}")
    code, tensor = _borrow(name, value)
    shape = tensor.shape()
    for axis, stride in enumerate(tensor.strides()):
        if shape[axis] > 1 and 0 not in shape and stride != prod(shape[axis + 1 :]):
            raise Error(f"input '{name}' is on a GPU, so it must be contiguous and row-major")
    return code, tensor
