"""Tensor types, sizes and numbers, from those that PyTorch traces."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import sympy
import torch

Size = Any
"""An `int`, or a SymPy expression over the sizes that are known only when the model runs."""
Shape = tuple[Size, ...]
Scalar = Any
"""A Python number or bool, or a SymPy expression."""

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_ELEMENTS = {
    torch.bool: "i1",
    torch.bfloat16: "bf16",
    **{getattr(torch, f"float{bits}"): f"f{bits}" for bits in (16, 32, 64)},
    **{getattr(torch, f"int{bits}"): f"i{bits}" for bits in (8, 16, 32, 64)},
    **{getattr(torch, f"uint{bits}"): f"ui{bits}" for bits in (8, 16, 32, 64)},
}
DTYPES = {name: dtype for dtype, name in _ELEMENTS.items()}


class Opaque(sympy.Function):
    """An integer equal to its argument, about which SymPy assumes nothing."""

    is_integer = True

    @classmethod
    def eval(cls, size: Size) -> Size | None:
        return size if size.is_Integer else None

    def _sympystr(self, printer: Any) -> str:
        return str(printer.doprint(self.args[0]))


class UnsupportedError(Exception):
    """Why the current node cannot be compiled."""

    @property
    def reason(self) -> str:
        """Without the node, which FX appends."""
        return str(self).partition("\n\nWhile executing")[0]


@dataclass(frozen=True, eq=False)
class TensorType:
    shape: Shape
    dtype: torch.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def count(self) -> Size:
        return product(self.shape)

    @property
    def is_float(self) -> bool:
        return bool(self.dtype.is_floating_point)

    @cached_property
    def static_shape(self) -> tuple[int | None, ...]:
        """The sizes that the type has in the IR, with None for a dynamic one."""
        return tuple([size if isinstance(size, int) else None for size in self.shape])


def type_of(example: Any) -> TensorType:
    """The type of a traced value. A number travels as a tensor of rank 0."""
    if not isinstance(example, torch.Tensor):
        return TensorType((), scalar_dtype(expression(example)))
    is_dense = example.layout == torch.strided and not example.is_nested
    if example.device.type not in ("cpu", "cuda") or not is_dense:
        raise UnsupportedError("only dense tensors on the CPU or a CUDA device are supported")
    element(example.dtype.to_real())
    return TensorType(tuple(map(expression, example.shape)), example.dtype)


def have_one_type(a: Any, b: Any) -> bool:
    """Whether both are tensors, with equal shapes and element types."""
    if not (isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor)):
        return False
    return (a.dtype, *map(expression, a.shape)) == (b.dtype, *map(expression, b.shape))


def element(dtype: torch.dtype) -> str:
    if dtype not in _ELEMENTS:
        raise UnsupportedError(f"elements of type {dtype} are not supported")
    return _ELEMENTS[dtype]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    """PyTorch does arithmetic on 16-bit floats in 32 bits, and rounds once."""
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def expression(value: Any) -> Scalar:
    """A Python number if `value` is constant, and otherwise its SymPy expression."""
    if type(value) in (int, sympy.Symbol):
        return value  # Nearly every size is one of these.
    if isinstance(value, SYMBOLIC):
        value = value.node.expr
    if isinstance(value, sympy.Integer):
        return int(value)
    if isinstance(value, sympy.Number):
        return float(value)
    return bool(value) if value is sympy.true or value is sympy.false else value


def scalar_dtype(value: Scalar) -> torch.dtype:
    if not isinstance(value, sympy.Expr | int | float) or isinstance(value, bool):
        return torch.bool
    is_integer = value.is_integer if isinstance(value, sympy.Expr) else isinstance(value, int)
    return torch.int64 if is_integer else torch.float64


def is_static(size: Size) -> bool:
    return isinstance(size, int)


def equals(size: Size, value: int) -> Scalar:
    """Is not decided by SymPy, which takes every symbolic size to be positive."""
    return size == value if is_static(size) else sympy.Eq(Opaque(size), value)


def product(sizes: Iterable[Size]) -> Size:
    return expression(math.prod(sizes))


def replace(shape: Iterable[Size], axis: int, *sizes: Size) -> Shape:
    """`shape` with `sizes` in the place of dimension `axis`."""
    old = tuple(shape)
    return (*old[:axis], *sizes, *old[axis + 1 :])


def literal(value: Scalar, dtype: torch.dtype) -> Scalar:
    """`value` as the kind of Python number that `dtype` holds."""
    if isinstance(value, complex):
        raise UnsupportedError("it does not take a complex number")
    if dtype == torch.bool:
        return bool(value)
    return float(value) if dtype.is_floating_point else int(value)
