"""Reads and writes at computed indices. An index out of range is an error when the model runs."""

from collections.abc import Sequence
from functools import partial

import torch

from kiln._torch import nodes
from kiln._torch.builder import Tensor, broadcast_shapes
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import require, require_equal
from kiln._torch.ops.elementwise import checked
from kiln._torch.types import (
    Scalar,
    Shape,
    Size,
    UnsupportedError,
    compute_dtype,
    product,
    replace,
)

Indices = Sequence[Tensor | None]

_COMBINERS = {"sum": "sum", "prod": "prod", "amax": "max", "amin": "min", "mean": "sum"}


def _refuse_negative(g: Context, indices: Tensor, extent: Size) -> Tensor:
    """Kiln counts a negative index from the end, which most ATen operators do not."""
    least = g.sizes.read(g.reduce("min", indices, range(indices.rank)))
    message = "index {0} is out of range for a dimension of size {1}"
    g.sizes.require(least >= 0, message, least, extent)
    return indices


def _from_front(g: Context, indices: Tensor, extent: Size) -> Tensor:
    """Counts `indices` from the front, and checks them before they are combined with others."""
    return g.gather(g.iota(extent), indices, 0)


def _flat_positions(g: Context, shape: Shape, axis: int, indices: Tensor) -> Tensor:
    """Row-major positions in `shape`: `indices` along `axis`, and their own along the others."""
    flat: Tensor = indices * product(shape[axis + 1 :])
    for other, size in enumerate(indices.shape):
        if other != axis and size != 1:
            flat = flat + g.positions(indices.shape, other) * product(shape[other + 1 :])
    return flat


