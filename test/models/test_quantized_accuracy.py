"""What Kiln's own quantiser costs published models, on real text and real photographs.

The text is the prose of Python's reference manual, and the photographs come with scikit-image.
Calibration and evaluation never share a sentence or a photograph. `-s` shows the figures.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image

import kiln

CALIBRATION_PHOTOS = ["coffee.png", "motorcycle_left.png", "camera.png", "grass.png", "coins.png"]
PHOTOS = ["astronaut.png", "chelsea.png", "rocket.jpg", "brick.png", "hubble_deep_field.jpg"]


def get_sentences():
    paragraphs = (p for _, text in sorted(topics.items()) for p in text.split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if re.match(r"[A-Z][^>=|*]{80,}$", p))
    return list(dict.fromkeys(s for p in prose for s in re.split(r"(?<=\.) (?=[A-Z])", p)))


def get_crops(name):
    """The largest squares at both ends of a photograph, and a smaller one from its middle."""
    path = Path(find_spec("skimage").origin).parent / "data" / name
    image = Image.open(path).convert("RGB")
    (width, height), side = image.size, min(image.size)
    boxes = [
        (0, 0, side, side),
        (width - side * 0.8, height - side * 0.8, width, height),
        (width / 2 - side / 4, height / 2 - side / 4, width / 2 + side / 4, height / 2 + side / 4),
    ]
    for box in boxes:
        pixels = np.asarray(image.resize((224, 224), box=box)) / 255
        pixels = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
        yield np.float32(pixels.transpose(2, 0, 1)[None])


def get_cosines(a, b):
    return (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)


def assert_faithful(label, model, actual, expected):
    cosines = get_cosines(actual, expected)
    print(f"{label}: cosine {cosines.mean():.4f} on average, {cosines.min():.4f} at least")
    assert {layer.scheme for layer in model.quantization} <= {"int8", "w8"}
    assert cosines.min() >= 0.98


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_minilm(is_static):
    name, sentences = "Xenova/all-MiniLM-L6-v2", get_sentences()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    feeds = [dict(tokenizer([sentence], return_tensors="np")) for sentence in sentences[:600:3]]
    path = hf_hub_download(name, "onnx/model.onnx")
    model = kiln.compile(path, quantize="int8", calibration=feeds[:64] if is_static else None)
    actual, expected = (
        np.concatenate([engine(**feed).mean(1) for feed in feeds[64:]])
        for engine in (model, kiln.compile(path))
    )
    assert_faithful(f"MiniLM, {'static' if is_static else 'dynamic'}", model, actual, expected)


@pytest.mark.parametrize("is_static", [False, True], ids=["dynamic", "static"])
def test_resnet50(is_static):
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    samples = [{"pixel_values": crop} for name in CALIBRATION_PHOTOS for crop in get_crops(name)]
    images = [torch.from_numpy(crop) for name in PHOTOS for crop in get_crops(name)]
    model = kiln.compile(
        network, (images[0],), quantize="int8", calibration=samples if is_static else None
    )
    with torch.no_grad():
        actual, expected = (
            np.concatenate([engine(image).logits for image in images])
            for engine in (model, network)
        )
    assert_faithful(f"ResNet-50, {'static' if is_static else 'dynamic'}", model, actual, expected)


@torch.no_grad()
def test_gpt2():
    name = "openai-community/gpt2"
    network = transformers.GPT2LMHeadModel.from_pretrained(name, use_cache=False)
    ids = transformers.AutoTokenizer.from_pretrained(name)(" ".join(get_sentences()[:200]))
    windows = torch.tensor(ids["input_ids"][:2048]).reshape(-1, 1, 256)

    def get_perplexity(engine):
        loss = torch.nn.functional.cross_entropy
        return np.exp(np.mean([loss(engine(x).logits[0, :-1], x[0, 1:]) for x in windows]))

    model = kiln.compile(network, (windows[0],), quantize="w4")
    actual, expected = get_perplexity(model), get_perplexity(network)
    print(f"GPT-2: perplexity {actual:.2f} in w4, {expected:.2f} in f32")
    schemes = [layer.scheme for layer in model.quantization]
    assert (schemes.count("w4"), schemes.count("float")) == (48, 0)
    assert actual < 1.1 * expected
