"""Tells whether a tensor's elements have changed, as a rule without reading them.

PyTorch's version counter misses writes through `.data` and under `inference_mode`. But a storage
that is marked copy-on-write loses the mark to any write, and with no second owner nothing is
copied. So a storage is hashed only when it has lost its mark, or cannot have one because another
library or process may write to it.
"""

from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import torch
from torch import UntypedStorage

from kiln._torch.tensors import hash_memory

_DIGESTS: WeakKeyDictionary[UntypedStorage, dict[object, object]] = WeakKeyDictionary()
"""For each marked storage, those of its views. It is one table, as all readers share the mark."""
_MAPPINGS: WeakKeyDictionary[UntypedStorage, UntypedStorage | None] = WeakKeyDictionary()
"""The part of a file that each storage was moved from, which another thread may still read."""


def get_fingerprint(tensor: torch.Tensor) -> object:
    """Equal fingerprints mean equal types and elements."""
    storage = tensor.untyped_storage()
    view = (tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset())
    known = _DIGESTS.get(storage, {}) if torch._C._is_cow_tensor(tensor) else {}
    if (fingerprint := known.get(view)) is None:
        _DIGESTS[storage] = known
        _mark(tensor, storage)
        fingerprint = known[view] = tensor.dtype, tensor.shape, _hash(tensor)
    return fingerprint


def _mark(tensor: torch.Tensor, storage: UntypedStorage) -> None:
    # Any owner besides `tensor` and `storage` may be a NumPy array or a DLPack capsule.
    if torch._C._storage_Use_Count(storage._cdata) > 2 or tensor._use_count() > 1:
        return
    if not storage.resizable() and storage not in _MAPPINGS:
        _MAPPINGS[storage] = _move_from_file(storage) if _is_in_file(tensor) else None
    with suppress(RuntimeError):  # PyTorch did not allocate the memory.
        torch._lazy_clone(tensor.detach())


def _is_in_file(tensor: torch.Tensor) -> bool:
    """Whether it lies in a private mapping of a file, where `from_pretrained` leaves weights."""
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        span, access, _, _, inode, *_ = line.split()
        start, end = (int(address, 16) for address in span.split(b"-"))
        if start <= tensor.const_data_ptr() < end:
            return access.endswith(b"p") and inode != b"0"
    return False


def _move_from_file(storage: UntypedStorage) -> UntypedStorage:
    """Gives `storage` memory that can be marked, and returns what it had."""
    other = storage.clone()
    storage._swap_data_ptr_(other)
    return other


def _hash(tensor: torch.Tensor) -> object:
    dense = tensor.detach().contiguous().cpu()
    return hash_memory([dense], [dense.nbytes])
