"""Architectures from `transformers`, at a tiny size and with random weights."""

import pytest
import torch
import transformers
from transformers_support import largest_error, text

import kiln

SMALL = {
    "hidden_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "intermediate_size": 48,
}
WORDS = SMALL | {"vocab_size": 100, "pad_token_id": 1}
GROUPED = WORDS | {"num_key_value_heads": 2, "head_dim": 8}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16], "depths": [1, 1]}
SEQ2SEQ = {"d_model": 32} | {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 1), ("attention_heads", 4), ("ffn_dim", 48))
}

TEXT = {
    "Bert": WORDS,
    "GPT2": WORDS | {"bos_token_id": 0, "eos_token_id": 0},
    "T5": {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1},
    "Roberta": WORDS,
    "DebertaV2": WORDS
    | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 8},
    "MPNet": WORDS,
    "ModernBert": WORDS | {"num_hidden_layers": 2, "local_attention": 4},
    "Llama": GROUPED,
    "Gemma2": GROUPED | {"sliding_window": 4},
    "Bloom": {"vocab_size": 100, "hidden_size": 32, "n_layer": 1, "n_head": 4},
    "Bart": SEQ2SEQ | {"vocab_size": 100},
}
VISION = {
    "ResNet": STAGES | {"embedding_size": 8},
    "Dinov2": PATCHES | {"image_size": 48},
    "ConvNext": STAGES | {"num_stages": 2},
    "Swin": {
        "image_size": 32,
        "embed_dim": 8,
        "depths": [2, 1],
        "num_heads": [2, 2],
        "window_size": 4,
    },
    "Beit": PATCHES | {"use_relative_position_bias": True},
    "CLIPVision": PATCHES,
    "Segformer": STAGES | {"num_encoder_blocks": 2, "num_attention_heads": [1, 2]},
    "MobileViT": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8] * 7, "expand_ratio": 1.0},
    "PoolFormer": STAGES | {"num_encoder_blocks": 2},
}


def make(name, settings):
    model_class = getattr(transformers, f"{name}Model")
    model = model_class(model_class.config_class(**settings)).eval().requires_grad_(False)
    # The stock weights are so small that attention is uniform and a wrong one would pass.
    for weight in model.parameters():
        weight.add_(torch.randn_like(weight), alpha=(weight.numel() / len(weight)) ** -0.5 / 4)
    return model


def cases(names, both_routes):
    return [("kiln.compile", name) for name in names] + [
        ("torch.compile", name) for name in both_routes
    ]


@pytest.mark.parametrize(("route", "name"), cases(TEXT, ["Bert", "Llama"]))
def test_text(route, name):
    model = make(name, TEXT[name])
    batches = [text(model, *size) for size in [(2, 7), (3, 19), (1, 5), (1, 1)]]
    assert largest_error(route, model, batches, None) < 1e-4


@pytest.mark.parametrize(("route", "name"), cases(VISION, ["ResNet", "Swin"]))
def test_vision(route, name):
    batches = [{"pixel_values": torch.randn(2, 3, 32, 32)}]
    assert largest_error(route, make(name, VISION[name]), batches, None) < 1e-4


def test_the_returned_cache_continues_in_eager():
    model, tokens = make("Llama", GROUPED), torch.randint(100, (1, 6))
    cache = kiln.compile(model, (tokens[:, :5],))(tokens[:, :5]).past_key_values
    last = model(tokens[:, 5:], past_key_values=cache).last_hidden_state
    torch.testing.assert_close(last, model(tokens).last_hidden_state[:, 5:])
