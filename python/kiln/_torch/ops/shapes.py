"""Views, copies and new tensors. A view is a value here like any other."""

from collections.abc import Sequence
from itertools import accumulate, chain

import sympy
import torch
from torch.utils._sympy.functions import Max, Min

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import LOWERINGS, Context, lowers
from kiln._torch.ops.elementwise import checked, convert
from kiln._torch.types import (
    Scalar,
    Size,
    TensorType,
    UnsupportedError,
    expression,
    replace,
    type_of,
)


def _from_front(index: Size, extent: Size) -> Size:
    """An index that may count from the end."""
    index = sympy.sympify(index)
    if index.is_nonnegative or index.is_negative:
        return expression(index + extent if index.is_negative else index)
    return index + extent * Min(Max(-index, 0), 1)


def _clamp(index: Size | None, default: Size, extent: Size) -> Size:
    if index is None or index == 2**63 - 1:
        return default if index is None else extent
    return 0 if index == 0 else expression(Min(Max(_from_front(index, extent), 0), extent))


def _constant(value: Size, name: str) -> int:
    if not isinstance(value, int):
        raise UnsupportedError(f"{name} must be a constant")
    return value


def pad_or_crop(
    g: Context, x: Tensor, low: Sequence[Size], high: Sequence[Size], value: Scalar
) -> Tensor:
    """A negative border removes elements."""
    added = [[expression(Max(border, 0)) for border in side] for side in (low, high)]
    shape = [sum(terms) for terms in zip(x.shape, low, high, strict=True)]
    x = g.pad(x, added[0], added[1], value)
    for axis, size in enumerate(shape):
        x = g.slice(x, axis, expression(added[0][axis] - low[axis]), expression(size))
    return x


# New tensors


@lowers("full")
def _full(g: Context, shape: Sequence[Size], value: Scalar) -> Tensor:
    return g.broadcast(_scalar(g, value), g.result.shape)


lowers("full_like", "fill.Scalar", "fill.Tensor")(_full)


@lowers("scalar_tensor")
def _scalar(g: Context, value: Scalar) -> Tensor:
    if isinstance(value, Tensor):
        return convert(g, value)
    return g.scalar(checked(g, value), g.result.dtype)


@lowers("empty.memory_format", "empty_strided", "empty_permuted", "empty_like", "new_empty_strided")
def _empty(g: Context, *_: object) -> Tensor:
    return g.full(g.result.shape, 0, g.result.dtype)


def is_uninitialised(node: torch.fx.Node) -> bool:
    """Whether nothing has given the elements of `node` a value."""
    return LOWERINGS.get(nodes.view_base(node).target) is _empty


@lowers("arange.start_step")
def _arange(g: Context, start: Scalar, end: Scalar, step: Scalar) -> Tensor:
    values = g.iota(*g.result.shape)
    if (start, step) == (0, 1):
        return values
    values = values.to(torch.float64 if g.result.is_float else torch.int64)
    return values * g.scalar(step, values.dtype) + g.scalar(start, values.dtype)


@lowers("prims::iota")
def _iota(g: Context, length: Size, *, start: Size, step: Size) -> Tensor:
    return _arange(g, start, None, step)


# Views


