"""Convolution, its transpose and pooling, over one to three spatial dimensions."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._sympy.functions import FloorDiv

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.layers import per_channel
from kiln._torch.types import TensorType, UnsupportedError, compute_dtype, is_static

Sizes = Sequence[int]


def _each(values: Sizes | int, rank: int) -> list[int]:
    """A value for each spatial dimension, where PyTorch lets one stand for all."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    if not all(map(is_static, listed)):
        raise UnsupportedError("a window's size, stride, padding and dilation must be constant")
    return listed * rank if len(listed) == 1 else listed


def _geometry(rank: int, stride: Sizes, padding: Sizes, dilation: Sizes) -> dict[str, list[int]]:
    strides, pads, dilations = (_each(values, rank) for values in (stride, padding, dilation))
    return {"strides": strides, "dilations": dilations, "pads": pads * 2}


@lowers("convolution")
def _convolution(
    g: Context,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: int,
) -> Tensor:
    attributes = {**_geometry(x.rank - 2, stride, padding, dilation), "groups": groups}
    if transposed:
        attributes["output_padding"] = _each(output_padding, x.rank - 2)
    op = "composite.conv_transpose" if transposed else "composite.conv"
    (y,) = g.op(op, [x, weight], [TensorType(g.result.shape, x.dtype)], **attributes)
    return y + per_channel(g, bias, y) if bias else y


def _pool(op: str, rank: int, g: Context, x: Tensor, indices: bool, **attributes: Any) -> list[Any]:
    """The result of `op`, and its indices or None. The input may lack the batch."""
    batch = [1] * (rank + 2 - x.rank)
    shape = (*batch, *g.result.shape)
    types = [TensorType(shape, x.dtype), TensorType(shape, torch.int64)][: 1 + indices]
    return [*g.op(op, [g.reshape(x, (*batch, *x.shape))], types, **attributes), None][:2]


def _window(
    rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> dict[str, Any]:
    geometry = _geometry(rank, stride or size, padding, dilation)
    return {**geometry, "window": _each(size, rank), "ceil_mode": bool(ceil_mode)}


def _max_pool(rank: int, g: Context, x: Tensor, *window: Any) -> list[Any]:
    return _pool("composite.max_pool", rank, g, x, g.is_used(1), **_window(rank, *window))


def _average_pool(rank: int, g: Context, x: Tensor, *arguments: Any) -> Any:
    size, stride, padding, ceil_mode, count_padding, divisor = arguments
    attributes = _window(rank, size, stride, padding, [1], ceil_mode)
    attributes |= {"count_padding": bool(count_padding), "divisor": divisor}
    x = x.to(compute_dtype(x.dtype))
    return _pool("composite.average_pool", rank, g, x, False, **attributes)[0]


def _adaptive_pool(kind: str, g: Context, x: Tensor, counts: Sizes) -> Tensor:
    """Reduces each spatial dimension in turn, over windows that need not be equal."""
    if g.result.count == 0:
        return g.full(g.result.shape, 0, x.dtype)
    x = x.to(compute_dtype(x.dtype))
    for axis, count in enumerate(_each(counts, 1), start=x.rank - len(counts)):
        extent = x.shape[axis]
        if is_static(extent) and extent % count == 0:
            split = g.reshape(x, (*x.shape[:axis], count, extent // count, *x.shape[axis + 1 :]))
            x = g.reshape(
                g.reduce(kind, split, [axis + 1]), (*x.shape[:axis], count, *x.shape[axis + 1 :])
            )
            continue
        starts = [FloorDiv(i * extent, count) for i in range(count)]
        ends = [FloorDiv((i + 1) * extent + count - 1, count) for i in range(count)]
        parts = (g.slice(x, axis, a, b - a) for a, b in zip(starts, ends, strict=True))
        x = g.concat([g.reduce(kind, part, [axis]) for part in parts], axis)
    return x


@lowers("adaptive_max_pool2d", "adaptive_max_pool3d")
def _adaptive_max_pool(g: Context, x: Tensor, counts: Sizes) -> list[Any]:
    if g.is_used(1) and g.result.count != 0:
        return _pool("composite.adaptive_max_pool", len(counts), g, x, True, counts=counts)
    return [_adaptive_pool("max", g, x, counts), g.full(g.result.shape, 0, torch.int64)]


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, "mean"))
