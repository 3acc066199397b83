"""PyTorch's own transformer layers, which eager runs as fused operators and on nested tensors."""

from unittest.mock import patch

import pytest
import torch
from torch import nn
from torch_support import ROUTES, assert_same, check

import kiln
from kiln._compile import Options

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

PADDING = torch.arange(7) >= torch.tensor([[7], [4]])


def encoder(norm_first=False, **options):
    activation = "gelu" if norm_first else "relu"
    layer = nn.TransformerEncoderLayer(
        16, 2, 32, activation=activation, batch_first=True, norm_first=norm_first
    )
    module = nn.TransformerEncoder(layer, 1, nn.LayerNorm(16), not norm_first, **options)
    for parameter in module.parameters():
        nn.init.normal_(parameter, std=0.3)
    return module.eval()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.padded, self.causal = encoder(), encoder(norm_first=True)
        self.attention = self.causal.layers[0].self_attn

    def forward(self, x, padding, future):
        return (
            self.padded(x, None, padding).masked_fill(padding[..., None], 0),
            self.causal(x, future, padding, is_causal=True),
            self.attention(x, x, x, padding)[0],
            self.attention(x, x, x, attn_mask=future, average_attn_weights=False),
        )


@pytest.mark.parametrize("route", ROUTES)
def test_fused_layers(route):
    future = torch.ones(7, 7, dtype=torch.bool).triu(1)
    with patch.object(Options, "compile", autospec=True, side_effect=Options.compile) as spy:
        check(Layers().eval(), torch.randn(2, 7, 16), PADDING, future, route=route)
    assert spy.call_args.args[1].mlir.count("kiln.attention") >= 2


@pytest.mark.parametrize("mask_check", [True, False])
def test_padding_is_zero_where_eager_nests(mask_check):
    module = encoder(mask_check=mask_check)
    examples = {"src": torch.randn(2, 7, 16), "src_key_padding_mask": PADDING}
    model = kiln.compile(module, examples)
    for padding in (PADDING, PADDING.flip(1)):
        inputs = examples | {"src_key_padding_mask": padding}
        with torch.no_grad():
            assert_same(model(**inputs), module(**inputs))


def test_a_mask_without_the_causal_hint():
    check(encoder(), torch.randn(2, 7, 16), nn.Transformer.generate_square_subsequent_mask(7))
