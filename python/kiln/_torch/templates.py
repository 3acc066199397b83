"""What a graph cannot hold of a kernel's arguments. It stays here, and the graph has its key.

A template spells each argument as a key, as one of the three marks, or as a tuple of the key of a
type and then the templates of its parts.
"""

import uuid
from collections.abc import Callable, Iterable
from typing import Any

import torch

from kiln._torch.types import UnsupportedError

TENSOR, INTEGER, FLOAT = "tensor", "integer", "float"
"""A dynamic float comes as a tensor of rank 0."""

_keys: dict[Any, str] = {}
_values: dict[str, Any] = {}


@torch.compiler.assume_constant_result
def keep(value: Any) -> str:
    """Equal constants get one key, as does one object."""
    is_plain = isinstance(value, int | float | str | tuple)
    identity = (type(value), repr(value)) if is_plain else id(value)
    key = _keys.setdefault(identity, uuid.uuid4().hex)
    _values.setdefault(key, value)
    return key


def find(key: str) -> Any:
    if key not in _values:
        raise UnsupportedError("the program launches a kernel of another process; export it again")
    return _values[key]


def fill(
    templates: tuple[Any, ...],
    keywords: tuple[str, ...],
    tensors: Iterable[Any],
    integers: Iterable[Any],
    read_float: Callable[[Any], Any] = float,
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and the named arguments. The last templates are those of `keywords`."""
    tensor, integer = iter(tensors).__next__, iter(integers).__next__
    marks: dict[str, Callable[[], Any]] = {
        TENSOR: tensor,
        INTEGER: integer,
        FLOAT: lambda: read_float(tensor()),
    }

    def build(template: Any) -> Any:
        if isinstance(template, str):
            return marks[template]() if template in marks else find(template)
        kind, parts = find(template[0]), list(map(build, template[1:]))
        return tuple(parts) if kind is tuple else kind(*parts)

    values = list(map(build, templates))
    count = len(values) - len(keywords)
    return tuple(values[:count]), dict(zip(keywords, values[count:], strict=True))
