"""torchvision's operators, by both routes, against eager."""

import pytest
import torch
from torch import nn
from torch_support import ROUTES, assert_same, build
from torchvision import ops
from torchvision.ops import batched_nms


def scene(count):
    """Whole coordinates, so that many overlaps equal the threshold. Some are negative."""
    random = torch.Generator().manual_seed(count)
    corner = torch.randint(-12, 12, (count, 2), generator=random)
    boxes = torch.cat([corner, corner + torch.randint(-1, 9, (count, 2), generator=random)], 1)
    labels = torch.randint(-1, 4, (count,), generator=random)
    # Beyond 1,000 boxes, eager leaves the order of equal scores to an unstable sort.
    scores = torch.randperm(count, generator=random) // (1 if count > 1000 else 5)
    return boxes.float(), scores / max(count, 1), labels


class Suppress(nn.Module):
    def forward(self, boxes, scores, labels):
        likely = torch.where(scores > 0.03)[0]
        kept = batched_nms(boxes[likely], scores[likely], labels[likely], iou_threshold=0.3)
        return ops.nms(boxes, scores, 0.6), boxes[likely][kept], kept


@pytest.mark.parametrize("route", ROUTES)
def test_suppression(route):
    code, module = batched_nms.__code__, Suppress()
    shapes = {"boxes": ("n", 4), "scores": ("n",), "labels": ("n",)}
    options = {"kiln.compile": {"shapes": shapes}}.get(route, {"fullgraph": True, "dynamic": True})
    compiled = build(route, module, scene(50), **options)
    for count in (50, 700, 1500) if route == "torch.compile" else (0, 1, 700, 1500):
        assert_same(compiled(*scene(count)), module(*scene(count)))
    alike = torch.tensor([[0.0, 0, 2, 2]] * 3), torch.zeros(3), torch.zeros(3, dtype=torch.int64)
    assert [len(x) for x in compiled(*alike)] == [1, 0, 0]
    assert batched_nms.__code__ is code


class Sample(nn.Module):
    def __init__(self):
        super().__init__()
        self.deform = ops.DeformConv2d(4, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2)
        self.offsets = nn.Conv2d(4, 36, (3, 2), (2, 1), (1, 0), (1, 2))

    def forward(self, x, rois):
        offsets = self.offsets(x)
        return (
            ops.roi_align(x, rois, (3, 2), 0.5, aligned=True),
            ops.roi_align(x, [rois[:, 1:]], 2, 0.25, sampling_ratio=2),
            ops.roi_pool(x, rois, (2, 3), 0.5),
            self.deform(x, offsets[:, :24] * 4, offsets[:, 24:].sigmoid()),
            self.deform(x, offsets[:, :12]),
        )


def picture(height, width, count):
    corner = torch.rand(count, 2) * 24 - 4
    image = torch.randint(0, 2, (count, 1))
    rois = torch.cat([image, corner, corner + torch.rand(count, 2) * 16 - 1], 1)
    return torch.randn(2, 4, height, width), rois


@pytest.mark.parametrize("route", ROUTES)
def test_sampling(route):
    torch.manual_seed(0)
    module, shapes = Sample().eval(), {"x": (2, 4, "h", "w"), "rois": ("n", 5)}
    options = {"kiln.compile": {"shapes": shapes}}.get(route, {"fullgraph": True, "dynamic": True})
    compiled = build(route, module, picture(9, 11, 7), **options)
    for inputs in (picture(9, 11, 7), picture(14, 8, 40)):
        with torch.no_grad():
            assert_same(compiled(*inputs), module(*inputs), rtol=1e-4, atol=2e-5)