@lowers("alias", "detach", "clone", "lift_fresh_copy", "lift_fresh", "prims::view_of")
@lowers("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _reshape(g: Context, x: Tensor, *_: object) -> Tensor:
    return g.reshape(x, g.result.shape)


@lowers("expand")
def _expand(g: Context, x: Tensor, shape: Sequence[Size]) -> Tensor:
    return g.broadcast(x, g.result.shape)


@lowers("prims::broadcast_in_dim")
def _broadcast_in_dim(g: Context, x: Tensor, shape: Sequence[Size], axes: Sequence[int]) -> Tensor:
    placed = dict(zip(axes, x.shape, strict=True))
    return g.broadcast(g.reshape(x, (placed.get(i, 1) for i in range(len(shape)))), g.result.shape)


@lowers("permute")
def _permute(g: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    return g.transpose(x, map(x.axis, dims))


@lowers("slice.Tensor")
def _slice(g: Context, x: Tensor, dim: int, start: Size, end: Size, step: Size) -> Tensor:
    axis = x.axis(dim)
    if g.result.shape[axis] == 0:
        return _empty(g)
    offset = _clamp(start, 0, x.shape[axis])
    return g.slice(x, axis, offset, g.result.shape[axis], _constant(step, "the step"))


@lowers("select.int")
def _select(g: Context, x: Tensor, dim: int, index: Size) -> Tensor:
    return g.slice(x, x.axis(dim), _from_front(index, x.shape[dim]), 1)


@lowers("split_with_sizes")
def _split(g: Context, x: Tensor, sizes: Sequence[Size], dim: int) -> list[Tensor]:
    lengths = [type_of(part).shape[dim] for part in g.node.meta["val"]]
    offsets = accumulate(lengths, initial=0)
    return [g.slice(x, x.axis(dim), a, n) for a, n in zip(offsets, lengths, strict=False)]


@lowers("unfold")
def _unfold(g: Context, x: Tensor, dim: int, size: Size, step: Size) -> Tensor:
    x = g.reshape(x, x.shape or (1,))
    axis = x.axis(dim)
    if x.is_float and axis == g.result.rank - 2 == x.rank - 1 and isinstance(size, int) and size:
        return g.op(
            "composite.frames", [size, step, x, None], [TensorType(g.result.shape, x.dtype)]
        )[0]
    windows = g.gather(x, g.iota(g.result.shape[axis], 1) * step + g.iota(1, size), axis)
    return g.transpose(windows, [*replace(range(windows.rank), axis + 1), axis + 1])


def _find_diagonal(
    g: Context, x: Tensor, length: Size, offset: int, *dims: int
) -> tuple[Tensor, Tensor, list[int]]:
    """`x` with both axes merged into its last, the indices along that, and the order of axes."""
    axes = [*map(x.axis, dims)]
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    *batch, rows, columns = (x := g.transpose(x, order)).shape
    start = offset if _constant(offset, "the offset") >= 0 else -offset * columns
    return g.reshape(x, (*batch, rows * columns)), g.iota(length) * (columns + 1) + start, order


@lowers("diagonal")
def _diagonal(g: Context, x: Tensor, *place: int) -> Tensor:
    merged, indices, _ = _find_diagonal(g, x, g.result.shape[-1], *place)
    return g.gather(merged, indices, merged.rank - 1)


# Copies


@lowers("flip")
def _flip(g: Context, x: Tensor, dims: Sequence[int]) -> Tensor:
    return g.flip(x, map(x.axis, dims)) if x.rank and x.count != 0 else x


@lowers("cat")
def _concatenate(g: Context, tensors: Sequence[Tensor], dim: int) -> Tensor:
    # An empty vector may be joined to anything.
    parts = [x.to(g.result.dtype) for x in tensors if x.shape != (0,) and x.shape[dim] != 0]
    return g.concat(parts, parts[0].axis(dim)) if parts else _empty(g)


@lowers("repeat")
def _repeat(g: Context, x: Tensor, repeats: Sequence[Size]) -> Tensor:
    shape = (*[1] * (len(repeats) - x.rank), *x.shape)
    x = g.reshape(x, chain.from_iterable((1, size) for size in shape))
    return g.broadcast(x, chain.from_iterable(zip(repeats, shape, strict=True)))


@lowers("constant_pad_nd")
def _pad(g: Context, x: Tensor, pads: Sequence[Size], value: Scalar) -> Tensor:
    if not isinstance(value, int | float):
        raise UnsupportedError("the value must be a constant")
    borders = [*pads, *[0] * (2 * x.rank - len(pads))][::-1]
    return pad_or_crop(g, x, borders[1::2], borders[0::2], checked(g, value))


@lowers("slice_scatter")
def _replace_slice(
    g: Context, x: Tensor, source: Tensor, dim: int, start: Size, end: Size, step: Size
) -> Tensor:
    axis, extent, length = x.axis(dim), x.shape[dim], source.shape[dim]
    first, source = _clamp(start, 0, extent), source.to(x.dtype)
    if step != 1:
        return g.scatter(x, g.iota(length) * step + first, source, axis)
    after = expression(extent - first - length)
    parts = [g.slice(x, axis, 0, first), source, g.slice(x, axis, first + length, after)]
    return g.concat([part for part in parts if part.shape[axis] != 0] or [x], axis)


@lowers("select_scatter")
def _replace_row(g: Context, x: Tensor, source: Tensor, dim: int, index: Size) -> Tensor:
    row = g.reshape(source, replace(x.shape, x.axis(dim), 1))
    return _replace_slice(g, x, row, dim, _from_front(index, x.shape[dim]), None, 1)


@lowers("diagonal_scatter")
def _replace_diagonal(g: Context, x: Tensor, source: Tensor, *place: int) -> Tensor:
    merged, indices, order = _find_diagonal(g, x, source.shape[-1], *place)
    merged = g.scatter(merged, indices, source, merged.rank - 1)
    result = g.reshape(merged, (x.shape[axis] for axis in order))
    return g.transpose(result, map(order.index, range(x.rank)))


# Numbers and checks


@lowers("_local_scalar_dense")
def _item(g: Context, x: Tensor) -> None:
    number = sympy.sympify(expression(g.node.meta["val"]))
    # A boolean is traced as a comparison of a new integer symbol with 1.
    for symbol in number.free_symbols:
        if not g.sizes.knows(symbol):
            g.sizes.bind_value(symbol if x.dtype == torch.bool else number, x)


@lowers("_assert_scalar")
def _assert_scalar(g: Context, condition: Scalar, message: str) -> None:
    g.sizes.require(condition, message.replace("{", "(").replace("}", ")"))


@lowers("_assert_async", "_assert_async.msg")
def _assert_tensor(g: Context, x: Tensor, message: str = "an assertion failed") -> None:
    _assert_scalar(g, g.sizes.read(x.to(torch.bool)) > 0, message)


@lowers("_assert_tensor_metadata", "sym_constrain_range", "sym_constrain_range_for_size")
def _hold_by_construction(g: Context, *_: object) -> None:
    """Types are checked at the entry, and PyTorch repeats each range as `_assert_scalar`."""
