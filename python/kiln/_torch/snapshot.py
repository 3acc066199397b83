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
from functools import lru_cache, partial
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch

from kiln._torch.hidden_state import GLOBAL_GENERATORS, Saved, Tripwire, is_native_iterator, save

Path = tuple[Any, ...]
"""The keys that lead to a value, such as `("self", "_modules", "norm", "_buffers", "mean")`."""

_MAX_DEPTH = 100
_INSTALLED = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (int, float, complex, str, bytes, tuple, Enum, np.generic, torch.dtype, torch.device)
_UNNAMED = ("_modules", "_buffers", "_parameters", "__class__", "__dict__")
_MIRRORS = ("_flat_weights", "_flat_weight_refs")
"""Where a recurrent layer lists its parameters, and so their stand-ins while it is traced."""
_CELLS, _IMPORTS = "__closure__", "__imports__"
_CONTAINERS = ("argparse", "collections", "functools", "queue")
"""The standard library's modules whose objects hold the user's values."""
_METHODS = (MethodType, BuiltinMethodType, MethodWrapperType)
_DECORATORS = (staticmethod, classmethod, property)


class Snapshot:
    """Follows attributes and containers, and in the user's own code also closures and globals."""

    def __init__(
        self, roots: Mapping[str, Any], substitutes: Mapping[Path, Any] | None = None
    ) -> None:
        """Until `restore`, any `substitutes` are in their places, and tripwires in iterators'."""
        self.leaves: dict[Path, Any] = {}
        self._substitutes = substitutes
        self._holders: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self._saved: dict[int, tuple[Any, Saved]] = {}
        for name, root in roots.items():
            self._visit(root, (name,))

    def find_changes(self, later: "Snapshot") -> list[Path]:
        return [
            path
            for path in self.leaves | later.leaves
            if not _is_same(self.leaves.get(path, self), later.leaves.get(path, self))
            and not any(key in path for key in _MIRRORS)
        ]

    def restore(self) -> None:
        for holder, items in self._holders.values():
            _store(holder, items)
        for value, saved in self._saved.values():
            if (now := save(value)) and now.digest != saved.digest:
                saved.put_back()

    def _visit(self, value: Any, path: Path) -> Any:
        if self._substitutes is not None:
            value = self._substitutes.get(path, value)
            if is_native_iterator(value):
                value = Tripwire(value, describe(path))
        if id(value) in self._holders or id(value) in self._saved:
            return value
        if saved := save(value):
            self._saved[id(value)], self.leaves[path] = (value, saved), saved.digest
            return value
        if len(path) > _MAX_DEPTH or (items := _read(value)) is None:
            self.leaves[path] = value
            return value
        self.leaves[path] = type(value)
        if not isinstance(value, tuple):
            self._holders[id(value)] = value, items
        visited = {key: self._visit(item, (*path, key)) for key, item in items.items()}
        return _store(value, visited) if _differ(items, visited) else value


def describe(path: Path) -> str:
    """As in `self.norm.mean`, or the name of a variable."""
    scopes = (_CELLS, _IMPORTS)
    start = max((i + 1 for i, key in enumerate(path[:-1]) if key in scopes), default=0)
    keys = [key for key in path[start:] if key not in (*_UNNAMED, *scopes)]
    return ".".join(map(str, keys))


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, _PLAIN) and bool(a == b))


def _differ(a: Mapping[Any, Any], b: Mapping[Any, Any]) -> bool:
    return a.keys() != b.keys() or any(a[key] is not b[key] for key in a)


class _Variables:
    """Some globals of a module and the cells of a closure, as one mutable namespace."""

    def __init__(
        self, globals: dict[str, Any], names: tuple[str, ...], cells: Mapping[str, CellType]
    ) -> None:
        self.globals, self.names, self.cells = globals, names, cells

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
def _find_names(code: CodeType, *opcodes: str) -> tuple[str, ...]:
    """The operands of the instructions whose names end in one of `opcodes`."""
    own = (op.argval for op in dis.get_instructions(code) if op.opname.endswith(opcodes))
    nested = (_find_names(item, *opcodes) for item in code.co_consts if isinstance(item, CodeType))
    return sum(nested, tuple(own))


