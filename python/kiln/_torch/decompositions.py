"""Chooses which of PyTorch's decompositions to apply: all that lead to operators Kiln lowers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp import get_decompositions
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.convert_frame import compile_lock
from torch.fx.experimental.symbolic_shapes import sym_eq

from kiln._torch.grid_sampling import sample_grid
from kiln._torch.ops import LOWERINGS
from kiln._torch.ops.resizing import RESIZES
from kiln._torch.types import replace

Rule = Callable[..., Any]

# These are outside PyTorch's default set, which keeps every "core" operator.
_EXTRA = """
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional bucketize dist elu hypot
    linalg_vector_norm log_sigmoid_forward masked_scatter native_batch_norm native_dropout
    reflection_pad1d reflection_pad2d reflection_pad3d repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d round tril_indices triu_indices upsample_bicubic2d
"""


def decompositions() -> dict[Any, Rule]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions([getattr(torch.ops.aten, name) for name in _EXTRA.split()])
    table |= {op.vec: partial(_resize, op.default) for op in RESIZES}
    table[torch.ops.aten.grid_sampler_2d.default] = sample_grid
    for op in (torch.ops.aten.index_add.default, torch.ops.aten.index_copy.default):
        table[op] = partial(_update_rows, table[op])
    return {op: rule for op, rule in table.items() if op not in LOWERINGS}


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


@contextmanager
def whole_resizes() -> Iterator[None]:
    """Sets aside PyTorch's decompositions of resizing, which pick other pixels than eager does.

    They are registered as kernels, so tracing applies them whatever the table says.
    """
    keys = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
    with compile_lock:
        saved = {op: op.py_kernels for resize in RESIZES for op in (resize.default, resize.vec)}
        try:
            for resize in RESIZES:
                kept = {key: rule for key, rule in saved[resize.default].items() if key not in keys}
                _set_kernels(resize.default, kept)
                rules = dict.fromkeys(keys, partial(_resize, resize.default))
                _set_kernels(resize.vec, saved[resize.vec] | rules)
            yield
        finally:
            for op, kernels in saved.items():
                _set_kernels(op, kernels)


def _set_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels = kernels
    op._dispatch_cache.clear()


def _resize(op: Any, x: torch.Tensor, size: Any, *rest: Any) -> Any:
    """Calls the overload that is given both the size and a scale for each dimension."""
    *align_corners, scales = rest
    size = upsample_compute_output_size(x.shape, size, scales)
    return op(x, size, *align_corners, *(scales or ()))
