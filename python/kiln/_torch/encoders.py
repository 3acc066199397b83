"""The fast paths of `nn.TransformerEncoder` and `nn.MultiheadAttention`.

Dynamo records their fused operators, which are decomposed here around a whole attention.
`torch.export` takes the slow paths, which differ from the fast ones only at padded positions.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as fn

_PADDING_MASK = 1

_forward = nn.TransformerEncoder.forward


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor]:
    """As in eager, a float mask hides wherever it is not 0."""
    projections = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (fn.linear(*p).unflatten(2, (heads, -1)).transpose(1, 2) for p in projections)
    if mask is not None and mask_type == _PADDING_MASK:
        mask = mask[:, None, None]
    mixed = fn.scaled_dot_product_attention(q, k, v, None if mask is None else mask == 0)
    y = fn.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias)
    if not need_weights:
        return y, y.new_empty(0)
    scores = q @ k.mT / math.sqrt(width // heads)
    weights = (scores if mask is None else scores.masked_fill(mask != 0, -math.inf)).softmax(3)
    return y, weights.mean(1) if average_attn_weights else weights


def _apply_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    scale1: Tensor,
    shift1: Tensor,
    scale2: Tensor,
    shift2: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    def attend(x: Tensor) -> Tensor:
        weights = in_weight, in_bias, out_weight, out_bias
        return _attend(x, x, x, width, heads, *weights, mask, False, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        wide = fn.linear(x, up_weight, up_bias)
        return fn.linear(fn.gelu(wide) if use_gelu else wide.relu(), down_weight, down_bias)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        if norm_first:
            x = x + block(fn.layer_norm(x, [width], scale, shift, eps))
        else:
            x = fn.layer_norm(x + block(x), [width], scale, shift, eps)
    return x


FUSED_LAYERS = {
    torch.ops.aten._native_multi_head_attention.default: _attend,
    torch.ops.aten._transformer_encoder_layer_fwd.default: _apply_layer,
}


def _encode(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Where eager would leave the padding out of a nested tensor, and then fill it with zeros."""
    is_fast = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
    can_nest = getattr(self, "use_nested_tensor", False) and not self.layers[0].training
    has_only_padding = src.dim() == 3 and mask is None and src_key_padding_mask is not None
    if not (is_fast and can_nest and has_only_padding):
        return _forward(self, src, mask, src_key_padding_mask, is_causal)
    padding: Tensor = src_key_padding_mask != 0
    lengths = (~padding).sum(1, keepdim=True)
    left_out = torch.arange(src.shape[1], device=src.device) >= lengths
    if self.mask_check:
        # Nothing is nested unless all padding is at the end.
        left_out = left_out & (left_out == padding).all()
    else:
        padding = left_out
    for layer in self.layers:
        src = layer(src, src_mask=None, is_causal=False, src_key_padding_mask=padding)
    src = src.masked_fill(left_out[..., None], 0)
    return src if self.norm is None else self.norm(src)


def _trust_hint(mask: Tensor | None, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch would read the mask's elements to find a short cut, which cannot be traced."""
    return is_causal is True


@contextmanager
def traceable_encoders() -> Iterator[None]:
    with (
        patch.object(nn.TransformerEncoder, "forward", _encode),
        patch.object(nn.modules.transformer, "_detect_is_causal_mask", _trust_hint),
    ):
        yield
