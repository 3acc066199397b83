"""Replaces, while Kiln traces, the decompositions that PyTorch registers as kernels.

Tracing applies those whatever its table says. They unroll recurrent layers, and those of resizing
pick other pixels than eager does.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._dynamo.convert_frame import compile_lock

from kiln._torch.definitions import Definitions

Rule = Callable[..., Any]

OVERRIDES: dict[Any, Rule | None] = {}
"""What takes the place of each operator's decomposition. With None, the operator stays whole."""

_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)


@contextmanager
def overriding(rules: dict[Any, Rule | None] = OVERRIDES) -> Iterator[None]:
    rules = Definitions.current().amend_kernels(rules)
    # The shapes in a branch or loop are found below those kernels, from this table.
    listed = {op: rule for op, rule in rules.items() if rule and op in decomposition_table}
    with compile_lock, patch.dict(decomposition_table, listed):
        saved = {op: op.py_kernels for op in rules}
        try:
            for op, rule in rules.items():
                others = {key: kernel for key, kernel in saved[op].items() if key not in _KEYS}
                set_kernels(op, others | (dict.fromkeys(_KEYS, rule) if rule else {}))
            yield
        finally:
            for op, kernels in saved.items():
                set_kernels(op, kernels)


def set_kernels(op: Any, kernels: dict[Any, Any]) -> None:
    op.py_kernels = kernels
    op._dispatch_cache.clear()
