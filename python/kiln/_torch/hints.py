"""The typical values of dynamic sizes: those that `shapes` states, or else the examples' own."""

from collections.abc import Mapping, Sequence

import torch
from torch.fx import Node

from kiln._errors import Error
from kiln._options import Shapes
from kiln._torch import nodes


def split_hints(name: str, shapes: Shapes) -> tuple[Shapes, dict[str, int]]:
    """Takes `{"x": ("batch~8", 3)}` apart into `{"x": ("batch", 3)}` and `{"batch": 8}`."""
    typical: dict[str, int] = {}

    def split(key: str, dim: int | str) -> int | str:
        if not isinstance(dim, str) or "~" not in dim:
            return dim
        symbol, _, text = dim.partition("~")
        refusal = f"{name}: error: input '{key}': '{dim}' needs"
        if not symbol or symbol[0] in "-0123456789":
            raise Error(f"{refusal} the name of a dynamic size, as in batch~8")
        if not (text.isascii() and text.isdigit() and 0 < (size := int(text)) < 2**63):
            raise Error(f"{refusal} a typical size of 1 or more, as in batch~8")
        if (first := typical.setdefault(symbol, size)) != size:
            raise Error(f"{name}: error: '{symbol}' is given two typical sizes, {first} and {size}")
        return symbol

    return {key: [split(key, dim) for dim in dims] for key, dims in shapes.items()}, typical


def find_typical(
    dims: Sequence[int | str], example: torch.Tensor, stated: Mapping[str, int]
) -> list[int]:
    """For each of `dims`, or 0 for a static one."""
    pairs = zip(dims, example.shape, strict=True)
    return [stated.get(dim, size) if isinstance(dim, str) else 0 for dim, size in pairs]


def find_traced(node: Node) -> list[int]:
    """The size that each dynamic dimension had when PyTorch traced it, or 0."""
    shape = getattr(nodes.example(node), "shape", ())
    return [size.node.hint or 0 if isinstance(size, torch.SymInt) else 0 for size in shape]
