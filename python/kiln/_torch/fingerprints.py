"""Tells whether a tensor's elements have changed, as a rule without reading them.

PyTorch's version counter misses writes through `.data` and under `inference_mode`. But a storage
that is marked copy-on-write loses the mark to any write, and with no second owner nothing is
copied. So a storage is hashed only when it has lost its mark, or can be written to from outside
PyTorch, as those shared with NumPy, a file or another process can.
"""

import ctypes
from contextlib import suppress
from weakref import WeakKeyDictionary

import numpy as np
import torch

_DIGESTS: WeakKeyDictionary[torch.UntypedStorage, dict[object, object]] = WeakKeyDictionary()
"""For each marked storage, those of its views. It is one table, as all readers share the mark."""


def get_fingerprint(tensor: torch.Tensor) -> object:
    """Equal fingerprints mean equal types and elements."""
    storage, type = tensor.untyped_storage(), (tensor.dtype, tensor.shape, tensor.is_neg())
    view = (*type, tensor.stride(), tensor.storage_offset())
    known = _DIGESTS.get(storage, {}) if _is_marked(tensor) else {}
    if view not in known:
        _DIGESTS[storage] = known
        _mark(tensor)
        known[view] = _hash(tensor)
    return type, known[view]


def _is_marked(tensor: torch.Tensor) -> bool:
    return bool(torch._C._is_cow_tensor(tensor) and tensor.untyped_storage().resizable())


def _mark(tensor: torch.Tensor) -> None:
    if tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # PyTorch did not allocate the memory.
            torch._lazy_clone(tensor.detach())


def _hash(tensor: torch.Tensor) -> object:
    from kiln import _compiler

    dense = tensor.detach().contiguous().cpu()
    if not dense.nbytes:
        return None
    # Any other way to the elements counts as a write.
    memory = (ctypes.c_uint8 * dense.nbytes).from_address(dense.const_data_ptr())
    return _compiler.hash(np.frombuffer(memory, np.uint8))
