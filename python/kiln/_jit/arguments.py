"""Takes the arguments of a launch apart: into what the code depends on, and what it is passed."""

import struct
import sys
from typing import Any, NamedTuple

import numpy as np

from kiln._errors import Error
from kiln._jit import types

_TYPES = {"bool": types.int1, "float8_e4m3fn": types.float8e4nv, "float8_e5m2": types.float8e5}
_FLOAT, _BITS = struct.Struct("f"), struct.Struct("I")


class Memory(NamedTuple):
    """A tensor, which the kernel sees as a pointer."""

    dtype: Any
    """As its library names it."""
    is_writable: bool = True

    def get_type(self, name: str) -> types.dtype:
        spelling = str(self.dtype).removeprefix("torch.")
        known = _TYPES.get(spelling) or types.parse(spelling)
        if not known:
            raise Error(f"argument '{name}' holds {self.dtype}, which a kernel cannot take")
        return known


class Number(NamedTuple):
    """A scalar, which is passed as a size. That of a negative one is its complement."""

    dtype: types.dtype
    is_negative: bool = False


class Constant(NamedTuple):
    value: Any
    spelling: str
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""


class Group(NamedTuple):
    """A tuple, of which `kind` makes another from its items."""

    kind: type
    items: tuple[Any, ...]


class TensorWrapper(NamedTuple):
    """A tensor whose bits a kernel takes for another type of the same size."""

    base: Any
    dtype: types.dtype

    def __getattr__(self, name: str) -> Any:
        return getattr(self.base, name)


ONE = Number(types.index)
"""The integer 1 gets code of its own, since a stride of 1 makes a load a vector."""
_INT32, _FLOAT32 = Number(types.int32), Number(types.float32)


class Arguments:
    def __init__(self) -> None:
        self.spans: list[tuple[int, int]] = []
        """The address and length of each tensor."""
        self.numbers: list[int] = []
        self.gpu: str | None = None
        """Where the tensors are, unless that is the host."""

    def add_constant(self, name: str, value: Any) -> Constant:
        value = types.unwrap(value)
        if isinstance(value, np.generic):
            value = value.item()
        elif isinstance(value, list):
            value = tuple(value)
        elif hasattr(value, "shape") and hasattr(value, "dtype"):
            raise Error(f"argument '{name}' is a tl.constexpr, which a tensor cannot be")
        return Constant(value, repr(value))

    def add(self, name: str, value: Any) -> Any:
        kind = type(value)
        if kind is int:
            if value == 1:
                return ONE
            if 0 <= value < 2**31:
                self.numbers.append(value)
                return _INT32
            return self._add_integer(name, value)
        if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
            return self._add_tensor(name, value)
        if isinstance(value, np.ndarray):
            return self._add_array(name, value)
        if isinstance(value, float):
            with np.errstate(over="ignore"):
                self.numbers.append(_BITS.unpack(_FLOAT.pack(np.float32(value)))[0])
            return _FLOAT32
        if isinstance(value, int):
            return self._add_integer(name, value)
        if isinstance(value, np.generic):
            return self.add(name, value.item())
        if hasattr(value, "as_kernel_argument"):
            return self.add(name, value.as_kernel_argument())
        if isinstance(value, TensorWrapper):
            memory: Memory = self.add(name, value.base)
            if memory.get_type(name).itemsize != value.dtype.itemsize:
                raise Error(f"argument '{name}' holds {memory.dtype}, and not {value.dtype}")
            return memory._replace(dtype=value.dtype)
        if isinstance(value, tuple | list):
            return Group(kind, tuple(self.add(name, item) for item in value))
        if (
            value is None
            or callable(value)
            or isinstance(value, str | types.dtype | types.constexpr)
        ):
            return self.add_constant(name, value)
        raise Error(f"argument '{name}' must be a tensor, a number or a tuple, not {kind.__name__}")

    def add_double(self, name: str, value: Any) -> Any:
        if not isinstance(value, float):
            return self.add(name, value)
        bits = int(np.float64(value).view(np.int64))
        self.numbers.append(~bits if bits < 0 else bits)
        return Number(types.float64, bits < 0)

    def _add_integer(self, name: str, value: int) -> Number:
        if not -(2**63) <= value < 2**64:
            raise Error(f"argument '{name}' does not fit in 64 bits")
        own = types.type_of_number(value)
        bits = (value + 2**63) % 2**64 - 2**63
        self.numbers.append(~bits if bits < 0 else bits)
        return Number(types.int64 if own == types.uint32 else own, bits < 0)

    def _add_tensor(self, name: str, tensor: Any) -> Memory:
        if (
            not (tensor.is_cpu or tensor.is_cuda)
            or str(tensor.layout) != "torch.strided"
            or tensor.is_neg()
        ):
            raise Error(f"argument '{name}' must be a plain, dense tensor on a CPU or CUDA")
        self._note_place(name, str(tensor.device) if tensor.is_cuda else None)
        length = tensor.numel()
        if length and not tensor.is_contiguous():
            length = 1 + sum(
                (n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True)
            )
        self.spans.append((tensor.data_ptr(), length))
        return Memory(tensor.dtype)

    def _note_place(self, name: str, gpu: str | None) -> None:
        if self.spans and gpu != self.gpu:
            raise Error(
                f"argument '{name}' is on {gpu or 'the host'}, "
                f"but the tensors before it are on {self.gpu or 'the host'}"
            )
        self.gpu = gpu

    def _add_array(self, name: str, array: Any) -> Memory:
        self._note_place(name, None)
        length, flags = array.size, array.flags
        if length and not flags.c_contiguous:
            reaches = [(n - 1) * s for n, s in zip(array.shape, array.strides, strict=True)]
            if any(reach < 0 or reach % array.itemsize for reach in reaches):
                raise Error(
                    f"argument '{name}' must have strides of whole elements, and none negative"
                )
            length = 1 + sum(reaches) // array.itemsize
        self.spans.append((array.ctypes.data, length))
        return Memory(array.dtype, flags.writeable)