def take_along(g: Context, x: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`indices` must be in range."""
    return g.gather(g.reshape(x, [x.count]), _flat_positions(g, x.shape, axis, indices), 0)


def _along(g: Context, x: Tensor, dim: int, indices: Tensor) -> tuple[Tensor, int, Tensor]:
    """The operands of `gather` and `scatter`, with at least one dimension, and checked."""
    x, indices = (g.reshape(t, t.shape or (1,)) for t in (x, indices))
    extent = x.shape[dim]
    return x, x.axis(dim), _from_front(g, _refuse_negative(g, indices, extent), extent)


@lowers("embedding")
def _embedding(g: Context, table: Tensor, indices: Tensor, *_: object) -> Tensor:
    return select_rows(g, table, 0, indices)


@lowers("index_select")
def select_rows(g: Context, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    x = g.reshape(x, x.shape or (1,))
    return g.gather(x, _refuse_negative(g, indices, x.shape[dim]), x.axis(dim))


@lowers("gather")
def _gather(g: Context, x: Tensor, dim: int, indices: Tensor) -> Tensor:
    if indices.count == 0:
        return g.full(g.result.shape, 0, x.dtype)
    return take_along(g, *_along(g, x, dim, indices))


def _combine(
    g: Context,
    x: Tensor,
    axis: int,
    positions: Tensor,
    updates: Tensor,
    how: str | None,
    include_self: bool,
) -> Tensor:
    """A scatter with any of PyTorch's reductions."""
    require(how is None or how in _COMBINERS, f"there is no reduction {how!r}")
    if how == "mean":
        require(x.dtype != torch.bool, "the mean of booleans is not supported")
        x, updates = (t.to(compute_dtype(x.dtype)) for t in (x, updates))
    if not include_self:
        # Any of an element's own updates is neutral for `amax` and `amin`.
        neutral = {"sum": 0, "mean": 0, "prod": 1}.get(how or "", updates)
        x = g.scatter(x, positions, g.scalar(neutral, x.dtype), axis)
    result = g.scatter(x, positions, updates, axis, how and _COMBINERS[how])
    if how != "mean":
        return result
    counts = g.full(replace([1] * x.rank, axis, x.shape[axis]), include_self, x.dtype)
    counts = g.scatter(counts, positions, g.scalar(1, x.dtype), axis, "sum")
    counts = g.select(g.compare("eq", counts, 0), 1, counts)
    if x.is_float:
        return result / counts
    return result / counts - (g.binary("rem", result, counts) < 0).to(x.dtype)


def _scatter(
    how: str | None,
    g: Context,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Scalar,
    include_self: bool = True,
) -> Tensor:
    if indices.count == 0:
        return x
    x, axis, indices = _along(g, x, dim, indices)
    updates = g.scalar(checked(g, source), x.dtype)
    for other in range(updates.rank):
        updates = g.slice(updates, other, 0, indices.shape[other])
    flat, positions = g.reshape(x, [x.count]), _flat_positions(g, x.shape, axis, indices)
    return _combine(g, flat, 0, positions, updates, how, include_self)


lowers("scatter.src", "scatter.value")(partial(_scatter, None))
lowers("scatter_add")(partial(_scatter, "sum"))


@lowers("scatter_reduce.two", "scatter.reduce", "scatter.value_reduce")
def _scatter_reduce(
    g: Context,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Scalar,
    reduce: str,
    include_self: bool = True,
) -> Tensor:
    how = {"add": "sum", "multiply": "prod"}.get(reduce, reduce)
    return _scatter(how, g, x, dim, indices, source, include_self)


@lowers("index_reduce")
def _index_reduce(
    g: Context,
    x: Tensor,
    dim: int,
    indices: Tensor,
    source: Tensor,
    how: str,
    *,
    include_self: bool,
) -> Tensor:
    require(how != "sum", "there is no reduction 'sum'; use index_add")
    require(indices.rank <= 1, "the indices must be a list")
    x, source = (g.reshape(t, t.shape or (1,)) for t in (x, source))
    require((source.rank, source.dtype) == (x.rank, x.dtype), "the source differs in rank or type")
    axis, indices = x.axis(dim), g.reshape(indices, [indices.count])
    for size, wanted in zip(source.shape, replace(x.shape, axis, indices.count), strict=True):
        require_equal(g, size, wanted, "a dimension of the source has size {0}, not {1}")
    indices = _refuse_negative(g, indices, x.shape[axis])
    return _combine(g, x, axis, indices, source, how, include_self)


@lowers("put")
def _put(g: Context, x: Tensor, indices: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    require(indices.dtype == torch.int64, "the indices must be int64")
    require(source.dtype == x.dtype, "the source must have the tensor's type")
    require_equal(g, source.count, indices.count, "the source has {0} elements for {1} indices")
    flat, source = g.reshape(x, [x.count]), g.reshape(source, indices.shape)
    return g.scatter(flat, indices, source, 0, "sum" if accumulate else None)


def _unravel(g: Context, positions: Tensor, shape: Shape) -> list[Tensor]:
    return [
        g.binary("rem", positions / product(shape[axis + 1 :]), size)
        for axis, size in enumerate(shape)
    ]


def _find_true(g: Context, mask: Tensor) -> Tensor:
    flat = g.reshape(mask.to(torch.bool), [mask.count])
    count = g.sizes.read(g.reduce("sum", flat.to(torch.int64), [0]))
    return g.argsort(flat, 0, count, descending=True)


def _coordinates(g: Context, mask: Tensor) -> list[Tensor]:
    """For each dimension, where the true elements are."""
    return _unravel(g, _find_true(g, mask), mask.shape)


def _as_rows(g: Context, positions: Tensor, shape: Shape) -> Tensor:
    """A row of coordinates for each row-major position in `shape`."""
    columns = _unravel(g, g.reshape(positions, (positions.count, 1)), shape)
    return g.concat(columns, 1) if columns else g.full((positions.count, 0), 0, torch.int64)


@lowers("nonzero")
def _nonzero(g: Context, x: Tensor) -> Tensor:
    return _as_rows(g, _find_true(g, x), x.shape)


@lowers("nonzero_static")
def _first_nonzero(g: Context, x: Tensor, *, size: Size, fill_value: Size) -> Tensor:
    flat = g.pad(g.reshape(x.to(torch.bool), [x.count]), [0], [size], False)
    rows = _as_rows(g, g.argsort(flat, 0, size, descending=True), x.shape)
    return g.select(g.iota(size, 1) < g.reduce("sum", flat.to(torch.int64), [0]), rows, fill_value)


@lowers("masked_scatter")
def _masked_scatter(g: Context, x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = (g.reshape(g.broadcast(t, g.result.shape), [g.result.count]) for t in (x, mask))
    needed = g.sizes.read(g.reduce("sum", mask.to(torch.int64), [0]))
    message = "the mask selects {0} elements, but the source has only {1}"
    g.sizes.require(needed <= source.count, message, needed, source.count)
    # The elements before the first that is selected read the padding.
    padded = g.pad(g.reshape(source, [source.count]), [1], [0], 0)
    return g.select(mask, g.gather(padded, g.unary("scan sum", mask.to(torch.int64), axis=0), 0), x)


@lowers("masked_select")
def _masked_select(g: Context, x: Tensor, mask: Tensor) -> Tensor:
    shape = broadcast_shapes(x.shape, mask.shape)
    x, mask = (g.reshape(g.broadcast(t, shape), [product(shape)]) for t in (x, mask))
    return g.gather(x, _coordinates(g, mask)[0], 0)


def _is_mask(index: Tensor) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def _by_axis(g: Context, indices: Indices) -> dict[int, Tensor]:
    """The integer indices of `x[indices]`, for the axes that have them."""
    listed: list[Tensor | None] = []
    for index in indices:
        listed += _coordinates(g, index) if index and _is_mask(index) else [index]
    return {axis: index for axis, index in enumerate(listed) if index}


def _merge_axes(
    g: Context, x: Tensor, indices: dict[int, Tensor]
) -> tuple[Tensor, int, Tensor, list[int]]:
    """Makes the indexed axes one, where NumPy's rules put the result's.

    Returns the new tensor, that axis, the indices along it and the order of the old axes.
    """
    axes = list(indices)
    others = [axis for axis in range(x.rank) if axis not in indices]
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    order = [*others[:place], *axes, *others[place:]]
    if len(axes) == 1:
        return x, place, indices[place], order
    flat = _from_front(g, indices[axes[0]], x.shape[axes[0]])
    for axis in axes[1:]:
        flat = flat * x.shape[axis] + _from_front(g, indices[axis], x.shape[axis])
    shape = [x.shape[axis] for axis in others]
    shape.insert(place, product(x.shape[axis] for axis in axes))
    return g.reshape(g.transpose(x, order), shape), place, flat, order


def _is_grid(indices: dict[int, Tensor]) -> bool:
    """Whether neighbouring axes are indexed independently, as in `x[rows[:, None], columns]`."""
    axes = list(indices)
    varying = [
        axis - index.rank
        for index in indices.values()
        for axis, size in enumerate(index.shape)
        if size != 1
    ]
    return axes[-1] - axes[0] < len(axes) and varying == sorted(set(varying))


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(g: Context, x: Tensor, listed: Indices) -> Tensor:
    indices = _by_axis(g, listed)
    if len(indices) > 1 and _is_grid(indices):
        for axis, index in indices.items():
            x = g.gather(x, g.reshape(index, [index.count]), axis)
        return x
    x, axis, flat, _ = _merge_axes(g, x, indices)
    return g.gather(x, flat, axis)


@lowers("index_put", "_unsafe_index_put")
def _index_put(g: Context, x: Tensor, listed: Indices, values: Tensor, accumulate: bool) -> Tensor:
    given = [(axis, index) for axis, index in enumerate(listed) if index]
    if len(given) == 1 and _is_mask(given[0][1]) and values.count == 1 and not accumulate:
        axis, mask = given[0]
        mask = g.reshape(mask.to(torch.bool), (*mask.shape, *[1] * (x.rank - axis - mask.rank)))
        return g.select(mask, g.reshape(values.to(x.dtype), ()), x)
    merged, axis, flat, order = _merge_axes(g, x, _by_axis(g, listed))
    rank = len(replace(merged.shape, axis, *flat.shape))
    values = g.reshape(values, values.shape[max(values.rank - rank, 0) :])
    result = g.scatter(merged, flat, values, axis, "sum" if accumulate else None)
    result = g.reshape(result, (x.shape[old] for old in order))
    return g.transpose(result, map(order.index, range(x.rank)))


# The operators that see memory, which is laid out as it was when traced


def _to_memory(g: Context, x: Tensor, example: torch.Tensor) -> Tensor:
    if not nodes.is_dense(example) or example.dtype != g.result.dtype:
        raise UnsupportedError("the memory that it reads is not one dense tensor")
    return g.reshape(g.transpose(x, nodes.memory_order(example)), [x.count])


def _from_memory(g: Context, memory: Tensor, example: torch.Tensor) -> Tensor:
    order = nodes.memory_order(example)
    dense = g.reshape(memory, (example.shape[axis] for axis in order))
    return g.transpose(dense, map(order.index, range(len(order))))


def _strided_positions(g: Context, shape: Shape, strides: Sequence[Size], offset: Size) -> Tensor:
    positions = g.scalar(offset, torch.int64)
    for axis, stride in enumerate(strides):
        positions = positions + g.positions(shape, axis) * stride
    return positions


@lowers("as_strided")
def _as_strided(g: Context, view: Tensor, *_: object) -> Tensor:
    base, result = nodes.view_base(g.node), nodes.example(g.node)
    memory = _to_memory(g, g.values[base], nodes.example(base))
    memory = memory if result.is_neg() == nodes.example(base).is_neg() else -memory
    if nodes.is_dense(result) and g.result.count == memory.count:
        return _from_memory(g, memory, result)
    positions = _strided_positions(g, g.result.shape, result.stride(), result.storage_offset())
    return g.gather(memory, positions, 0)


@lowers("as_strided_scatter")
def _as_strided_scatter(
    g: Context, x: Tensor, source: Tensor, shape: Shape, strides: Shape, offset: Size | None
) -> Tensor:
    example = nodes.example(g.node.args[0])
    positions = _strided_positions(g, source.shape, strides, offset or 0)
    return _from_memory(g, g.scatter(_to_memory(g, x, example), positions, source, 0), example)
