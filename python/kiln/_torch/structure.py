"""Takes the tensors out of nested arguments and results, and puts others in their places."""

import copy
from collections.abc import Iterator
from enum import Enum
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kiln._torch.types import SYMBOLIC

Kinds = tuple[type, ...]
LEAVES: Kinds = (torch.Tensor, *SYMBOLIC)


class Structure:
    """The containers and constants of a value, without its tensors and symbolic numbers.

    An object that PyTorch cannot flatten, such as the key-value cache of a `transformers` model,
    is taken apart by its attributes.
    """

    def __init__(
        self, value: Any, leaves: dict[str, Any], path: str = "", kinds: Kinds = LEAVES
    ) -> None:
        """Adds each item of these `kinds` to `leaves`, under a name such as `path.hidden.0`."""
        items, self._spec = pytree.tree_flatten_with_path(value)
        self._parts: list[Any] = []
        self.names: list[str | None] = []
        """For each item of the flattened value, its name in `leaves` if it has one."""
        for keys, item in items:
            name = ".".join(filter(None, [path, *map(_key_name, keys)]))
            if isinstance(item, kinds):
                while name in leaves:
                    name += "_"
                leaves[name] = item
                self._parts.append(None)
            else:
                self._parts.append(_Object.take_apart(item, leaves, name, kinds))
            self.names.append(name if isinstance(item, kinds) else None)

    def build(self, leaves: Iterator[Any]) -> Any:
        items = [
            next(leaves) if name is not None else part.build(leaves) if _is_object(part) else part
            for name, part in zip(self.names, self._parts, strict=True)
        ]
        return pytree.tree_unflatten(items, self._spec)

    def match(self, value: Any) -> list[Any] | None:
        """The leaves of `value`, or None if its containers or constants are not these."""
        if self._spec.is_leaf():
            items = [value]
        else:
            try:
                items = self._spec.flatten_up_to(value)
            except ValueError:
                return None
        leaves = []
        for item, name, part in zip(items, self.names, self._parts, strict=True):
            if name is not None:
                leaves.append(item)
            elif _is_object(part):
                if (inner := part.match(item)) is None:
                    return None
                leaves += inner
            elif isinstance(item, torch.Tensor) or item != part:
                return None
        return leaves

    @property
    def is_constant(self) -> bool:
        return all(name is None for name in self.names) and not any(map(_is_object, self._parts))


class _Object:
    def __init__(self, value: Any, attributes: Structure) -> None:
        self._shell = copy.copy(value)
        vars(self._shell).clear()
        self._attributes = attributes

    @staticmethod
    def take_apart(value: Any, leaves: dict[str, Any], path: str, kinds: Kinds) -> Any:
        """Returns `value` itself if it holds no tensors."""
        if callable(value) or isinstance(value, Enum) or not hasattr(value, "__dict__"):
            return value
        attributes = Structure(dict(vars(value)), leaves, path, kinds)
        return value if attributes.is_constant else _Object(value, attributes)

    def build(self, leaves: Iterator[Any]) -> Any:
        value = copy.copy(self._shell)
        vars(value).update(self._attributes.build(leaves))
        return value

    def match(self, value: Any) -> list[Any] | None:
        is_same_type = type(value) is type(self._shell)
        return self._attributes.match(dict(vars(value))) if is_same_type else None


def _is_object(part: Any) -> bool:
    return isinstance(part, _Object)


def _key_name(key: Any) -> str:
    return str(next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name)))
