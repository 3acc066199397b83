"""Nearest and linear resizing, one axis at a time.

Which pixel is read depends on the last bit of a product, so positions are computed in the types
and in the order of eager's kernels for the CPU.
"""

from functools import partial
from typing import Any

import sympy
import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, Lowering, lowers
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import Scalar, Shape, Size, compute_dtype, equals, expression, replace


def _step(g: Context, extent: Size, count: Size, scale: Scalar, dtype: torch.dtype) -> Tensor:
    """The distance between two pixels of the result, in pixels of the input."""
    if scale is None or (isinstance(scale, float) and scale <= 0):
        return g.scalar(extent, dtype) / g.scalar(count, dtype)
    return (1 / g.scalar(scale, torch.float64)).to(dtype)


def _is_channels_last_kernel(g: Context, x: Tensor) -> Scalar:
    """Whether eager takes that kernel, which ignores a scale that keeps or doubles a size."""
    is_last = suggest_memory_format(nodes.example(g.node.args[0])) != torch.contiguous_format
    is_small = x.rank == 4 and sum(g.result.shape[2:]) <= 128
    return sympy.Or(is_small, is_last and x.shape[1] > 3)


def _nearest(offset: float, g: Context, x: Tensor, _: Shape, *scales: Scalar) -> Tensor:
    is_special = _is_channels_last_kernel(g, x)
    for axis, scale in enumerate(scales, start=2):
        extent, count = x.shape[axis], g.result.shape[axis]
        places = g.iota(count)
        centres = places.to(torch.float32) + offset
        sources = centres * _step(g, extent, count, scale, torch.float32)
        if x.dtype == torch.float64:
            wide = centres.to(x.dtype) * _step(g, extent, count, scale, x.dtype)
            sources = _choose(g, is_special, sources, wide.to(torch.float32))
        indices = g.binary("min", sources.to(torch.int64), extent - 1)
        if not offset and _is_fraction(scale):
            for factor in (1, 2):
                is_multiple = sympy.And(is_special, equals(count - factor * extent, 0))
                indices = _choose(g, is_multiple, places / factor, indices)
        x = g.gather(x, indices, axis)
    return x


def _linear(g: Context, x: Tensor, _: Shape, align_corners: bool, *scales: Scalar) -> Tensor:
    x = x.to(compute_dtype(x.dtype))
    dtype = x.dtype if x.is_float else torch.float64
    for axis, scale in reversed(list(enumerate(scales, start=2))):
        extent, count = x.shape[axis], g.result.shape[axis]
        places = g.iota(count).to(dtype)
        if align_corners:
            gaps = g.binary("max", g.scalar(count - 1, dtype), 1)
            sources = places * (g.scalar(extent - 1, dtype) / gaps)
        else:
            sources = g.unary("relu", (places + 0.5) * _step(g, extent, count, scale, dtype) - 0.5)
        # Eager ignores a scale that keeps the size, and then reads no neighbour.
        is_kept = equals(count - extent, 0)
        sources = _choose(g, is_kept, places, sources)
        first = g.binary("min", sources.to(torch.int64), extent - 1)
        second = _choose(g, is_kept, first, g.binary("min", first + 1, extent - 1))
        share = g.binary("min", sources - first.to(dtype), 1)
        share = g.reshape(share, replace([1] * x.rank, axis, count))
        pair = g.gather(x, first, axis), g.gather(x, second, axis)
        x = _blend(*pair, share) if x.is_float else _blend_bytes(g, *pair, share)
    return x


def _blend(a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    return a * (-share + 1) + b * share


def _blend_bytes(g: Context, a: Tensor, b: Tensor, share: Tensor) -> Tensor:
    """In fixed point, with as many bits as leave the greatest weight in an int16."""
    weights = -share + 1, share
    greatest = g.reduce("max", g.binary("max", *weights), range(share.rank))
    one = g.select(greatest * 2**15 + 0.5 < 2**15, g.scalar(2**15, torch.int32), 2**14)
    first, second = ((w * one.to(w.dtype) + 0.5).to(torch.int32) for w in weights)
    total = a.to(torch.int32) * first + b.to(torch.int32) * second + one / 2
    return g.binary("min", total / one, 255).to(a.dtype)


def _is_fraction(scale: Scalar) -> bool:
    return scale is not None and not (isinstance(scale, float) and scale.is_integer())


def _choose(g: Context, condition: Scalar, on_true: Tensor, on_false: Tensor) -> Tensor:
    """By a condition on sizes, which is usually known now."""
    if isinstance(known := expression(condition), bool):
        return on_true if known else on_false
    return g.select(g.scalar(condition, torch.bool), on_true, on_false)


def _give_size(op: Any, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    """Calls the overload that is given both the size and a scale for each dimension."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or ()))


def _register(name: str, lowering: Lowering) -> None:
    lowers(name)(lowering)
    op = getattr(torch.ops.aten, name)
    OVERRIDES.update({op.default: None, op.vec: partial(_give_size, op.default)})


for _rank, _prefix in enumerate(("", "bi", "tri"), start=1):
    _register(f"upsample_nearest{_rank}d", partial(_nearest, 0))
    _register(f"_upsample_nearest_exact{_rank}d", partial(_nearest, 0.5))
    _register(f"upsample_{_prefix}linear{_rank}d", _linear)
