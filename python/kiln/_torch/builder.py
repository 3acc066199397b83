"""Builds one function of the kiln dialect, with a method for each kind of op."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
import sympy
import torch
from numpy.typing import NDArray

from kiln._compiler import Value
from kiln._options import Source
from kiln._torch.ir import Function, Operand
from kiln._torch.sizes import Sizes
from kiln._torch.tensors import as_bytes
from kiln._torch.types import (
    Scalar,
    Shape,
    Size,
    TensorType,
    expression,
    is_static,
    literal,
    replace,
)
from kiln._torch.values import Tensor as Tensor

_ON_BOOLS = {"sum": "max", "max": "max", "prod": "min", "min": "min"}
_STATE = {"kiln.state": True}


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Prefers a static size to a dynamic one that must equal it, as the dialect does."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        stretched = [size for size in sizes if size != 1] or [1]
        result.append(next(filter(is_static, stretched), stretched[0]))
    return tuple(reversed(result))


class Builder:
    def __init__(self) -> None:
        self.ir = Function()
        self.sizes = Sizes(self, self.ir)
        self._weights: dict[str, NDArray[np.uint8]] = {}
        self.next_state: dict[str, Tensor] = {}
        self._keys: dict[tuple[object, ...], str] = {}

    # The function

    def argument(self, name: str, type: TensorType, dims: Sequence[str], **more: Any) -> Tensor:
        attributes = {"kiln.name": name, "kiln.dims": list(dims), **more}
        return Tensor(type.shape, type.dtype, self.ir.argument(type, attributes), self)

    def state(self, name: str, type: TensorType, dims: Sequence[str]) -> Tensor:
        """A tensor that the context keeps between runs. `next_state` says what it becomes."""
        return self.argument(name, type, dims, **_STATE)

    def state_from(self, name: str, initial: torch.Tensor) -> Tensor:
        """The same, if it starts as `initial` and not as zeros."""
        type = TensorType(tuple(initial.shape), initial.dtype)
        if not (elements := as_bytes(initial)).any():
            return self.state(name, type, [""] * type.rank)
        self._weights[key := f"state{len(self._weights)}"] = elements
        value = {"kiln.state": self.ir.resource(key, type)}
        return self.argument(name, type, [""] * type.rank, **value)

    def finish(self, name: str, results: Mapping[str, Tensor], **properties: str) -> Source:
        returned = [
            (x.value, {"kiln.name": key, **more})
            for tensors, more in ((results, {}), (self.next_state, _STATE))
            for key, x in tensors.items()
        ]
        text = self.ir.finish(returned, {"kiln.properties": properties} if properties else {})
        # The builder is part of a cycle, which would hold the weights until it is collected.
        weights, self._weights = self._weights, {}
        return Source(name, mlir=text, weights=weights)

    # Any op

    def op(
        self, name: str, operands: Sequence[Any], types: Iterable[TensorType], /, **attributes: Any
    ) -> list[Tensor]:
        """The results of an op such as `composite.log_cum_sum_exp`.

        An operand is a `Tensor`, a `Size` for an index, a list of either for a variadic one, or
        None for an optional one that is left out. An attribute is a number, a bool, a string, a
        list or a dtype, and takes the form that the op declares. None leaves it out.
        """
        types = [TensorType(tuple(map(expression, type.shape)), type.dtype) for type in types]
        given = list(map(self._operand, operands))
        values = self.ir.op(name, given, list(map(self.ir.type, types)), **attributes)
        return [Tensor(t.shape, t.dtype, x, self) for t, x in zip(types, values, strict=True)]

    def apply(
        self,
        op: str,
        operands: Sequence[Any],
        shape: Iterable[Size],
        dtype: torch.dtype = None,
        **attributes: Any,
    ) -> Tensor:
        """An op of the kiln dialect, with its `kind` if it has one, as in "reduce sum".

        `dtype` defaults to the first operand's.
        """
        name, _, kind = op.partition(" ")
        type = TensorType(tuple(shape), dtype or operands[0].dtype)
        return self.op(f"kiln.{name}", operands, [type], **{"kind": kind or None, **attributes})[0]

    def _operand(self, operand: Any) -> Operand:
        if isinstance(operand, list | tuple):
            return list(map(self._value, operand))
        return [] if operand is None else self._value(operand)

    def _value(self, operand: Any) -> Value:
        if isinstance(operand, Tensor):
            return operand.value
        return operand if isinstance(operand, Value) else self.sizes.index(operand)

    # Constants

    def scalar(self, value: Scalar, dtype: torch.dtype) -> Tensor:
        """A number as a tensor of rank 0, or a tensor as it is, in the type `dtype`."""
        if isinstance(value, Tensor):
            return self.cast(value, dtype)
        if isinstance(value := expression(value), sympy.Basic):
            return self.sizes.tensor(value, dtype)
        elements = self.ir.number(literal(value, dtype), self.ir.type(TensorType((), dtype)))
        return self.apply("constant", [], (), dtype, value=elements)

    def full(self, shape: Shape, value: Scalar, dtype: torch.dtype) -> Tensor:
        return self.broadcast(self.scalar(value, dtype), shape)

    def weight(self, tensor: torch.Tensor) -> Tensor:
        """A constant whose elements the compiler reads from the tensor's own memory."""
        shape, dtype = tuple(tensor.shape), tensor.dtype
        if tensor.numel() == 0:
            return self.full(shape, 0, dtype)
        identity = (tensor.const_data_ptr(), dtype, shape, tensor.stride(), tensor.is_neg())
        if identity not in self._keys:
            self._keys[identity] = f"weight{len(self._weights)}"
            self._weights[self._keys[identity]] = as_bytes(tensor)
        value = self.ir.weight(self._keys[identity], TensorType(shape, dtype))
        return Tensor(shape, dtype, value, self)

    def iota(self, *shape: Size) -> Tensor:
        dynamic, static = self.sizes.mixed(shape)
        return self.apply("iota", [dynamic], shape, torch.int64, static_sizes=static)

    def positions(self, shape: Shape, axis: int) -> Tensor:
        """0, 1, 2, ... along `axis`, ready to broadcast to `shape`."""
        return self.iota(*replace([1] * len(shape), axis, shape[axis]))

    # Elementwise ops

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        return self.apply("cast", [x], x.shape, dtype, to=dtype)

    def unary(self, op: str, x: Tensor, **attributes: Any) -> Tensor:
        return self.apply(op, [x], x.shape, **attributes)

    def binary(self, op: str, x: Tensor, other: Scalar, dtype: torch.dtype = None) -> Tensor:
        y = other if isinstance(other, Tensor) else self.scalar(other, x.dtype)
        shape = broadcast_shapes(x.shape, y.shape)
        return self.apply(op, [x, y], shape, dtype)

    def compare(self, relation: str, x: Tensor, other: Scalar) -> Tensor:
        return self.binary(f"compare {relation}", x, other, torch.bool)

    def select(self, condition: Tensor, on_true: Scalar, on_false: Scalar) -> Tensor:
        """At least one of the choices is a tensor."""
        dtype = (on_true if isinstance(on_true, Tensor) else on_false).dtype
        operands = [condition, self.scalar(on_true, dtype), self.scalar(on_false, dtype)]
        shape = broadcast_shapes(*(operand.shape for operand in operands))
        return self.apply("select", operands, shape, dtype)

    def reduce(self, kind: str, x: Tensor, axes: Iterable[int]) -> Tensor:
        if not (axes := sorted(axes)):
            return x
        if x.dtype == torch.bool:
            return self.reduce(_ON_BOOLS[kind], x.to(torch.uint8), axes).to(torch.bool)
        shape = (1 if axis in axes else size for axis, size in enumerate(x.shape))
        return self.apply("reduce", [x], shape, kind=kind, axes=axes)

    # Ops that move elements

    def reshape(self, x: Tensor, shape: Iterable[Size]) -> Tensor:
        return self._to_shape("reshape", x, shape)

    def broadcast(self, x: Tensor, shape: Iterable[Size]) -> Tensor:
        return self._to_shape("broadcast", x, shape)

    def transpose(self, x: Tensor, order: Iterable[int]) -> Tensor:
        if (order := list(order)) == sorted(order):
            return x
        return self.apply("transpose", [x], (x.shape[axis] for axis in order), permutation=order)

    def slice(self, x: Tensor, axis: int, offset: Size, size: Size, stride: int = 1) -> Tensor:
        shape = replace(x.shape, axis, size)
        if (offset, stride, shape) == (0, 1, x.shape):
            return x
        offsets, static_offsets = self.sizes.mixed(replace([0] * x.rank, axis, offset))
        sizes, static_sizes = self.sizes.mixed(shape)
        return self.apply(
            "slice",
            [x, offsets, sizes],
            shape,
            static_offsets=static_offsets,
            static_sizes=static_sizes,
            strides=replace([1] * x.rank, axis, stride),
        )

    def flip(self, x: Tensor, axes: Iterable[int]) -> Tensor:
        for axis in axes:
            x = self.slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
        return x

    def pad(self, x: Tensor, low: Sequence[Size], high: Sequence[Size], value: Scalar) -> Tensor:
        if all(size == 0 for size in (*low, *high)):
            return x
        (before, static_low), (after, static_high) = map(self.sizes.mixed, (low, high))
        return self._apply_with_sums(
            "pad",
            [x, before, after],
            list(zip(x.shape, low, high, strict=True)),
            static_low=static_low,
            static_high=static_high,
            value=self.ir.number(literal(value, x.dtype), self.ir.type(x.dtype)),
        )

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        if len(parts) == 1:
            return parts[0]
        sizes = list(zip(*(part.shape for part in parts), strict=True))
        terms = replace(([next(filter(is_static, n), n[0])] for n in sizes), axis, sizes[axis])
        return self._apply_with_sums("concat", parts, terms, axis=axis)

    def gather(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        shape = replace(x.shape, axis, *indices.shape)
        return self.apply("gather", [x, indices], shape, axis=axis)

    def scatter(
        self, x: Tensor, indices: Tensor, updates: Tensor, axis: int, combine: str | None = None
    ) -> Tensor:
        if combine and x.dtype == torch.bool:
            x, updates = x.to(torch.uint8), updates.to(torch.uint8)
            return self.scatter(x, indices, updates, axis, _ON_BOOLS[combine]).to(torch.bool)
        updates = self.broadcast(updates.to(x.dtype), replace(x.shape, axis, *indices.shape))
        return self.apply("scatter", [x, indices, updates], x.shape, axis=axis, combine=combine)

    def argsort(self, x: Tensor, axis: int, first: Size, descending: bool) -> Tensor:
        dynamic, static = self.sizes.mixed([first])
        attributes = {"axis": axis, "static_first": static, "descending": bool(descending)}
        shape = replace(x.shape, axis, first)
        return self.apply("argsort", [x, dynamic], shape, torch.int64, **attributes)

    def _to_shape(self, op: str, x: Tensor, shape: Iterable[Size]) -> Tensor:
        if (shape := tuple(map(expression, shape))) == x.shape:
            return x
        dynamic, static = self.sizes.mixed(shape)
        return self.apply(op, [x, dynamic], shape, static_sizes=static)

    def _apply_with_sums(
        self, op: str, operands: Sequence[Any], sums: Sequence[Sequence[Size]], **attributes: Any
    ) -> Tensor:
        """In an op's type, a sum with a dynamic term is dynamic even if the symbols cancel."""
        shape = [expression(sum(terms)) for terms in sums]
        stated = [
            sympy.Dummy() if is_static(size) and not all(map(is_static, terms)) else size
            for size, terms in zip(shape, (map(expression, terms) for terms in sums), strict=True)
        ]
        return self.reshape(self.apply(op, operands, stated, **attributes), shape)
