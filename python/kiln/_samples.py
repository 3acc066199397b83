"""Reads the sample inputs that compiling, checking, profiling and tuning take."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

from kiln._inputs import Input, as_input


def read_inputs(values: Mapping[str, Any]) -> list[Input]:
    """Takes PyTorch's tensors too, on any device."""
    read: Callable[[str, Any], Input] = as_input
    if "torch" in sys.modules:
        from kiln._torch.tensors import as_plain_input as read
    return [read(name, value) for name, value in values.items()]
