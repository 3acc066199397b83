"""Convolution, its transpose and pooling, over one to three spatial dimensions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

from torch.utils._sympy.functions import FloorDiv

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.layers import per_channel
from kiln._torch.ops.shapes import pad_or_crop
from kiln._torch.types import Size, UnsupportedError, compute_dtype, expression, is_static

Sizes = Sequence[int]


def _each(values: Sizes | int, rank: int) -> list[int]:
    """A value for each spatial dimension, where PyTorch lets one stand for all."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    if not all(map(is_static, listed)):
        raise UnsupportedError("a window's size, stride, padding and dilation must be constant")
    return listed * rank if len(listed) == 1 else listed


@dataclass
class _Window:
    sizes: Sequence[Size]
    strides: Sizes
    dilations: Sizes
    low: Sizes
    high: Sizes

    def span(self, axis: int) -> Size:
        return (self.sizes[axis] - 1) * self.dilations[axis] + 1

    def slide(
        self, g: Context, op: str, operands: list[Tensor], channels: Size, **attributes: Any
    ) -> Tensor:
        batch, _, *extents = operands[0].shape
        counts = (
            FloorDiv(extent + self.low[i] + self.high[i] - self.span(i), self.strides[i]) + 1
            for i, extent in enumerate(extents)
        )
        geometry = {"strides": self.strides, "dilations": self.dilations}
        shape, pads = (batch, channels, *counts), [*self.low, *self.high]
        return g.apply(op, operands, shape, **geometry, pads=pads, **attributes)

    def pool(self, g: Context, kind: str, x: Tensor) -> Tensor:
        return self.slide(g, "pool", [x], x.shape[1], kind=kind, window=self.sizes)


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
    rank = x.rank - 2
    if not is_static(groups) or (groups > 1 and not all(map(is_static, weight.shape))):
        raise UnsupportedError("a grouped convolution needs a weight of constant shape")
    pads = _each(padding, rank)
    window = _Window(weight.shape[2:], _each(stride, rank), _each(dilation, rank), pads, pads)
    if transposed:
        x = _spread(g, x, window, _each(output_padding, rank))
        weight = _reverse_weight(g, weight, groups)
        window = _Window(window.sizes, [1] * rank, window.dilations, [0] * rank, [0] * rank)
    y = window.slide(g, "conv", [x, weight], weight.shape[0], groups=groups)
    return y + per_channel(g, bias, y) if bias else y


def _spread(g: Context, x: Tensor, window: _Window, extra: Sizes) -> Tensor:
    """Puts zeros between and around the pixels, so that a plain convolution is the transpose."""
    lead, extents = x.shape[:2], x.shape[2:]
    x = g.reshape(x, (*lead, *chain.from_iterable((extent, 1) for extent in extents)))
    gaps = [0, 0, *chain.from_iterable((0, stride - 1) for stride in window.strides)]
    x = g.pad(x, [0] * x.rank, gaps, 0)
    x = g.reshape(x, (*lead, *(n * s for n, s in zip(extents, window.strides, strict=True))))
    low = [window.span(i) - 1 - pad for i, pad in enumerate(window.low)]
    high = [border + extra[i] - (window.strides[i] - 1) for i, border in enumerate(low)]
    return pad_or_crop(g, x, [0, 0, *low], [0, 0, *high], 0)


def _reverse_weight(g: Context, weight: Tensor, groups: int) -> Tensor:
    channels, filters, *window = weight.shape
    weight = g.reshape(weight, (groups, channels // groups, filters, *window))
    weight = g.transpose(weight, [0, 2, 1, *range(3, weight.rank)])
    weight = g.reshape(weight, (groups * filters, channels // groups, *window))
    return g.flip(weight, range(2, weight.rank))


def _overhang(g: Context, x: Tensor, window: _Window) -> list[int]:
    """How far the last window of `ceil_mode` may reach past the padding."""
    counts = g.result.shape[2 - x.rank :]
    excess = (
        expression(
            (counts[i] - 1) * window.strides[i] + window.span(i) - extent - 2 * window.low[i]
        )
        for i, extent in enumerate(x.shape[2:])
    )
    return [max(n, 0) if is_static(n) else window.strides[i] - 1 for i, n in enumerate(excess)]


def _pool(
    reduce: Callable[[Tensor, _Window], Tensor],
    rank: int,
    g: Context,
    x: Tensor,
    *geometry: Any,
) -> Tensor:
    """`geometry` is the window's size, stride, padding and dilation, and `ceil_mode`."""
    size, stride, padding, dilation, ceil_mode = geometry
    size, stride, pads, dilation = (
        _each(values, rank) for values in (size, stride or size, padding, dilation)
    )
    window = _Window(size, stride, dilation, pads, pads)
    x = x if x.rank == rank + 2 else g.reshape(x, (1, *x.shape))
    if not ceil_mode:
        return reduce(x, window)
    window.high = [pad + more for pad, more in zip(pads, _overhang(g, x, window), strict=True)]
    y = reduce(x, window)
    # With a dynamic size, the last window may start in the padding.
    for axis, count in enumerate(g.result.shape[-rank:], start=2):
        y = g.slice(y, axis, 0, count)
    return y


def _max_pool(rank: int, g: Context, x: Tensor, *geometry: Any) -> tuple[Tensor, None]:
    if g.is_used(1):
        raise UnsupportedError("the indices of max pooling are not supported")
    return _pool(lambda x, window: window.pool(g, "max", x), rank, g, x, *geometry), None


def _average_pool(rank: int, g: Context, x: Tensor, *arguments: Any) -> Tensor:
    size, stride, padding, ceil_mode, count_padding, divisor = arguments

    def average(x: Tensor, window: _Window) -> Tensor:
        if divisor:
            return window.pool(g, "sum", x) / int(divisor)
        if x.is_float and window.low == window.high and (count_padding or not any(window.low)):
            return window.pool(g, "mean", x)
        counted = g.full((1, 1, *x.shape[2:]), 1, x.dtype)
        counted = g.pad(counted, [0, 0, *window.low], [0, 0, *window.low], count_padding)
        overhang = [high - low for low, high in zip(window.low, window.high, strict=True)]
        counter = _Window(window.sizes, window.strides, window.dilations, [0] * rank, overhang)
        return window.pool(g, "sum", x) / counter.pool(g, "sum", counted)

    x = x.to(compute_dtype(x.dtype))
    return _pool(average, rank, g, x, size, stride, padding, [1], ceil_mode)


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
def _adaptive_max_pool(g: Context, x: Tensor, counts: Sizes) -> tuple[Tensor, None]:
    if g.is_used(1):
        raise UnsupportedError("the indices of max pooling are not supported")
    return _adaptive_pool("max", g, x, counts), None


for _rank in (2, 3):
    lowers(f"max_pool{_rank}d_with_indices")(partial(_max_pool, _rank))
    lowers(f"avg_pool{_rank}d")(partial(_average_pool, _rank))
    lowers(f"_adaptive_avg_pool{_rank}d")(partial(_adaptive_pool, "mean"))