def _read_function(function: FunctionType) -> dict[str, Any]:
    """With what it uses of other modules, as in `helpers.total` or `np.random.rand()`."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    variables = _Variables(function.__globals__, _find_names(code, "_GLOBAL"), cells)
    members = _find_names(code, "_ATTR", "LOAD_METHOD", "IMPORT_NAME", "IMPORT_FROM")
    modules = [value for value in variables.read().values() if isinstance(value, ModuleType)]
    uses_random = "random" in members or any(m.__name__ in GLOBAL_GENERATORS for m in modules)
    return {
        _CELLS: variables,
        "__dict__": vars(function),
        "__defaults__": function.__defaults__,
        "__kwdefaults__": function.__kwdefaults__,
        _IMPORTS: {m.__name__: _Variables(vars(m), members, {}) for m in modules if _is_users(m)}
        | (GLOBAL_GENERATORS if uses_random else {}),
    }


def read_variables(function: FunctionType) -> dict[str, Any]:
    """What a function reads from its closure and its globals."""
    variables: _Variables = _read_function(function)[_CELLS]
    return variables.read()


def _find_slots(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base in (partial, *_DECORATORS)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType) and not name.endswith("offset__")
    }


def _is_users(value: Any) -> bool:
    """Whether a function, class or module is neither installed nor Kiln's."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return name == "__main__" or not (_is_standard(name) or file.startswith(_INSTALLED))


def _is_standard(module: str) -> bool:
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package == "kiln"


def _has_state(value: Any) -> bool:
    """Loggers, locks, graphs and the like are machinery, which tracing itself may change."""
    name = type(value).__module__
    if isinstance(value, (torch.nn.Module, SimpleNamespace, *_DECORATORS)):
        return True
    is_machinery = _is_standard(name) or name.startswith(("torch.fx", "torch._"))
    return name in ("__main__", *_CONTAINERS) or not is_machinery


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
    if isinstance(value, _METHODS):
        return {"__self__": value.__self__, "__func__": getattr(value, "__func__", None)}
    if isinstance(value, FunctionType):
        return _read_function(value) if _is_users(value) else {}
    if isinstance(value, _Variables):
        return value.read()
    if isinstance(value, type):
        if not _is_users(value):
            return None
        own = {
            name: item
            for name, item in vars(value).items()
            if not name.startswith("__") or (isinstance(item, FunctionType) and name != "__init__")
        }
        return own | {"__bases__": value.__bases__}
    if not _has_state(value):
        return None
    slots = _find_slots(type(value))
    if not (slots or hasattr(value, "__dict__")):
        return None
    items = dict(getattr(value, "__dict__", {}))
    for name, slot in slots.items():
        with suppress(AttributeError):  # It is not assigned yet.
            items[name] = slot.__get__(value)
    return items | {"__class__": type(value)}


def _store(holder: Any, items: dict[Any, Any]) -> Any:
    """Makes `holder` hold `items`. A tuple is made anew."""
    if isinstance(holder, FunctionType) and items:
        if holder.__defaults__ is not items["__defaults__"]:
            holder.__defaults__ = items["__defaults__"]
        return holder
    if isinstance(holder, _METHODS):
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
    elif isinstance(holder, partial) and "args" in changed:
        holder.__setstate__((holder.func, changed["args"], holder.keywords, vars(holder)))  # type: ignore[attr-defined]
    else:
        slots = {} if isinstance(holder, dict) else _find_slots(type(holder))
        namespace = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
        for key in added:
            if key in slots:
                slots[key].__delete__(holder)
            else:
                del namespace[key]
        for key, item in changed.items():
            if key in slots:
                slots[key].__set__(holder, item)
            else:
                namespace[key] = item
    return holder
