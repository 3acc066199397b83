"""What a lowering is: a function from one ATen call to ops of the kiln dialect.

It takes a `Context` and then the operator's positional arguments, with defaults filled in. Of the
keyword-only arguments it is given those that it names. Tensors arrive as `Tensor`s and symbolic
numbers as SymPy expressions. The importer casts and reshapes what it returns to the type that
PyTorch traced, so a lowering need not handle `dtype` or `keepdim`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from kiln._torch.regions import RegionBuilder
from kiln._torch.types import TensorType, type_of

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

LOWERINGS: dict[Any, Lowering] = {}
COMPLEX_LOWERINGS: dict[Any, Lowering] = {}
"""For the nodes that read or make a complex tensor, which is a `Complex` to them."""


class Context(RegionBuilder):
    """A builder that knows the node being lowered, and the values of those before it."""

    node: torch.fx.Node

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[torch.fx.Node, Any] = {}

    @property
    def result(self) -> TensorType:
        """The traced type of the node's result, or of its first; of a complex one's parts."""
        example = self.node.meta["val"]
        type = type_of(example[0] if isinstance(example, tuple | list) else example)
        return TensorType(type.shape, type.dtype.to_real())

    def is_used(self, result: int) -> bool:
        return any(
            user.target is not operator.getitem or (user.args[1] == result and user.users)
            for user in self.node.users
        )


def lowers(*names: str, table: dict[Any, Lowering] = LOWERINGS) -> Callable[[F], F]:
    """Registers a lowering for operators such as `relu`, `add.Tensor` and `prims::iota`."""

    def register(lowering: F) -> F:
        for name in names:
            namespace, _, qualified = name.rpartition("::")
            packet, _, overload = qualified.partition(".")
            overloads = getattr(getattr(torch.ops, namespace or "aten"), packet)
            has_overloads = namespace != "higher_order"
            op = getattr(overloads, overload or "default") if has_overloads else overloads
            table[op] = lowering
        return lowering

    return register


def lowers_by_name(name: str) -> Callable[[F], F]:
    """The same for an operator whose library may never be loaded, named as `str` gives it."""

    def register(lowering: F) -> F:
        LOWERINGS[name] = lowering
        return lowering

    return register


lowers_complex = partial(lowers, table=COMPLEX_LOWERINGS)
