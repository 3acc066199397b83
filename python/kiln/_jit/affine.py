"""What is known about a tile of integers or booleans, beyond its value.

`pid * 64 + tl.arange(0, 64)` is a base and a stride, and comparing it with `n` gives an extent. A
load through such offsets, under such a mask, needs neither as a tile. These facts are computed in
64 bits, so they differ from the tile only where its own arithmetic overflows.
"""

from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple, TypeVar

from kiln._jit.emitter import Index, both, compare, compute, emit, spell

T = TypeVar("T")
Shape = tuple[int, ...]


class Affine(NamedTuple):
    """Element `i` is `base + sum(i * strides)`, if `guard` holds or is None. An axis of size 1 has
    stride 0."""

    base: Index
    strides: tuple[Index, ...] = ()
    guard: str | None = None
    is_widened: bool = False
    """Whether a narrower type may have wrapped on the way, so that this only serves addresses."""

    def combine(self, op: str, other: "Affine") -> "Affine":
        """A sum or a difference."""
        strides = [compute(op, x, y) for x, y in _align(self.strides, other.strides, 0)]
        base = compute(op, self.base, other.base)
        guard = both(self.guard, other.guard)
        return Affine(base, tuple(strides), guard, self.is_widened or other.is_widened)

    def scale(self, factor: Index) -> "Affine":
        strides = tuple(compute("muli", stride, factor) for stride in self.strides)
        return self._replace(base=compute("muli", self.base, factor), strides=strides)

    def get_range(self, extents: Sequence[Index]) -> tuple[Index, Index]:
        """The least and the greatest element within `extents`, which are not 0."""
        low = high = self.base
        for stride, extent in zip(self.strides, extents, strict=True):
            reach = compute("muli", compute("subi", extent, 1), stride)
            is_known = isinstance(stride, int)
            if not isinstance(stride, int) or stride < 0:
                low = compute("addi", low, reach if is_known else compute("minsi", reach, 0))
            if not isinstance(stride, int) or stride > 0:
                high = compute("addi", high, reach if is_known else compute("maxsi", reach, 0))
        return low, high

    def wrap(self, modulus: Index, shape: Shape) -> "Affine":
        """A remainder changes nothing in all tiles but those at the end."""
        low, high = self.get_range(shape)
        is_within = both(compare("sge", low, 0), compare("slt", high, modulus))
        return self._replace(guard=both(self.guard, is_within))

    def unless_masked(self, mask: "Bounds", shape: Shape) -> "Affine":
        """So does a `where` whose exact mask is true throughout."""
        guard = both(self.guard, mask.guard)
        for limit, size in zip(mask.limits, shape, strict=True):
            if limit is not None:
                guard = both(guard, compare("sge", limit, size))
        return self._replace(guard=guard)


class Bounds(NamedTuple):
    """A mask is false from each axis's limit on. If it is exact and `guard` holds, it is true
    everywhere else. A limit may lie outside the tile."""

    limits: tuple[Index | None, ...]
    is_exact: bool
    guard: str | None = None

    @staticmethod
    def below_zero(number: Affine, shape: Shape) -> "Bounds":
        """Of the mask `number < 0`."""
        unknown = Bounds((None,) * len(shape), False)
        moving = [(axis, stride) for axis, stride in enumerate(number.strides) if stride != 0]
        if number.guard or len(moving) != 1:
            return unknown
        axis, stride = moving[0]
        if not isinstance(stride, int):
            return unknown
        if stride < 0:
            return Bounds(unknown.limits, True, compare("slt", number.base, 0))
        limit = compute("ceildivsi", compute("subi", 0, number.base), stride)
        return Bounds(tuple(limit if i == axis else None for i in range(len(shape))), True)

    def intersect(self, other: "Bounds") -> "Bounds":
        limits = tuple(
            y if x is None else x if y is None else compute("minsi", x, y)
            for x, y in _align(self.limits, other.limits, None)
        )
        return Bounds(limits, self.is_exact and other.is_exact, both(self.guard, other.guard))

    def get_extents(self, shape: Shape) -> list[Index]:
        return [
            size if limit is None else compute("minsi", compute("maxsi", limit, 0), size)
            for limit, size in zip(self.limits, shape, strict=True)
        ]


def subtract_saturating(lhs: Index, rhs: Index) -> Index:
    """A difference that keeps its sign, and leaves room for further sums."""
    limit = 2**60
    half = compute("subi", compute("shrsi", lhs, 1), compute("shrsi", rhs, 1))
    clamped = compute("maxsi", compute("minsi", half, limit), -limit)
    exact = compute("subi", lhs, rhs)
    if isinstance(half, int):
        return exact if clamped == half else clamped
    is_near = compare("eq", clamped, half)
    return emit(f"arith.select {is_near}, {spell(exact)}, {spell(clamped)} : index")


def _align(lhs: Sequence[T], rhs: Sequence[T], missing: T) -> list[tuple[T, T]]:
    """Pairs axes from the last, as broadcasting does."""
    return list(zip_longest(lhs[::-1], rhs[::-1], fillvalue=missing))[::-1]
