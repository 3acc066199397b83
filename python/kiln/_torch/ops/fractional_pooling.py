"""Max pooling over windows whose places follow from a sample for each channel."""

from collections.abc import Sequence

import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import forbid
from kiln._torch.ops.elementwise import is_nan, rounding_to
from kiln._torch.types import Size, compute_dtype, product, replace


def _starts(g: Context, samples: Tensor, steps: Tensor, room: Size) -> Tensor:
    """Where each window starts along one axis, from 0 to `room`, rounded as eager rounds it."""
    rounded, dtype, gaps = rounding_to(samples.dtype), compute_dtype(samples.dtype), steps.count - 1
    stride = rounded(rounded(g.scalar(room, dtype)) / rounded(g.scalar(gaps, dtype)))
    samples = samples.to(dtype)
    first, places = (rounded(rounded(t) * stride) for t in (samples, steps.to(dtype) + samples))
    starts = g.select(steps < gaps, places.to(torch.int64) - first.to(torch.int64), room)
    forbid(g, (starts < 0) | (starts > room), "the samples must lie between 0 and 1")
    return starts


@lowers("fractional_max_pool2d", "fractional_max_pool3d")
def _fractional_max_pool(
    g: Context, x: Tensor, window: Sequence[Size], counts: Sequence[Size], samples: Tensor
) -> tuple[Tensor, Tensor]:
    rank = len(counts)
    planes, extents = product(x.shape[:-rank]), x.shape[-rank:]
    samples = g.slice(samples, 0, 0, product(x.shape[: -rank - 1]))
    samples = g.reshape(samples, (planes, rank))
    shape = (planes, *counts, *window)
    column = replace([1] * len(shape), 0, planes)

    places = g.scalar(0, torch.int64)
    for axis, extent in enumerate(extents):
        # With two dimensions, the width's sample comes first.
        sample = g.reshape(g.slice(samples, 1, 1 - axis if rank == 2 else axis, 1), column)
        starts = _starts(g, sample, g.positions(shape, 1 + axis), extent - window[axis])
        places = places * extent + starts + g.positions(shape, 1 + rank + axis)
    pixels, within = product(extents), range(1 + rank, len(shape))
    values = g.gather(g.reshape(x, [x.count]), g.positions(shape, 0) * pixels + places, 0)

    # The position is that of the last NaN, or else of the first maximum.
    best = g.reduce("max", values, within)
    first = g.reduce("min", g.select(g.compare("eq", values, best), places, pixels), within)
    last_nan = g.reduce("max", g.select(is_nan(g, values), places, 0), within)
    return best, g.select(is_nan(g, best), last_nan, first)
