"""Resizing and grid sampling."""

from functools import partial
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._prims_common import suggest_memory_format

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, Lowering, lowers
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import Scalar, Shape, UnsupportedError

_MODES = ("linear", "nearest", "cubic")
_PADDINGS = ("zeros", "border", "reflection")


def _resize(g: Context, x: Tensor, scales: tuple[Scalar, ...], **attributes: Any) -> Tensor:
    given = [g.scalar(0 if scale is None else scale, torch.float64) for scale in scales]
    return g.op("composite.resize", [x, g.result.shape[2:], given], [g.result], **attributes)[0]


def _pick(mode: str, g: Context, x: Tensor, _: Shape, *scales: Scalar) -> Tensor:
    is_last = suggest_memory_format(nodes.example(g.node.args[0])) != torch.contiguous_format
    return _resize(g, x, scales, mode=mode, channels_last=is_last)


def _blend(
    mode: str, antialias: bool, g: Context, x: Tensor, _: Shape, corners: bool, *scales: Scalar
) -> Tensor:
    if not x.is_float and x.dtype != torch.uint8:
        raise UnsupportedError("only floats and uint8 can be blended; cast to float first")
    return _resize(g, x, scales, mode=mode, align_corners=bool(corners), antialias=antialias)


@lowers("grid_sampler_2d", "grid_sampler_3d")
def _grid_sample(
    g: Context, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool
) -> Tensor:
    if grid.dtype != x.dtype:
        raise UnsupportedError("the grid must have the image's element type")
    return g.op(
        "composite.grid_sample",
        [x, grid],
        [g.result],
        mode=_MODES[mode],
        padding=_PADDINGS[padding],
        align_corners=bool(align_corners),
        like_pytorch=True,
    )[0]


@lowers("affine_grid_generator")
def _affine_grid(g: Context, theta: Tensor, size: Shape, align_corners: bool) -> Tensor:
    operands = [theta, size[2:]]
    return g.op("composite.affine_grid", operands, [g.result], align_corners=bool(align_corners))[0]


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
    _register(f"upsample_nearest{_rank}d", partial(_pick, "nearest"))
    _register(f"_upsample_nearest_exact{_rank}d", partial(_pick, "nearest_exact"))
    _register(f"upsample_{_prefix}linear{_rank}d", partial(_blend, "linear", False))
_register("upsample_bicubic2d", partial(_blend, "cubic", False))
for _name in ("bilinear", "bicubic", "lanczos"):
    _register(f"_upsample_{_name}2d_aa", partial(_blend, _name.removeprefix("bi"), True))
