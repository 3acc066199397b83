"""A tiny Mask R-CNN, which has every step of Faster R-CNN too. test/models has the real ones."""

import detectors
from torch import nn
from torchvision.models import detection
from torchvision.models.detection import faster_rcnn, mask_rcnn
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign


class TwoLevels(nn.Module):
    out_channels = 8

    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8))
        self.coarse = nn.Sequential(nn.Conv2d(8, 8, 2, stride=2), nn.BatchNorm2d(8))

    def forward(self, x):
        fine = self.fine(x)
        return {"0": fine, "1": self.coarse(fine)}


def tiny_mask_rcnn():
    def pool(size):
        return MultiScaleRoIAlign(["0", "1"], size, 2, canonical_scale=32, canonical_level=3)

    return detection.MaskRCNN(
        TwoLevels(),
        min_size=64,
        max_size=96,
        rpn_anchor_generator=AnchorGenerator(((16,), (40,)), ((0.5, 1, 2),) * 2),
        rpn_post_nms_top_n_test=60,
        box_roi_pool=pool(3),
        box_head=faster_rcnn.TwoMLPHead(8 * 9, 16),
        box_predictor=faster_rcnn.FastRCNNPredictor(16, 4),
        box_detections_per_img=20,
        mask_roi_pool=pool(4),
        mask_head=mask_rcnn.MaskRCNNHeads(8, [8], 1),
        mask_predictor=mask_rcnn.MaskRCNNPredictor(8, 8, 4),
    )


def test_mask_rcnn(tmp_path):
    path = tmp_path / "detector.onnx"
    detectors.export(tiny_mask_rcnn, path, (70, 90))
    detectors.assert_matches_onnxruntime(path, [(70, 90), (120, 61), (40, 40)])
