"""Chooses which of PyTorch's decompositions to apply: all that lead to operators Kiln lowers."""

from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import get_decompositions

from kiln._torch.ops import LOWERINGS

# These are outside PyTorch's default set, which keeps every "core" operator.
_EXTRA = """
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d bucketize diagonal_scatter dist elu grid_sampler_2d hypot
    linalg_vector_norm log_sigmoid_forward masked_scatter native_batch_norm native_dropout
    reflection_pad1d reflection_pad2d reflection_pad3d repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d round tril_indices triu_indices upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""


def decompositions() -> dict[Any, Callable[..., Any]]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRA.split()])
    return {op: rule for op, rule in table.items() if op not in LOWERINGS}
