"""The operator that stands for a layer's attention while a language model is traced.

PyTorch never sees a cache. The operator's lowering declares one, as state of the artifact.
"""

import math

import sympy
import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.types import TensorType

BLOCK_TOKENS = 32

_BLOCKS = sympy.Symbol("blocks", integer=True)

_library = torch.library.Library("kiln", "FRAGMENT")
_library.define(
    "paged_attention(Tensor query, Tensor key, Tensor value, Tensor table, Tensor sequences,"
    " Tensor positions, int layer, ScalarType cache, float scale, int? window, float? softcap)"
    " -> Tensor"
)


def _attend_within_step(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    table: torch.Tensor,
    sequences: torch.Tensor,
    positions: torch.Tensor,
    layer: int,
    cache: torch.dtype,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> torch.Tensor:
    """What the operator gives for sequences that start in this step. It serves only checks."""
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], dim=1) for x in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * scale
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    distance = positions[:, None] - positions
    is_visible = (sequences[:, None] == sequences) & (distance >= 0)
    if window:
        is_visible &= distance < window
    weights = scores.masked_fill(~is_visible, -math.inf).softmax(-1)
    return torch.einsum("hqk,khe->qhe", weights, value).contiguous()


def _describe(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, *_: object) -> object:
    return query.new_empty((*query.shape[:2], value.shape[2]))


_library.impl("paged_attention", _attend_within_step, "CompositeExplicitAutograd")
torch.library.register_fake("kiln::paged_attention", _describe, lib=_library)


@lowers("kiln::paged_attention")
def _paged_attention(
    g: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    table: Tensor,
    sequences: Tensor,
    positions: Tensor,
    layer: int,
    dtype: torch.dtype,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    name, places = f"cache.{layer}", [table, sequences, positions]
    shape = (_BLOCKS, key.shape[1], key.shape[2] + value.shape[2], BLOCK_TOKENS)
    cache = g.state(name, TensorType(shape, dtype), ["blocks", "", "", ""])
    cache = g.next_state[name] = g.apply("cache_write", [cache, key, value, *places], shape)
    return g.apply(
        "paged_attention",
        [query, cache, *places],
        (*query.shape[:2], value.shape[2]),
        scale=scale,
        window=window or None,
        softcap=softcap or None,
    )
