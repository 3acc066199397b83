"""What a kernel reads from outside itself, and tests that it is unchanged."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np

from kiln._jit import types
from kiln._jit.source import Source
from kiln._jit.tensor import Value

Assumption = Callable[[], bool]

assumptions: ContextVar[list[Assumption]] = ContextVar("assumptions")
"""What the code of the present kernel depends on."""

_FIXED = (Value, tuple, list, str, int, float, types.dtype)
"""What has no attribute that the user may set."""


def _spell(value: Any) -> object:
    """All that code can take from `value`, if that is not read by attributes."""
    value = types.unwrap(value)
    if isinstance(value, np.ndarray):
        return value.tobytes()
    plain = (int, float, str, tuple, list, Mapping, np.generic, types.dtype, type(None))
    return repr(value) if isinstance(value, plain) else None


def _holds(read: Callable[[], Any], value: Any) -> bool:
    return read() is value


def _reads_alike(read: Callable[[], Any], spelling: object) -> bool:
    return _spell(read()) == spelling


def _watch(read: Callable[[], Any]) -> None:
    value = read()
    if (spelling := _spell(value)) is not None:
        assumptions.get().append(partial(_reads_alike, read, spelling))
    elif read() is value:  # A bound method is new each time.
        assumptions.get().append(partial(_holds, read, value))


def read_attribute(owner: Any, name: str) -> Any:
    is_own = isinstance(owner, ModuleType) and owner.__name__.startswith(("kiln", "triton"))
    value = getattr(owner, name)
    if not is_own and not isinstance(owner, _FIXED):
        _watch(partial(getattr, owner, name, None))
    return value


def capture(source: Source) -> dict[str, Any]:
    """The names from outside the function, with their present values."""
    function, found = source.function, {}
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    for name in source.names - {*function.__code__.co_varnames}:
        if name in cells:
            read: Callable[[], Any] = partial(getattr, cells[name], "cell_contents")
        elif name in function.__globals__:
            read = partial(function.__globals__.get, name)
        else:
            continue
        _watch(read)
        found[name] = types.unwrap(read())
    return found
