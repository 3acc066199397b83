"""Lowers torchvision's operators for detection."""

import numpy as np
import torch

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers, lowers_by_name
from kiln._torch.types import TensorType, UnsupportedError
from kiln._torch.vision import most_shifted_boxes


def _threshold(g: Context, value: float, boxes: Tensor) -> Tensor:
    """Eager compares in f64, so an overlap that is `value` rounded up exceeds it."""
    if boxes.dtype != torch.float64 and float(rounded := np.float32(value)) > value:
        value = float(np.nextafter(rounded, np.float32(-np.inf)))
    return g.scalar(value, torch.float64)


@lowers_by_name("torchvision.nms.default")
def _nms(g: Context, boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    batched = g.reshape(boxes, (1, *boxes.shape)), g.reshape(scores, (1, 1, *scores.shape))
    operands = [*batched, _threshold(g, iou_threshold, boxes), None, None]
    (count,) = g.result.shape
    (kept,) = g.op("composite.nms", operands, [TensorType((count, 3), torch.int64)])
    g.sizes.bind_dimension(count, kept, 0)
    return g.reshape(g.slice(kept, 1, 2, 1), [count])


@lowers("kiln::batched_nms")
def _batched_nms(
    g: Context, boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float
) -> Tensor:
    """Eager's shifts round, and let negative boxes meet another label's, so they are kept."""
    count = boxes.shape[0]
    is_many = g.scalar(count, torch.int64) > most_shifted_boxes(nodes.example(g.node).device)
    spacing = g.reduce("max", boxes, range(boxes.rank)) + 1
    shifted = boxes + g.reshape(labels, (count, 1)).to(boxes.dtype) * spacing
    operands = [g.select(is_many, boxes, shifted), scores, g.select(is_many, labels, 0)]
    operands.append(_threshold(g, iou_threshold, boxes))
    return g.op("composite.labelled_nms", operands, [g.result])[0]


def _regions(g: Context, rois: Tensor) -> list[Tensor]:
    """The corners and the image of each."""
    images = g.reshape(g.slice(rois, 1, 0, 1), rois.shape[:1])
    return [g.slice(rois, 1, 1, 4), images.to(torch.int64)]


@lowers_by_name("torchvision.roi_align.default")
def _roi_align(
    g: Context,
    x: Tensor,
    rois: Tensor,
    scale: float,
    rows: int,
    columns: int,
    samples: int,
    aligned: bool,
) -> Tensor:
    bins = {"scale": scale, "rows": rows, "columns": columns, "samples": samples}
    operands = [x, *_regions(g, rois)]
    return g.op("composite.roi_align", operands, [g.result], aligned=aligned, **bins)[0]


@lowers_by_name("torchvision.roi_pool.default")
def _roi_pool(
    g: Context, x: Tensor, rois: Tensor, scale: float, rows: int, columns: int
) -> list[Tensor | None]:
    if g.is_used(1):
        raise UnsupportedError("the positions of the maxima are not supported")
    bins = {"scale": scale, "rows": rows, "columns": columns}
    return [*g.op("composite.roi_pool", [x, *_regions(g, rois)], [g.result], **bins), None]


@lowers_by_name("torchvision.deform_conv2d.default")
def _deform_conv(
    g: Context, x: Tensor, weight: Tensor, offsets: Tensor, mask: Tensor, bias: Tensor, *rest: int
) -> Tensor:
    groups, offset_groups, has_mask = rest[6:]
    (y,) = g.op(
        "composite.deform_conv",
        [x, weight, offsets, mask if has_mask else None],
        [g.result],
        strides=rest[:2],
        pads=rest[2:4] * 2,
        dilations=rest[4:6],
        groups=groups,
        offset_groups=offset_groups,
    )
    return y + g.reshape(bias, (y.shape[1], 1, 1))
