"""State that no attribute shows, such as a buffer's bytes or the position of an iterator.

What can be saved is compared and put back. An iterator cannot be, so tracing never gets to it.
"""

import pickle
import random
import threading
from array import array
from collections.abc import Callable, Iterator
from copy import copy
from operator import setitem
from types import BuiltinMethodType, MethodWrapperType
from typing import Any, NamedTuple

import numpy as np
from numpy.random import BitGenerator, Generator, RandomState

from kiln._torch.types import UnsupportedError

GLOBAL_GENERATORS = {
    "random": random.seed.__self__,  # type: ignore[attr-defined]
    "numpy.random": np.random.rand.__self__,  # type: ignore[attr-defined]
}
"""The object behind the functions of each module."""


class Saved(NamedTuple):
    digest: object
    put_back: Callable[[], object]


def save(value: Any) -> Saved | None:
    if isinstance(value, np.ndarray):
        elements = value.copy()
        return Saved((value.shape, hash(value.tobytes())), lambda: np.copyto(value, elements))
    if isinstance(value, bytearray | array):
        items = copy(value)
        return Saved(bytes(value), lambda: setitem(value, slice(None), items))
    if isinstance(value, Generator):
        return save(value.bit_generator)
    if isinstance(value, random.SystemRandom):
        return None
    if isinstance(value, random.Random | RandomState | BitGenerator):
        generator: Any = value
        state = generator.__getstate__()
        return Saved(pickle.dumps(state), lambda: generator.__setstate__(state))
    return None


def refuse_change(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"each call changes '{name}', which a compiled model cannot keep; "
        "hold it in a tensor of a fixed shape, pass it in and out, or use torch.compile"
    )


def is_native_iterator(value: Any) -> bool:
    """Or a method of one, such as `count().__next__`."""
    owner = value.__self__ if isinstance(value, BuiltinMethodType | MethodWrapperType) else value
    return isinstance(owner, Iterator) and not (
        hasattr(owner, "__dict__") or hasattr(owner, "__slots__")
    )


class Tripwire:
    """Stands in for a native iterator, and lets only other threads advance it."""

    def __init__(self, iterator: Any, name: str) -> None:
        self._iterator, self._name, self._thread = iterator, name, threading.get_ident()

    def __iter__(self) -> "Tripwire":
        return self

    def __next__(self) -> Any:
        return next(self._get())

    def __call__(self, *args: Any) -> Any:
        return self._get()(*args)

    def send(self, value: Any) -> Any:
        return self._get().send(value)

    def _get(self) -> Any:
        if threading.get_ident() == self._thread:
            raise refuse_change(self._name)
        return self._iterator
