"""The tensors that lowerings compute with."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from kiln._compiler import Value
from kiln._torch.types import Scalar, Size, TensorType


@dataclass(frozen=True, eq=False)
class Tensor(TensorType):
    """An SSA value. Its operators need equal element types, which a plain number adopts."""

    value: Value
    builder: "TensorOps" = field(repr=False)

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


class TensorOps(Protocol):
    """What tensors and sizes need of the `Builder` that makes them."""

    def apply(
        self, op: str, operands: Sequence[Any], shape: Iterable[Size], dtype: Any, **attributes: Any
    ) -> Tensor: ...
    def scalar(self, value: Scalar, dtype: torch.dtype) -> Tensor: ...
    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor: ...
    def unary(self, op: str, x: Tensor) -> Tensor: ...
    def binary(self, op: str, x: Tensor, other: Scalar) -> Tensor: ...
    def compare(self, relation: str, x: Tensor, other: Scalar) -> Tensor: ...
    def reshape(self, x: Tensor, shape: Iterable[Size]) -> Tensor: ...
