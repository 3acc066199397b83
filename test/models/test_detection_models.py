"""torchvision's detectors against ONNX Runtime, and the example that draws boxes."""

import re
from pathlib import Path

import detectors
import numpy as np
import pytest
import skimage
from PIL import Image
from torchvision.models import detection

from examples import detect


@pytest.mark.parametrize(
    "make",
    [detection.fasterrcnn_resnet50_fpn, detection.maskrcnn_resnet50_fpn, detection.ssd300_vgg16],
)
def test_matches_onnxruntime(make, tmp_path):
    path = tmp_path / "detector.onnx"
    # Among 91 classes, no untrained score would reach the threshold.
    options = {} if make is detection.ssd300_vgg16 else {"num_classes": 11}
    detectors.export(lambda: make(weights_backbone=None, **options), path, (300, 400))
    detectors.assert_matches_onnxruntime(path, [(300, 400), (640, 427), (97, 500)])


def test_the_example_draws_a_box_around_the_cup(tmp_path, capsys):
    photograph, output = Path(skimage.data.data_dir, "coffee.png"), tmp_path / "boxes.png"
    detect.main(photograph, output, threshold=0.8)
    found = re.search(r"^cup \d+% \[(\d+), (\d+), (\d+), (\d+)\]", capsys.readouterr().out, re.M)
    left, top, right, bottom = map(int, found.groups())
    np.testing.assert_allclose([left, top, right, bottom], [170, 15, 410, 305], atol=25)
    is_drawn = (np.array(Image.open(output)) != np.array(Image.open(photograph))).any(axis=2)
    assert is_drawn[top:bottom, left].all()
    assert is_drawn.mean() < 0.2
