"""Chooses which of PyTorch's decompositions to apply: all that lead to operators Kiln lowers."""

import math
from functools import partial
from string import ascii_lowercase
from typing import Any

import torch
from torch._decomp import get_decompositions
from torch.fx.experimental.symbolic_shapes import sym_eq

from kiln._torch import traceable
from kiln._torch.definitions import Definitions
from kiln._torch.encoders import FUSED_LAYERS
from kiln._torch.ops import LOWERINGS
from kiln._torch.overrides import OVERRIDES, Rule
from kiln._torch.types import replace
from kiln._torch.vision import vision_decompositions

# These are outside PyTorch's default set, which keeps every "core" operator.
_EXTRA = """
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional as_strided_copy dist elu linalg_vector_norm
    log_sigmoid_forward narrow_copy native_batch_norm permute_copy reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
    tril_indices triu_indices unbind_copy view_copy
"""


traceable.register()


def decompositions() -> dict[Any, Rule]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRA.split()])
    table |= FUSED_LAYERS | {op: rule for op, rule in OVERRIDES.items() if rule}
    table |= vision_decompositions()
    table[torch.ops.aten._trilinear.default] = _multiply_three
    for op in (torch.ops.aten.max_unpool2d.default, torch.ops.aten.max_unpool3d.default):
        table[op] = partial(_unpool, table[op])
    for op in (torch.ops.aten.index_add.default, torch.ops.aten.index_copy.default):
        table[op] = partial(_update_rows, table[op])
    table = {op: rule for op, rule in table.items() if op not in LOWERINGS}
    table[torch.ops.aten.scaled_dot_product_attention.default] = _attend_with_dropout
    return Definitions.current().amend_table(table)


def _attend_with_dropout(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    **named: Any,
) -> Any:
    """Dropout needs the probabilities in memory. Without it, attention stays whole."""
    if not dropout_p:
        return NotImplemented
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.where(attn_mask, 0, -torch.inf).to(query.dtype)
    attend = torch.ops.aten._scaled_dot_product_attention_math
    return attend(query, key, value, attn_mask, dropout_p, is_causal, **named)[0]


def _update_rows(
    update: Rule, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **named: Any
) -> Any:
    """`update` would broadcast the source, and count a negative index from the end."""
    if x.dim() and source.dim():
        shape = replace(x.shape, dim % x.dim(), index.numel())
        fits = len(shape) == source.dim() and sym_eq(shape, tuple(source.shape))
        torch._check(fits, lambda: f"the source must have the shape {list(shape)}")
        index = torch.arange(x.shape[dim], device=x.device).index_select(0, index.flatten())
    return update(x, dim, index, source, **named)


def _multiply_three(*arguments: Any) -> torch.Tensor:
    """Takes three tensors, the axes that each lacks, and the axes to sum over."""
    tensors, lacking, summed = arguments[:3], arguments[3:6], arguments[6]
    axes = range(tensors[0].dim() + len(lacking[0]))
    *terms, result = (
        "".join(ascii_lowercase[axis] for axis in axes if axis not in absent)
        for absent in (*lacking, summed)
    )
    return torch.einsum(f"{','.join(terms)}->{result}", *tensors)


def _unpool(unpool: Rule, x: torch.Tensor, indices: torch.Tensor, size: Any, *rest: Any) -> Any:
    """`unpool` would let an index reach into another plane."""
    positions = torch.arange(math.prod(size), dtype=indices.dtype, device=x.device)
    return unpool(x, positions.index_select(0, indices.flatten()).view_as(indices), size, *rest)
