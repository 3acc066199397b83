"""Makes torchvision's operators traceable, if the program has imported it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._library.fake_impl import FakeImplCtx

from kiln._torch.overrides import Rule

_BOXES = "torchvision.ops.boxes"


def most_shifted_boxes(device: torch.device) -> int:
    """Up to this many, `batched_nms` keeps labels apart by shifting their boxes."""
    return 1000 if device.type == "cpu" else 25_000


def _batched_nms(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    shifts = len(boxes) <= most_shifted_boxes(boxes.device)
    method = "_batched_nms_coordinate_trick" if shifts else "_batched_nms_vanilla"
    return getattr(sys.modules[_BOXES], method)(boxes, scores, labels, iou_threshold)


def _describe(boxes: Tensor, scores: Tensor, labels: Tensor, iou_threshold: float) -> Tensor:
    return boxes.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


torch.library.custom_op("kiln::batched_nms", _batched_nms, mutates_args=()).register_fake(_describe)


def _suppress(boxes: Tensor, scores: Tensor, idxs: Tensor, iou_threshold: float) -> Tensor:
    return torch.ops.kiln.batched_nms(boxes, scores, idxs, iou_threshold)


@contextmanager
def traceable_vision() -> Iterator[None]:
    """`batched_nms` branches on the number of boxes and loops over labels, so it stays whole."""
    if _BOXES not in sys.modules:
        yield
        return
    # Callers hold the function itself, under names of their own.
    function = sys.modules[_BOXES].batched_nms
    original, function.__code__ = function.__code__, _suppress.__code__
    try:
        # With the older of the two, torchvision would claim that `nms` keeps at least 2 boxes.
        with patch.object(FakeImplCtx, "create_unbacked_symint", FakeImplCtx.new_dynamic_size):
            yield
    finally:
        function.__code__ = original


def vision_decompositions() -> dict[Any, Rule]:
    if _BOXES not in sys.modules:
        return {}
    names = ("deform_conv2d", "roi_align", "roi_pool")
    ops = (getattr(torch.ops.torchvision, name).default for name in names)
    return {op: partial(_fix_integers, op) for op in ops}


def _fix_integers(op: Any, *arguments: Any) -> Any:
    """Strides, bins and numbers of groups must be known when compiling."""
    if not any(isinstance(x, torch.SymInt) for x in arguments):
        return NotImplemented
    return op(*(int(x) if isinstance(x, torch.SymInt) else x for x in arguments))
