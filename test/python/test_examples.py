"""Everything in examples/, against NumPy or ONNX Runtime."""

import re

import numpy as np
import onnxruntime
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from toys import ROOT, kiln_cli

import kiln
from examples.digits import demo, glyphs

MLIR_EXAMPLES = sorted((ROOT / "examples").glob("*.mlir"))


def matmul(x, w, bias):
    return np.maximum(x @ w + bias, 0)


def convolution(image, filters):
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::2, ::2]
    return np.maximum(np.einsum("nchwij,fcij->nfhw", windows, filters), 0)


def attention(q, k, v):
    k, v = (np.repeat(array, 4, axis=1) for array in (k, v))
    weights = np.tril(np.exp(q @ k.swapaxes(2, 3) / 8))
    return weights / weights.sum(axis=-1, keepdims=True) @ v


def custom_kernel(points, centres):
    return np.abs(points[:, None] - centres).sum(axis=2).min(axis=1, keepdims=True)


def schedules(x, w):
    return np.stack([x @ w] * 3)


REFERENCES = {
    "matmul": matmul,
    "convolution": convolution,
    "attention": attention,
    "custom-kernel": custom_kernel,
    "schedules": schedules,
}


@pytest.mark.parametrize("opt_level", [0, 2])
@pytest.mark.parametrize("path", MLIR_EXAMPLES, ids=lambda path: path.stem)
def test_mlir_example(path, opt_level):
    model = kiln.compile(path, opt_level=opt_level)
    rng = np.random.default_rng(0)
    for dynamic_size in (1, 37):
        shapes = [
            [dynamic_size if isinstance(d, str) else d for d in i.shape] for i in model.inputs
        ]
        inputs = [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]
        expected = REFERENCES[path.stem](*(array.astype(np.float64) for array in inputs))
        np.testing.assert_allclose(model(*inputs), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("path", MLIR_EXAMPLES, ids=lambda path: path.stem)
def test_the_command_in_each_example_works(path, monkeypatch):
    monkeypatch.chdir(ROOT)
    (command,) = re.findall(r"// +build/bin/kiln (.*)", path.read_text())
    assert kiln_cli(*command.split()).stdout


def test_digit_classifier():
    path = ROOT / "examples/digits/digits.onnx"
    images, _ = glyphs.make_digits(50, seed=2)
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"image": images})
    np.testing.assert_allclose(kiln.compile(path)(images), expected, atol=1e-5)


def test_demo(capsys):
    demo.main()
    output = capsys.readouterr().out
    assert float(re.search(r"Accuracy +([\d.]+)%", output)[1]) > 98
    assert all(word in output for word in ("Kernels", "Conv", "Predictions", "Latency"))
