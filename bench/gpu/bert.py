"""BERT's encoder with random weights, for a machine without the `transformers` package."""

import torch
from torch import Tensor, nn
from torch.nn import functional


class Bert(nn.Module):
    WORDS = 30522

    def __init__(self, layers: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(self.WORDS, width)
        self.positions = nn.Parameter(torch.randn(512, width))
        self.norm = nn.LayerNorm(width)
        self.layers = nn.Sequential(*(BertLayer(width) for _ in range(layers)))

    def forward(self, ids: Tensor) -> Tensor:
        return self.layers(self.norm(self.words(ids) + self.positions[: ids.shape[1]]))


class BertLayer(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width) for _ in "qkv")
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        heads = (p(x).view(*x.shape[:2], -1, 64).transpose(1, 2) for p in self.projections)
        attended = functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        x = self.norms[0](x + self.mix(attended))
        return self.norms[1](x + self.mlp(x))
