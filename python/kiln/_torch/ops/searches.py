"""What follows from the order of elements: medians, modes, binary searches and distinct values."""

import math
from functools import partial
from typing import Any

import sympy
import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import forbid, require
from kiln._torch.ops.elementwise import common_dtype, is_nan
from kiln._torch.ops.indexing import take_along
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import Scalar, Size, TensorType, equals, is_static, replace

Found = tuple[Tensor, Tensor]
"""Elements, and their positions."""


def _rows(g: Context, x: Tensor, dim: int, what: str) -> tuple[Tensor, int]:
    """`x` with at least one dimension, and the axis along which it must have elements."""
    x = g.reshape(x, x.shape or (1,))
    g.sizes.require(sympy.Not(equals(x.shape[dim], 0)), f"an empty dimension has no {what}")
    return x, x.axis(dim)


def _order(g: Context, x: Tensor, axis: int) -> Tensor:
    return g.argsort(x, axis, x.shape[axis], descending=False)


@lowers("kthvalue")
def _kth_least(g: Context, x: Tensor, k: Size, dim: int, keepdim: bool) -> Found:
    x, axis = _rows(g, x, dim, "k-th value")
    position = g.slice(g.argsort(x, axis, k, descending=False), axis, k - 1, 1)
    return take_along(g, x, axis, position), position


def _median_rank(g: Context, x: Tensor, axis: int, skips_nans: bool) -> Tensor:
    """The median's place among the sorted elements, of which NaNs are the last."""
    length = x.shape[axis]
    numbers = g.reduce("sum", g.compare("eq", x, x).to(torch.int64), [axis])
    if skips_nans:
        return (g.select(numbers > 0, numbers, length) - 1) / 2
    return g.select(numbers < length, numbers, (numbers - 1) / 2)


def _median_along(skips_nans: bool, g: Context, x: Tensor, dim: int, keepdim: bool) -> Found:
    x, axis = _rows(g, x, dim, "median")
    position = take_along(g, _order(g, x, axis), axis, _median_rank(g, x, axis, skips_nans))
    return take_along(g, x, axis, position), position


def _median(skips_nans: bool, g: Context, x: Tensor) -> Tensor:
    x = g.reshape(x, [x.count])
    if not x.is_float:
        return _median_along(skips_nans, g, x, 0, False)[0]
    padded = g.pad(x, [0], [1], math.nan)  # This is the median of no elements.
    return g.gather(padded, g.gather(_order(g, padded, 0), _median_rank(g, x, 0, skips_nans), 0), 0)


for _name, _skips_nans in (("median", False), ("nanmedian", True)):
    lowers(_name)(partial(_median, _skips_nans))
    lowers(f"{_name}.dim")(partial(_median_along, _skips_nans))


@lowers("mode")
def _mode(g: Context, x: Tensor, dim: int, keepdim: bool) -> Found:
    """The least of the most frequent values, and its last position."""
    x, axis = _rows(g, x, dim, "mode")
    order, places = _order(g, x, axis), g.positions(x.shape, axis)
    values = take_along(g, x, axis, order)
    previous = g.gather(values, g.iota(x.shape[axis]) - 1, axis)
    starts = g.select(g.compare("ne", values, previous), places, 0)
    runs = places - g.unary("scan max", starts, axis=axis)
    is_longest = g.compare("eq", runs, g.reduce("max", runs, [axis]))
    end = g.reduce("min", g.select(is_longest, places, x.shape[axis]), [axis])
    return take_along(g, values, axis, end), take_along(g, order, axis, end)


# Binary search


def search_sorted(g: Context, rows: Tensor, values: Tensor, right: bool) -> Tensor:
    """How many elements of a sorted row are less than each value, or with `right` at most that."""
    type = TensorType(values.shape, torch.int64)
    return g.op("composite.search_sorted", [rows, values], [type], right=right)[0]


@lowers("searchsorted.Tensor", "searchsorted.Scalar")
def _search(
    g: Context,
    rows: Tensor,
    values: Scalar,
    *,
    right: bool,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    require(side in (None, "left", "right"), f"side must be 'left' or 'right', not {side!r}")
    require(rows.rank, "the sorted sequence must have a dimension")
    if sorter:
        require(sorter.dtype == torch.int64, "the sorter must hold int64")
        is_outside = (sorter < 0) | g.compare("ge", sorter, rows.shape[-1])
        forbid(g, is_outside, "an index in the sorter is out of range")
        rows = take_along(g, rows, rows.rank - 1, sorter)
    dtype = common_dtype(rows, values)
    return search_sorted(g, rows.to(dtype), g.scalar(values, dtype), right or side == "right")


@lowers("bucketize.Tensor", "bucketize.Scalar")
def _bucketize(g: Context, values: Scalar, boundaries: Tensor, *, right: bool) -> Tensor:
    return _search(g, boundaries, values, right=right)


def _trace_bucketize(values: Any, boundaries: torch.Tensor, **options: bool) -> torch.Tensor:
    torch._check(boundaries.dim() == 1, lambda: "the boundaries must have one dimension")
    return torch.searchsorted(boundaries, values, **options)


# PyTorch finds the result's shape by a decomposition that fixes the number of boundaries.
OVERRIDES[torch.ops.aten.bucketize.Tensor] = _trace_bucketize
OVERRIDES[torch.ops.aten.bucketize.Scalar] = _trace_bucketize


@lowers("isin.Tensor_Tensor")
def _is_in(g: Context, x: Tensor, members: Tensor, *, invert: bool) -> Tensor:
    dtype, count = common_dtype(x, members), members.count
    require(torch.bool not in (x.dtype, members.dtype), "booleans are not supported")
    x, members = x.to(dtype), g.reshape(members.to(dtype), [count])
    if is_static(count) and count <= 64:
        matches = g.compare("eq", g.reshape(x, (*x.shape, 1)), members)
        return g.reduce("max", matches, [x.rank]) ^ invert
    members = keys = g.gather(members, _order(g, members, 0), 0)
    if members.is_float:
        keys = g.select(is_nan(g, members), math.inf, members)
    places = search_sorted(g, keys, x, right=False)
    nearest = g.gather(g.pad(members, [0], [1], 0), places, 0)
    return (g.compare("eq", nearest, x) & g.compare("lt", places, count)) ^ invert


# Distinct values


def _unique(g: Context, x: Tensor, dim: int | None, consecutive: bool) -> list[Tensor | None]:
    require(dim != -1, "PyTorch traces dim=-1 with a wrong shape; count from the front instead")
    if dim is None:
        x, dim = g.reshape(x, [x.count]), 0
    axis, distinct = x.axis(dim), g.result.shape[dim]
    types = [TensorType(replace(x.shape, axis, distinct), x.dtype)]
    types += [TensorType((size,), torch.int64) for size in (distinct, x.shape[axis], distinct)]
    values, _, inverse, counts = g.op(
        "composite.unique", [x], types, axis=axis, consecutive=consecutive
    )
    return [values, inverse if g.is_used(1) else None, counts if g.is_used(2) else None]


@lowers("_unique2")
def _unique_elements(g: Context, x: Tensor, *_: object) -> list[Tensor | None]:
    return _unique(g, x, None, consecutive=False)


@lowers("unique_dim")
def _unique_slices(g: Context, x: Tensor, dim: int, *_: object) -> list[Tensor | None]:
    return _unique(g, x, dim, consecutive=False)


@lowers("unique_consecutive")
def _unique_runs(
    g: Context, x: Tensor, inverse: bool, counts: bool, dim: int | None
) -> list[Tensor | None]:
    return _unique(g, x, dim if x.rank else None, consecutive=True)
