"""The memory that a kernel sees behind each tensor of a graph.

A compiled model has no strides. So a tensor's memory is rebuilt, by ordinary operators, as a flat
buffer in which the strides that the caller has read are the true ones. Views of one tensor share
its buffer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true, sym_eq

from kiln._torch import nodes


@dataclass(eq=False)
class Region:
    """A buffer from the first element of `owner` to its last."""

    owner: Tensor
    strides: Sequence[Any]
    order: list[int] | None
    """Of the axes in memory, unless they leave gaps or overlap. Gaps hold zeros."""

    def read(self) -> Tensor:
        if self.order is not None:
            return self.owner.permute(self.order).reshape(-1)
        zeros = self.owner.new_zeros(measure(self.owner.shape, self.strides))
        return zeros.index_put((self._list_positions(),), self.owner.reshape(-1))

    def write(self, buffer: Tensor) -> None:
        if self.order is None:
            self.owner.copy_(buffer[self._list_positions()].view(self.owner.shape))
            return
        dense = buffer.view([self.owner.shape[axis] for axis in self.order])
        self.owner.copy_(dense.permute([self.order.index(a) for a in range(len(self.order))]))

    def _list_positions(self) -> Tensor:
        positions = self.owner.new_zeros((), dtype=torch.int64)
        for size, stride in zip(self.owner.shape, self.strides, strict=True):
            positions = positions[..., None] + torch.arange(size, device=positions.device) * stride
        return positions.view(-1)


@dataclass
class Placement:
    region: Region
    start: Any
    length: Any
    is_whole: bool


def measure(shape: Sequence[Any], strides: Sequence[Any]) -> Any:
    """The number of elements from the first to the last, which is 0 if there are none."""
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    for size in shape:
        length = length * torch.sym_min(size, 1)
    return length


def place(tensors: Sequence[Tensor], all_strides: Sequence[Any]) -> list[Placement]:
    """`all_strides` are those that the caller saw. A decomposition may have changed them since."""
    regions: list[Region] = []
    placements, rest = [], list(all_strides)
    for x in tensors:
        strides, rest = rest[: x.dim()], rest[x.dim() :]
        region = _find_base(x, strides) or Region(x, strides, _find_order(x.shape, strides))
        known = next((other for other in regions if _are_one(other, region)), None)
        regions.append(region := known or region)
        start = x.storage_offset() - region.owner.storage_offset()
        is_whole = region.owner is x or (
            _find_order(x.shape, strides) is not None
            and statically_known_true(x.numel() == region.owner.numel())
        )
        is_dense = is_whole and region.order is not None
        length = x.numel() if is_dense else measure(x.shape, strides)
        placements.append(Placement(region, start, length, is_whole))
    return placements


def share_storage(a: Region, b: Region) -> bool:
    return bool(a.owner.untyped_storage()._cdata == b.owner.untyped_storage()._cdata)


def _find_base(x: Tensor, strides: Sequence[Any]) -> Region | None:
    base = x._base
    if base is None or base.dtype != x.dtype or x.is_neg() != base.is_neg():
        return None
    order = _find_order(base.shape, base.stride())
    if order is None or not guard_or_false(sym_eq(tuple(x.stride()), tuple(strides))):
        return None
    return Region(base, base.stride(), order)


def _are_one(a: Region, b: Region) -> bool:
    def get_layout(region: Region) -> tuple[Any, ...]:
        x = region.owner
        return x.storage_offset(), *x.shape, *region.strides

    if not share_storage(a, b) or (a.owner.dtype, a.owner.dim()) != (b.owner.dtype, b.owner.dim()):
        return False
    return bool(statically_known_true(sym_eq(get_layout(a), get_layout(b))))


def _find_order(shape: Sequence[Any], strides: Sequence[Any]) -> list[int] | None:
    """The axes from the outermost to the innermost, if the elements fill their memory."""
    axes = list(range(len(shape)))
    for order in (axes, sorted(axes, key=lambda axis: -nodes.hint(strides[axis]))):
        count, padded = 1, 1
        for axis in reversed(order):
            size, stride = shape[axis], strides[axis]
            # PyTorch's own strides count an empty axis as one element.
            facts = (size == 1, stride == count, stride == padded)
            if not any(map(statically_known_true, facts)):
                break
            count, padded = count * size, padded * torch.sym_max(size, 1)
        else:
            return order
    return None
