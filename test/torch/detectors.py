"""Exports torchvision's detectors, and compares what Kiln and ONNX Runtime find with them."""

import warnings

import numpy as np
import onnxruntime
import skimage
import torch

import kiln


def photograph(height, width):
    pixels = skimage.transform.resize(skimage.data.astronaut(), (height, width))
    return np.ascontiguousarray(pixels.transpose(2, 0, 1), np.float32)


def settle_norms(detector, image):
    """With untrained statistics activations explode, and every score is 0 or 1.

    Residual branches as strong as their input would amplify rounding until close boxes swap.
    """
    for name, module in detector.named_modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
            module.train()
        if name.endswith(".bn3"):
            torch.nn.init.constant_(module.weight, 0.1)
    with torch.no_grad():
        detector([image])
    detector.eval()


def export(make, path, size):
    """A detector with seeded weights and its post-processing, for one image of any size."""
    torch.manual_seed(0)
    detector, image = make().eval(), torch.from_numpy(photograph(*size))
    settle_norms(detector, image)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            detector,
            ([image],),
            path,
            dynamo=False,
            opset_version=17,
            input_names=["image"],
            output_names=list(detector([image])[0]),
            dynamic_axes={"image": {1: "height", 2: "width"}},
        )


def assert_same_detections(actual, expected):
    """Detections may change places only where their scores agree too."""
    assert {name: (x.dtype, x.shape) for name, x in actual.items()} == {
        name: (x.dtype, x.shape) for name, x in expected.items()
    }
    assert len(expected["boxes"]) >= 10
    np.testing.assert_allclose(actual["scores"], expected["scores"], atol=1e-4)
    distances = np.abs(actual["boxes"] - expected["boxes"][:, None]).max(axis=2)
    order = (distances + (actual["labels"] != expected["labels"][:, None])).argmin(axis=1)
    assert sorted(order) == list(range(len(order)))
    for name, tolerance in {"labels": 0, "scores": 1e-4, "boxes": 0.02, "masks": 1e-3}.items():
        if name in expected:
            np.testing.assert_allclose(actual[name][order], expected[name], rtol=0, atol=tolerance)


def assert_matches_onnxruntime(path, sizes):
    model, reference = kiln.compile(path), onnxruntime.InferenceSession(path)
    for size in sizes:
        feed = {"image": photograph(*size)}
        actual = model.run(feed)
        assert_same_detections(actual, dict(zip(actual, reference.run(None, feed), strict=True)))
