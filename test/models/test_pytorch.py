"""Published models against eager PyTorch, by each route: `./dev test --models -k pytorch -s`."""

import pytest
import torch
import transformers
from transformers_support import ROUTES, largest_error, text

from examples.detect import detr_options


def sentences(model):
    return [text(model, *size) for size in [(2, 16), (3, 37), (1, 128), (1, 1)]]


def image(model):
    return [{"pixel_values": torch.randn(1, 3, 224, 224)}]


def spectrogram(model):
    tokens = torch.tensor([[50258, 50259, 50359, 50363]])
    return [{"input_features": torch.randn(1, 80, 3000) / 2, "decoder_input_ids": tokens}]


def waveform(model):
    return [{"input_values": torch.randn(1, 16000)}]


MODELS = {
    "microsoft/resnet-50": ("ResNetForImageClassification", image),
    "google/vit-base-patch16-224": ("ViTForImageClassification", image),
    "facebook/dinov2-small": ("Dinov2Model", image),
    "facebook/detr-resnet-50": ("DetrForObjectDetection", image),
    "google-bert/bert-base-uncased": ("BertModel", sentences),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": (
        "DistilBertForSequenceClassification",
        sentences,
    ),
    "openai-community/gpt2": ("GPT2LMHeadModel", sentences),
    "google-t5/t5-small": ("T5ForConditionalGeneration", sentences),
    "openai/whisper-tiny": ("WhisperForConditionalGeneration", spectrogram),
    "facebook/wav2vec2-base-960h": ("Wav2Vec2ForCTC", waveform),
}


@pytest.fixture(scope="module", params=MODELS)
def published(request):
    class_name, make_batches = MODELS[request.param]
    options = detr_options() if "detr" in request.param else {}
    model, report = getattr(transformers, class_name).from_pretrained(
        request.param, output_loading_info=True, **options
    )
    # Only training uses that vector of wav2vec2.
    assert set(report["missing_keys"]) <= {"wav2vec2.masked_spec_embed"}
    torch.manual_seed(0)
    return request.param, model, make_batches(model)


@pytest.mark.parametrize("route", ROUTES)
def test_matches_eager(published, route, tmp_path):
    name, model, batches = published
    torch.compiler.reset()
    error = largest_error(route, model, batches, tmp_path)
    print(f"\n{name} through {route}: {error:.1e}")
    assert error < 1e-3
