"""Counts or weighs the elements that fall into each of a number of bins."""

import math
from collections.abc import Sequence

import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import forbid, require, require_equal
from kiln._torch.ops.elementwise import rounding_to
from kiln._torch.ops.searches import search_sorted
from kiln._torch.types import Scalar, Size, compute_dtype


def _tally(g: Context, places: Tensor, bins: Size, weights: Tensor | None) -> Tensor:
    weights = weights or g.scalar(1, torch.int64)
    return g.scatter(g.full((bins,), 0, weights.dtype), places, weights, 0, "sum")


@lowers("bincount")
def _count_integers(g: Context, x: Tensor, weights: Tensor | None, least_bins: Size) -> Tensor:
    require(x.rank == 1 and not x.is_float, "the input must be a list of integers")
    g.sizes.require(least_bins >= 0, "minlength must not be negative")
    forbid(g, x < 0, "the input must not be negative")
    if weights:
        require(weights.rank == 1, "the weights must be a list")
        require_equal(g, weights.count, x.count, "there are {0} weights for {1} elements")
    x = x.to(torch.int64)
    bins = g.sizes.read(g.binary("max", g.reduce("max", x, [0]) + 1, least_bins))
    return _tally(g, x, bins, weights and weights.to(g.result.dtype))


def _extremes(g: Context, x: Tensor, if_empty: Sequence[Scalar]) -> list[Tensor]:
    has_elements = g.scalar(x.count, torch.int64) > 0
    found = (g.reshape(g.reduce(kind, x, range(x.rank)), ()) for kind in ("min", "max"))
    return [g.select(has_elements, *pair) for pair in zip(found, if_empty, strict=True)]


def _range(g: Context, ends: Sequence[Scalar], margin: float, dtype: torch.dtype) -> list[Tensor]:
    """The outer edges of the bins, which move apart by `margin` if they coincide."""
    low, high = (g.scalar(end, torch.float64) for end in ends)
    is_valid = (low > -math.inf) & (high < math.inf) & g.compare("le", low, high)
    forbid(g, is_valid ^ True, "the range of the bins must be finite, and must not descend")
    widening = g.compare("eq", low, high).to(torch.float64) * margin
    return [(low - widening).to(dtype), (high + widening).to(dtype)]


def _tally_between(
    g: Context,
    x: Tensor,
    ends: Sequence[Tensor],
    places: Tensor,
    bins: Size,
    weights: Tensor | None,
) -> Tensor:
    """The last bin includes its upper edge. Elements outside the range go to a spare one."""
    is_inside = g.compare("ge", x, ends[0]) & g.compare("le", x, ends[1])
    places = g.select(is_inside, g.binary("min", places, bins - 1), bins)
    return g.slice(_tally(g, places, bins + 1, weights), 0, 0, bins)


@lowers("histc")
def _count_in_equal_bins(g: Context, x: Tensor, bins: Size, *ends: Scalar) -> Tensor:
    """Rounds each step as eager does, which decides the bin of an element near an edge."""
    given = _extremes(g, x, ends) if ends[0] == ends[1] else ends
    rounded = rounding_to(x.dtype)
    x, low, high = (t.to(compute_dtype(t.dtype)) for t in (x, *_range(g, given, 1, x.dtype)))
    scaled = rounded(rounded(x - low) * rounded(g.scalar(bins, x.dtype)))
    places = rounded(scaled / rounded(high - low)).to(torch.int64)
    return _tally_between(g, x, (low, high), places, bins, None)


@lowers("histogram.bins_tensor")
def _histogram(
    g: Context, x: Tensor, edges: Tensor, *, weight: Tensor | None, density: bool
) -> tuple[Tensor, Tensor]:
    bins = edges.count - 1
    ends = [g.reshape(g.slice(edges, 0, place, 1), ()) for place in (0, bins)]
    places = search_sorted(g, edges, x, right=True) - 1
    totals = _tally_between(g, x, ends, places, bins, weight).to(x.dtype)
    if density:
        widths = g.slice(edges, 0, 1, bins) - g.slice(edges, 0, 0, bins)
        totals = totals / g.reduce("sum", totals, [0]) / widths
    return totals, edges


@lowers("histogram.bin_ct")
def _histogram_of_equal_bins(
    g: Context,
    x: Tensor,
    bins: Size,
    *,
    range: Sequence[Scalar] | None,
    weight: Tensor | None,
    density: bool,
) -> tuple[Tensor, Tensor]:
    low, high = _range(g, range or _extremes(g, x, (0, 1)), 0.5, x.dtype)
    # As in `linspace`, each edge is measured from the nearer end, and rounded once.
    steps, width = g.iota(bins + 1), (high - low) / bins
    is_early = steps < (bins + 1) // 2
    parts = g.select(is_early, low, high), g.select(is_early, steps, steps - bins), width
    end, distance, width = (part.to(torch.float64) for part in parts)
    return _histogram(g, x, (end + distance * width).to(x.dtype), weight=weight, density=density)
