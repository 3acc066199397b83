"""Published models with their real weights, against ONNX Runtime: `./dev test --models`."""

import numpy as np
import onnxruntime
import pytest
import transformers
from huggingface_hub import hf_hub_download

import kiln
from bench import networks
from bench.workloads import load_workloads


def load_both(path):
    return kiln.compile(path), onnxruntime.InferenceSession(path)


def assert_match(engines, inputs, tolerance):
    model, reference = engines
    for actual, expected in zip(
        model.run(inputs).values(), reference.run(None, inputs), strict=True
    ):
        limit = tolerance * np.abs(expected).max()
        assert np.isfinite(limit)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, strict=True)


@pytest.fixture(scope="module")
def minilm():
    return load_both(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


@pytest.fixture(scope="module")
def resnet50(tmp_path_factory):
    path = tmp_path_factory.mktemp("resnet50") / "resnet50.onnx"
    workload = load_workloads()["resnet50"]
    model = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    networks.export(networks.Positional(model, workload).eval(), workload, "dynamic", path)
    return load_both(path)


@pytest.mark.parametrize("batch", [1, 2, 3, 4])
@pytest.mark.parametrize("length", [*range(1, 10), 15, 16, 17, 33, 64, 100, 128, 257, 511, 512])
def test_minilm(minilm, batch, length):
    rng = np.random.default_rng([batch, length])
    tokens = rng.integers(1, length + 1, (batch, 1))
    mask = (np.arange(length) < tokens).astype(np.int64)
    if batch > 1:
        mask[0] = 1  # As when a batch is padded to its longest sentence.
    inputs = {
        "input_ids": rng.integers(1000, 30522, mask.shape) * mask,
        "attention_mask": mask,
        "token_type_ids": rng.integers(0, 2, mask.shape) * mask,
    }
    assert_match(minilm, inputs, 1e-4)


@pytest.mark.parametrize("batch", [1, 3])
def test_resnet50(resnet50, batch):
    pixels = np.random.default_rng(batch).standard_normal((batch, 3, 224, 224), dtype=np.float32)
    assert_match(resnet50, {"pixel_values": pixels}, 1e-3)
