"""The operators on runs of unequal length: bags of embeddings, repeats and segments."""

import math

import sympy
import torch

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import forbid, require, require_equal
from kiln._torch.ops.indexing import select_rows
from kiln._torch.ops.searches import search_sorted
from kiln._torch.types import Scalar, Size, compute_dtype, expression, product

_SUM, _MEAN, _MAX = range(3)


def count_marks(g: Context, marks: Tensor, length: Size) -> Tensor:
    """For each position below `length`, how many of `marks` are at most that position."""
    zeros, one = g.full((length + 1,), 0, torch.int64), g.scalar(1, torch.int64)
    counts = g.slice(g.scatter(zeros, marks, one, 0, "sum"), 0, 0, length)
    return g.unary("scan sum", counts, axis=0)


def _lengths(g: Context, edges: Tensor) -> Tensor:
    """The distances between neighbours along the last axis."""
    axis, count = edges.rank - 1, edges.shape[-1] - 1
    return g.slice(edges, axis, 1, count) - g.slice(edges, axis, 0, count)


@lowers("repeat_interleave.Tensor")
def _repeat_positions(g: Context, repeats: Tensor, *, output_size: Size | None) -> Tensor:
    require(repeats.dtype in (torch.int32, torch.int64), "the repeats must be int32 or int64")
    require(repeats.rank == 1, "the repeats must be a list")
    forbid(g, repeats < 0, "the repeats must not be negative")
    repeats = repeats.to(torch.int64)
    total = g.sizes.read(g.reduce("sum", repeats, [0]))
    if output_size is not None:
        require_equal(g, output_size, total, "output_size is {0}, but the repeats add up to {1}")
        total = output_size
    return count_marks(g, g.unary("scan sum", repeats, axis=0), total)


# Bags of embeddings


def _equal_bags(g: Context, count: Size) -> tuple[Size, Size] | None:
    """The number of bags and their size, if the offsets are those that a matrix of indices gets."""
    offsets = g.node.args[2]
    if offsets.target is not torch.ops.aten.arange.start_step:
        return None
    given = (nodes.example(x) if isinstance(x, torch.fx.Node) else x for x in offsets.args)
    start, end, size, *_ = (*map(expression, given), 1)
    bags = sympy.cancel(sympy.sympify(count) / size)
    return (expression(bags), size) if (start, end) == (0, count) and bags.is_integer else None


def _find_bags(g: Context, offsets: Tensor, count: Size) -> Tensor:
    """The bag of each of `count` indices."""
    offsets = offsets.to(torch.int64)
    forbid(g, (offsets > 0) & (g.iota(offsets.count) < 1), "the first offset must be 0")
    is_bad = _lengths(g, g.pad(offsets, [1], [0], 0)) < 0
    forbid(g, is_bad | (offsets > count), "the offsets must ascend, and not pass the last index")
    return count_marks(g, offsets, count) - 1


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def _embedding_bag(
    g: Context,
    table: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_gradient: bool,
    mode: int,
    is_sparse: bool,
    weights: Tensor | None,
    has_last_offset: bool,
    padding: Size,
) -> tuple[Tensor | None, ...]:
    require(not any(map(g.is_used, (1, 2, 3))), "the results for its gradient are not supported")
    require(indices.rank == offsets.rank == 1, "the indices and the offsets must be lists")
    require(not weights or weights.dtype == table.dtype, "the weights must have the table's type")
    count, bags = indices.count, g.result.shape[0]
    even = None if has_last_offset else _equal_bags(g, count)
    places = None if even else _find_bags(g, offsets, count)
    indices = g.reshape(indices, even or [count])
    column = (*indices.shape, 1)

    def combine(kind: str, items: Tensor, neutral: float) -> Tensor:
        if padding != -1:
            items = g.select(g.reshape(g.compare("eq", indices, padding), column), neutral, items)
        if not places:
            return g.reduce(kind, items, [1])
        # A spare bag takes the indices after the last offset.
        start = g.full((bags + 1, items.shape[1]), neutral, items.dtype)
        return g.slice(g.scatter(start, places, items, 0, kind), 0, 0, bags)

    rows = select_rows(g, table, 0, indices).to(compute_dtype(table.dtype))
    if weights:
        rows = rows * g.reshape(weights.to(rows.dtype), column)
    result = combine("max", rows, -math.inf) if mode == _MAX else combine("sum", rows, 0)
    if mode != _SUM:
        sizes = combine("sum", g.full(column, 1, torch.int64), 0)
        result = g.select(sizes > 0, result / sizes.to(rows.dtype) if mode == _MEAN else result, 0)
    return result, None, None, None


# Segments

_NEUTRAL = {"sum": 0, "mean": 0, "prod": 1, "max": -math.inf, "min": math.inf}


@lowers("segment_reduce")
def _reduce_segments(
    g: Context,
    x: Tensor,
    reduce: str,
    *,
    lengths: Tensor | None,
    offsets: Tensor | None,
    axis: int,
    unsafe: bool,
    initial: Scalar,
) -> Tensor:
    axis, kind = x.axis(axis), reduce.removeprefix("a")
    given = offsets or lengths
    assert given
    require(kind in _NEUTRAL, f"there is no reduction {reduce!r}")
    require(given.rank == axis + 1, "the axis must be the last of the lengths or offsets")
    rows, extent, edges = product(x.shape[:axis]), x.shape[axis], given.to(torch.int64)
    edges = g.reshape(edges, (rows, given.shape[-1]))
    if not offsets:
        edges = g.unary("scan sum", g.pad(edges, [0, 1], [0, 0], 0), axis=1)
        if not unsafe:
            is_short = g.reduce("max", edges, [1]) < extent
            forbid(g, is_short, "the lengths must add up to the size of the axis")
    lengths, count = _lengths(g, edges), edges.shape[1] - 1
    forbid(g, lengths < 0, "a segment must not have a negative length")
    forbid(g, (edges < 0) | (edges > extent), "the segments must lie within the axis")

    # Each row has a spare segment at either end, for the elements outside its offsets.
    places = search_sorted(g, edges, g.broadcast(g.iota(extent), (rows, extent)), right=True)
    places = places + g.iota(rows, 1) * (count + 2)
    width, dtype = product(x.shape[axis + 1 :]), compute_dtype(x.dtype)
    start = g.full(
        (rows * (count + 2), width), _NEUTRAL[kind] if initial is None else initial, dtype
    )
    items = g.reshape(x, (rows, extent, width))
    result = g.scatter(start, places, items, 0, "sum" if kind == "mean" else kind)
    result = g.slice(g.reshape(result, (rows, count + 2, width)), 1, 1, count)
    if kind != "mean":
        return result
    divisors = lengths if initial is None else g.binary("max", lengths, 1)
    return result / g.reshape(divisors, (rows, count, 1)).to(dtype)
