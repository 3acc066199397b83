"""Records the Python state that a call of a module can reach, to see what it changes and undo that.

Tracing keeps only operations on tensors, so `self.total = self.total + x` would leave no mark.
"""

import dis
import sys
import sysconfig
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from enum import Enum
from functools import lru_cache
from types import CellType, CodeType, FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch

Path = tuple[Any, ...]
"""The keys that lead to a value, such as `("self", "_modules", "norm", "_buffers", "mean")`."""

_MAX_DEPTH = 100
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (int, float, complex, str, bytes, tuple, Enum, np.generic, torch.dtype, torch.device)
_UNNAMED = ("_modules", "_buffers", "_parameters", "__class__")
_CELLS = "__closure__"


class Snapshot:
    """Follows attributes and containers, and in the user's own code also closures and globals."""

    def __init__(self, name: str, root: Any, substitutes: Mapping[Path, Any] | None = None) -> None:
        """Also puts `substitutes` in their places, until `restore`."""
        self.leaves: dict[Path, Any] = {}
        self._substitutes = substitutes or {}
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._visit(root, (name,))

    def find_changes(self, later: "Snapshot") -> list[Path]:
        return [
            path
            for path in self.leaves | later.leaves
            if not _is_same(self.leaves.get(path, self), later.leaves.get(path, self))
        ]

    def restore(self) -> None:
        for holder, items in self._holders.values():
            _store(holder, items)

    def _visit(self, value: Any, path: Path) -> Any:
        value = self._substitutes.get(path, value)
        if id(value) in self._holders:
            return value
        if len(path) > _MAX_DEPTH or (items := _read(value)) is None:
            is_array = isinstance(value, np.ndarray)
            self.leaves[path] = (value.shape, hash(value.tobytes())) if is_array else value
            return value
        self.leaves[path] = type(value)
        if not isinstance(value, tuple):
            self._holders[id(value)] = value, items
        visited = {key: self._visit(item, (*path, key)) for key, item in items.items()}
        return _store(value, visited) if _differ(items, visited) else value


def describe(path: Path) -> str:
    """As in `self.norm.mean`, or the name of a variable."""
    start = max((i + 1 for i, key in enumerate(path[:-1]) if key == _CELLS), default=0)
    keys = [key for key in path[start:] if key not in (*_UNNAMED, _CELLS)]
    return ".".join(map(str, keys))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and bool(a == b))


def _differ(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    return a.keys() != b.keys() or any(a[key] is not b[key] for key in a)


class _Variables:
    """The closure of a function and the globals that it names, as one mutable namespace."""

    def __init__(self, function: FunctionType) -> None:
        code = function.__code__
        self.cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        self.globals = function.__globals__
        self.names = _name_globals(code)

    def read(self) -> dict[str, Any]:
        values = {name: self.globals[name] for name in self.names if name in self.globals}
        for name, cell in self.cells.items():
            with suppress(ValueError):  # It is not assigned yet.
                values[name] = cell.cell_contents
        return values

    def write(self, name: str, value: Any) -> None:
        if isinstance(cell := self.cells.get(name), CellType):
            cell.cell_contents = value
        else:
            self.globals[name] = value


@lru_cache(1024)
def _name_globals(code: CodeType) -> tuple[str, ...]:
    own = (op.argval for op in dis.get_instructions(code) if op.opname.endswith("_GLOBAL"))
    nested = (_name_globals(item) for item in code.co_consts if isinstance(item, CodeType))
    return sum(nested, tuple(own))


def _is_users(value: Any) -> bool:
    """Whether a function or class is neither installed nor Kiln's."""
    name = value.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    is_library = name.partition(".")[0] in (*sys.stdlib_module_names, "kiln")
    return name == "__main__" or not (is_library or file.startswith(_INSTALLED))


def _has_state(value: Any) -> bool:
    """Loggers, locks, graphs and the like are machinery, which tracing itself may change."""
    name = type(value).__module__
    if isinstance(value, torch.nn.Module | SimpleNamespace) or name == "__main__":
        return True
    is_machinery = name.partition(".")[0] in (*sys.stdlib_module_names, "kiln")
    return not (is_machinery or name.startswith(("torch.fx", "torch._")))


def _read(value: Any) -> dict[Any, Any] | None:
    """What `value` holds, or None if it is a leaf."""
    if isinstance(value, dict):
        return dict(value)
    if isinstance(value, list | tuple | deque):
        return dict(enumerate(value))
    if isinstance(value, set):
        return {item: item for item in value}
    if value is None or isinstance(value, (*_PLAIN, torch.Tensor, torch.SymInt, torch.SymFloat)):
        return None
    if isinstance(value, MethodType):
        return {"__self__": value.__self__, "__func__": value.__func__}
    if isinstance(value, FunctionType):
        return {_CELLS: _Variables(value)} if _is_users(value) else {}
    if isinstance(value, _Variables):
        return value.read()
    if isinstance(value, type):
        if not _is_users(value):
            return None
        own = {name: item for name, item in vars(value).items() if not name.startswith("__")}
        return own | {"__bases__": value.__bases__}
    if _has_state(value) and hasattr(value, "__dict__"):
        return {**vars(value), "__class__": type(value)}
    return None


def _store(holder: Any, items: dict[Any, Any]) -> Any:
    """Makes `holder` hold `items`. A tuple is made anew."""
    if isinstance(holder, FunctionType | MethodType):
        return holder
    current = _read(holder) or {}
    if not _differ(current, items):
        return holder
    if isinstance(holder, tuple):
        return getattr(holder, "_make", tuple)(items.values())
    if isinstance(holder, list | deque | set):
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(items.values())
        return holder
    changed = {key: item for key, item in items.items() if current.get(key, holder) is not item}
    added = current.keys() - items.keys()
    if isinstance(holder, _Variables):
        for name, item in changed.items():
            holder.write(name, item)
    elif isinstance(holder, type):
        for name, item in changed.items():
            setattr(holder, name, item)
        for name in added:
            delattr(holder, name)
    else:
        namespace = holder if isinstance(holder, dict) else vars(holder)
        for key in added:
            del namespace[key]
        for key, item in changed.items():
            namespace[key] = item
    return holder
