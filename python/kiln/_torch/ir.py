"""Builds one function of MLIR, in PyTorch's terms, with the builder that the compiler binds."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch

from kiln import _compiler
from kiln._compiler import DYNAMIC, Attribute, Block, Type, Value
from kiln._torch.types import Scalar, TensorType, UnsupportedError, element, expression

Operand = Value | Sequence[Value]
"""A value, or all those of a variadic or optional operand."""


class Function:
    """Makes any op, by name. One that its verifier rejects is an `UnsupportedError`."""

    def __init__(self) -> None:
        self.location = ""
        self._ops = _compiler.Builder()
        self._made: dict[tuple[object, ...], list[Value]] = {}
        self._types: dict[object, Type] = {}
        self._kernels: dict[str, Attribute] = {}
        self.index = self._ops.scalar_type("index")

    def type(self, type: TensorType | torch.dtype) -> Type:
        key = (type.static_shape, type.dtype) if isinstance(type, TensorType) else type
        if key not in self._types:
            self._types[key] = self._make_type(type)
        return self._types[key]

    def number(self, value: Scalar, type: Type) -> Attribute:
        """Rounds or wraps `value` to fit `type`, or each element if that is a tensor's."""
        return self._ops.number(type, value)

    def op(
        self,
        name: str,
        operands: Sequence[Operand],
        types: Sequence[Type],
        regions: Sequence[Block] = (),
        /,
        **attributes: Any,
    ) -> list[Value]:
        """An op with results and no regions is made only once."""
        groups = tuple((x,) if isinstance(x, Value) else tuple(x) for x in operands)
        given = {k: self._attribute(k, v) for k, v in attributes.items() if v is not None}
        try:
            chosen = self._ops.attributes(name, given)
            key = (name, groups, *types, chosen)
            results = None if regions else self._made.get(key)
            results = results or self._ops.create(
                name, groups, types, chosen, regions, self.location
            )
        except ValueError as error:
            raise UnsupportedError(str(error)) from None
        self._made[key] = results
        return results

    def resource(self, key: str, type: TensorType) -> Attribute:
        """Elements that the compiler is given under `key`, which must be new."""
        return self._ops.resource(key, self.type(type))

    def weight(self, key: str, type: TensorType) -> Value:
        """A constant whose elements the compiler is given under `key`."""
        if (key,) not in self._made:
            self._made[key,] = [self._ops.weight(self.resource(key, type), self.location)]
        return self._made[key,][0]

    def random_key(self) -> Value:
        """Unlike any other op, it is made anew each time."""
        name, type = "composite.random_key", self.type(TensorType((), torch.uint64))
        return self._ops.create(
            name, [], [type], self._ops.attributes(name, {}), [], self.location
        )[0]

    def kernel(self, text: str) -> Attribute:
        """The symbol of the tile kernel that `text` spells, for a `kiln.launch`."""
        if text not in self._kernels:
            try:
                self._kernels[text] = self._ops.add_kernel(text)
            except ValueError as error:
                raise UnsupportedError(str(error)) from None
        return self._kernels[text]

    def add_block(self) -> Block:
        """A block for `op` to take as a region."""
        return self._ops.add_block()

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Builds at the end of `block`."""
        outer, made = self._ops.block, dict(self._made)
        self._ops.block = block
        try:
            yield
        finally:
            self._ops.block, self._made = outer, made

    def argument(self, type: TensorType, attributes: dict[str, Any]) -> Value:
        return self._ops.add_argument(self.type(type), attributes)

    def finish(
        self, results: Sequence[tuple[Value, dict[str, Any]]], module: Mapping[str, Any]
    ) -> str:
        """The module as MLIR prints it. Each result comes with its attributes."""
        return self._ops.finish([x for x, _ in results], [a for _, a in results], dict(module))

    def _make_type(self, type: TensorType | torch.dtype) -> Type:
        if not isinstance(type, TensorType):
            return self._ops.scalar_type(element(type))
        if any(size is not None and size < 0 for size in type.static_shape):
            raise UnsupportedError(f"the shape {list(type.shape)} has a negative size")
        shape = [DYNAMIC if size is None else size for size in type.static_shape]
        return self._ops.tensor_type(shape, self.type(type.dtype))

    def _attribute(self, name: str, value: Any) -> Any:
        if isinstance(value, (int, float, str)):
            return value
        if isinstance(value, (list, tuple, range)):
            return [self._attribute(name, item) for item in value]
        if isinstance(value, torch.dtype):
            return self.type(value)
        if isinstance(value := expression(value), sympy.Basic | TensorType):
            raise UnsupportedError(f"{name} must be a constant")
        return value
