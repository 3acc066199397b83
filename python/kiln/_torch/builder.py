"""Writes one function of the kiln dialect as text, with a method for each kind of op."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest

import numpy as np
import sympy
import torch
from numpy.typing import NDArray

from kiln._torch.sizes import Sizes
from kiln._torch.tensors import as_bytes
from kiln._torch.types import (
    Scalar,
    Shape,
    Size,
    TensorType,
    element,
    expression,
    is_static,
    literal,
    quote,
    replace,
)

_ON_BOOLS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}


@dataclass(frozen=True, eq=False)
class Tensor(TensorType):
    """An SSA value. Its operators need equal element types, which a plain number adopts."""

    name: str
    builder: "Builder" = field(repr=False)

    def __neg__(self) -> "Tensor":
        return self.builder.unary("neg", self)

    def __add__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("add", self, other)

    def __sub__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("sub", self, other)

    def __mul__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("mul", self, other)

    def __truediv__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("div", self, other)

    def __rtruediv__(self, other: Scalar) -> "Tensor":
        return self.builder.scalar(other, self.dtype) / self

    def __and__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("bitwise and", self, other)

    def __or__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("bitwise or", self, other)

    def __xor__(self, other: Scalar) -> "Tensor":
        return self.builder.binary("bitwise xor", self, other)

    def __lt__(self, other: Scalar) -> "Tensor":
        return self.builder.compare("lt", self, other)

    def __gt__(self, other: Scalar) -> "Tensor":
        return self.builder.compare("gt", self, other)

    def to(self, dtype: torch.dtype) -> "Tensor":
        return self.builder.cast(self, dtype)

    def axis(self, dim: int) -> int:
        """A dimension that may count from the end."""
        return dim % max(self.rank, 1)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Prefers a static size to a dynamic one that must equal it, as the dialect does."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = [size for size in sizes if size != 1] or [1]
        result.append(next(filter(is_static, stretched), stretched[0]))
    return tuple(reversed(result))


class Builder:
    def __init__(self) -> None:
        self.sizes = Sizes(self)
        self.weights: dict[str, NDArray[np.uint8]] = {}
        self.next_state: dict[str, Tensor] = {}
        self.location = ""
        self._arguments: list[str] = []
        self._lines: list[str] = []
        self._defined: dict[str, str] = {}
        self._stored: dict[tuple[object, ...], Tensor] = {}

    # The function

    def argument(self, name: str, type: TensorType, dims: Sequence[str], more: str = "") -> Tensor:
        value = Tensor(type.shape, type.dtype, f"%arg{len(self._arguments)}", self)
        attributes = f"kiln.name = {quote(name)}, kiln.dims = [{', '.join(map(quote, dims))}]"
        self._arguments.append(f"{value.name}: {type.text} {{{attributes}{more}}}")
        return value

    def state(self, name: str, type: TensorType, dims: Sequence[str]) -> Tensor:
        """A tensor that the context keeps between runs. `next_state` says what it becomes."""
        return self.argument(name, type, dims, ", kiln.state")

    def finish(self, results: Mapping[str, Tensor]) -> str:
        types = [
            f"{x.text} {{kiln.name = {quote(name)}{more}}}"
            for tensors, more in ((results, ""), (self.next_state, ", kiln.state"))
            for name, x in tensors.items()
        ]
        values = [*results.values(), *self.next_state.values()]
        returned = f"{_names(values)} : {_types(values)}" if results else ""
        return "\n".join(
            [
                f"func.func @main({', '.join(self._arguments)}) -> ({', '.join(types)}) {{",
                *self._lines,
                f"  return {returned}\n}}\n",
            ]
        )

    def write(self, statement: str) -> None:
        location = f"loc({quote(self.location)})" if self.location else "loc(unknown)"
        self._lines.append(f"  {statement} {location}")

    def define(self, op: str) -> str:
        """Names the result of `op`, which is written only once."""
        if op not in self._defined:
            self._defined[op] = f"%{len(self._defined)}"
            self.write(f"{self._defined[op]} = {op}")
        return self._defined[op]

    def make(self, op: str, shape: Iterable[Size], dtype: torch.dtype) -> Tensor:
        """A kiln op whose text is `op` and then the type of its result."""
        type = TensorType(tuple(map(expression, shape)), dtype)
        return Tensor(type.shape, dtype, self.define(f"kiln.{op}{type.text}"), self)

    def apply(
        self, op: str, operands: Sequence[Tensor], shape: Iterable[Size], dtype: torch.dtype = None
    ) -> Tensor:
        """A kiln op that ends in a function type. `dtype` defaults to the first operand's."""
        return self.make(f"{op} : ({_types(operands)}) -> ", shape, dtype or operands[0].dtype)

    # Constants

    def scalar(self, value: Scalar, dtype: torch.dtype) -> Tensor:
        """A number as a tensor of rank 0, or a tensor as it is, in the type `dtype`."""
        if isinstance(value, Tensor):
            return self.cast(value, dtype)
        if isinstance(value := expression(value), sympy.Basic):
            return self.sizes.tensor(value, dtype)
        return self.make(f"constant dense<{literal(value, dtype)}> : ", (), dtype)

    def full(self, shape: Shape, value: Scalar, dtype: torch.dtype) -> Tensor:
        return self.broadcast(self.scalar(value, dtype), shape)

    def weight(self, tensor: torch.Tensor) -> Tensor:
        """A constant whose elements the compiler reads from the tensor's own memory."""
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if tensor.numel() == 0:
            return self.full(shape, 0, dtype)
        identity = (tensor.const_data_ptr(), dtype, shape, tensor.stride(), tensor.is_neg())
        if identity not in self._stored:
            key = f"weight{len(self.weights)}"
            self.weights[key] = as_bytes(tensor)
            self._stored[identity] = self.make(f"constant dense_resource<{key}> : ", shape, dtype)
        return self._stored[identity]

    def iota(self, *shape: Size) -> Tensor:
        return self.make(f"iota {self.sizes.mixed(shape)} : ", shape, torch.int64)

    def positions(self, shape: Shape, axis: int) -> Tensor:
        """0, 1, 2, ... along `axis`, ready to broadcast to `shape`."""
        return self.iota(*replace([1] * len(shape), axis, shape[axis]))

    # Elementwise ops

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        return self.apply(f"cast {x.name} to {element(dtype)}", [x], x.shape, dtype)

    def unary(self, op: str, x: Tensor, attributes: str = "") -> Tensor:
        return self.make(f"{op} {x.name} {attributes} : ", x.shape, x.dtype)

    def binary(self, op: str, x: Tensor, other: Scalar, dtype: torch.dtype = None) -> Tensor:
        y = other if isinstance(other, Tensor) else self.scalar(other, x.dtype)
        shape = broadcast_shapes(x.shape, y.shape)
        return self.apply(f"{op} {x.name}, {y.name}", [x, y], shape, dtype)

    def compare(self, relation: str, x: Tensor, other: Scalar) -> Tensor:
        return self.binary(f"compare {relation}", x, other, torch.bool)

    def select(self, condition: Tensor, on_true: Scalar, on_false: Scalar) -> Tensor:
        """At least one of the choices is a tensor."""
        dtype = (on_true if isinstance(on_true, Tensor) else on_false).dtype
        operands = [condition, self.scalar(on_true, dtype), self.scalar(on_false, dtype)]
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return self.apply(f"select {_names(operands)}", operands, shape, dtype)

    def reduce(self, kind: str, x: Tensor, axes: Iterable[int]) -> Tensor:
        if not (axes := sorted(axes)):
            return x
        if x.dtype == torch.bool:
            return self.reduce(_ON_BOOLS[kind], x.to(torch.uint8), axes).to(torch.bool)
        shape = (1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.apply(f"reduce {kind} {x.name} axes {axes}", [x], shape)

    # Ops that move elements

    def reshape(self, x: Tensor, shape: Iterable[Size]) -> Tensor:
        return self._to_shape("reshape", x, shape)

    def broadcast(self, x: Tensor, shape: Iterable[Size]) -> Tensor:
        return self._to_shape("broadcast", x, shape)

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        if (order := list(order)) == sorted(order):
            return x
        return self.apply(f"transpose {x.name} {order}", [x], (x.shape[axis] for axis in order))

    def slice(self, x: Tensor, axis: int, offset: Size, size: Size, stride: int = 1) -> Tensor:
        shape = replace(x.shape, axis, size)
        if (offset, stride, shape) == (0, 1, x.shape):
            return x
        offsets = self.sizes.mixed(replace([0] * x.rank, axis, offset))
        strides = list(replace([1] * x.rank, axis, stride))
        op = f"slice {x.name} offsets {offsets} sizes {self.sizes.mixed(shape)} strides {strides}"
        return self.make(f"{op} : {x.text} -> ", shape, x.dtype)

    def flip(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        for axis in axes:
            x = self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x

    def pad(self, x: Tensor, low: Sequence[Size], high: Sequence[Size], value: Scalar) -> Tensor:
        if all(size == 0 for size in (*low, *high)):
            return x
        borders = f"low {self.sizes.mixed(low)} high {self.sizes.mixed(high)}"
        typed = "" if x.dtype == torch.bool else f" : {element(x.dtype)}"
        op = f"pad {x.name} {borders} value({literal(value, x.dtype)}{typed}) : {x.text} -> "
        return self._make_with_sums(op, list(zip(x.shape, low, high, strict=True)), x.dtype)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        others = broadcast_shapes(*(replace(part.shape, axis, 1) for part in parts))
        terms = replace(([size] for size in others), axis, [part.shape[axis] for part in parts])
        op = f"concat {_names(parts)} axis {axis} : ({_types(parts)}) -> "
        return self._make_with_sums(op, terms, parts[0].dtype)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        shape = replace(x.shape, axis, *indices.shape)
        return self.apply(f"gather {x.name}, {indices.name} axis {axis}", [x, indices], shape)

    def scatter(
        self, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str | None = None
    ) -> Tensor:
        if combine and x.dtype == torch.bool:
            x, updates = x.to(torch.uint8), updates.to(torch.uint8)
            return self.scatter(x, indices, updates, axis, _ON_BOOLS[combine]).to(torch.bool)
        updates = self.broadcast(updates.to(x.dtype), replace(x.shape, axis, *indices.shape))
        operands = [x, indices, updates]
        op = f"scatter {_names(operands)} axis {axis}" + (f" combine {combine}" if combine else "")
        return self.apply(op, operands, x.shape)

    def argsort(self, x: Tensor, axis: int, first: Size, descending: bool) -> Tensor:
        order = "descending" if descending else ""
        op = f"argsort {x.name} axis {axis} first {self.sizes.mixed([first])} {order}"
        return self.make(f"{op} : {x.text} -> ", replace(x.shape, axis, first), torch.int64)

    def _to_shape(self, op: str, x: Tensor, shape: Iterable[Size]) -> Tensor:
        if (shape := tuple(map(expression, shape))) == x.shape:
            return x
        return self.make(
            f"{op} {x.name} to {self.sizes.mixed(shape)} : {x.text} -> ", shape, x.dtype
        )

    def _make_with_sums(
        self, op: str, sums: Sequence[Sequence[Size]], dtype: torch.dtype
    ) -> Tensor:
        """In an op's type, a sum with a dynamic term is dynamic even if the symbols cancel."""
        shape = [expression(sum(terms)) for terms in sums]
        stated = [
            sympy.Dummy() if is_static(size) and not all(map(is_static, terms)) else size
            for size, terms in zip(shape, (map(expression, terms) for terms in sums), strict=True)
        ]
        return self.reshape(self.make(op, stated, dtype), shape)


def _names(tensors: Iterable[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)


def _types(tensors: Iterable[Tensor]) -> str:
    return ", ".join(tensor.text for tensor in tensors)
