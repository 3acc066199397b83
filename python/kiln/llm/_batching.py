"""Shares the runtime's generator among any number of callers, whose sequences then run together."""

import math
import operator
import secrets
import threading
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, NamedTuple

from kiln import _runtime
from kiln._errors import Error


def check_count(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and 0 < int(value) < 2**63):
        raise Error(f"{name} must be a positive integer, not {value!r}")


@dataclass(frozen=True)
class Limits:
    cache_tokens: int | None
    step_tokens: int | None
    max_sequences: int | None

    def __post_init__(self) -> None:
        for field in fields(self):
            check_count(field.name, getattr(self, field.name))


@dataclass(frozen=True)
class Sampling:
    """How a sequence is continued. `LanguageModel.generate_ids` explains each field."""

    max_new_tokens: int
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None
    stop_tokens: Iterable[int] = ()
    ignore_eos: bool = False

    def __post_init__(self) -> None:
        check_count("max_new_tokens", self.max_new_tokens or 0)
        check_count("top_k", self.top_k)
        if not (isinstance(self.temperature, Real) and 0 <= self.temperature < math.inf):
            raise Error(f"temperature must be a number from 0, not {self.temperature!r}")
        if self.top_p is not None and not (isinstance(self.top_p, Real) and 0 < self.top_p <= 1):
            raise Error(f"top_p must be above 0 and at most 1, not {self.top_p!r}")
        if not isinstance(self.seed, Integral | None):
            raise Error(f"seed must be an integer, not {self.seed!r}")


class Status(NamedTuple):
    """A model's limits, and what it is doing. `waiting` counts those `sequences` with no room."""

    vocabulary: int
    context_length: int
    block_tokens: int
    blocks: int
    blocks_in_use: int
    sequences: int
    waiting: int


class Event(NamedTuple):
    token: int
    log_probability: float
    is_last: bool


class Batcher:
    """Whoever needs a token runs the next step, which also leaves tokens for the others."""

    def __init__(self, generator: _runtime.Generator) -> None:
        self._generator = generator
        self._lock = threading.Lock()
        self._inboxes: dict[int, deque[tuple[int, float, bool]]] = {}
        # The garbage collector may abandon a sequence at any time, even under the lock.
        self._abandoned: deque[int] = deque()

    def status(self) -> Status:
        with self._lock:
            self._drop_abandoned()
            return Status(*self._generator.info())

    def submit(
        self, prompt: Iterable[int], sampling: Sampling, *, offset: int = 0, score: bool = False
    ) -> "Sequence":
        """`offset` is added to the seed."""
        seed = secrets.randbits(64) if sampling.seed is None else int(sampling.seed) + offset
        tokens = self._as_tokens("a prompt", prompt)
        stop_tokens = self._as_tokens("stop_tokens", sampling.stop_tokens)
        with self._lock:
            number = self._generator.submit(
                tokens,
                int(sampling.max_new_tokens),
                float(sampling.temperature),
                int(sampling.top_k or 0),
                float(sampling.top_p or 0),
                seed % 2**64,
                stop_tokens,
                bool(sampling.ignore_eos),
                score,
            )
            self._inboxes[number] = deque()
            return Sequence(self, number)

    def receive(self, number: int) -> Event:
        while not self._inboxes[number]:
            with self._lock:
                self._drop_abandoned()
                if not self._inboxes[number]:
                    self._generator.step(self._inboxes)
        return Event(*self._inboxes[number].popleft())

    def abandon(self, number: int) -> None:
        self._abandoned.append(number)

    def _drop_abandoned(self) -> None:
        while self._abandoned:
            number = self._abandoned.popleft()
            self._generator.cancel(number)
            del self._inboxes[number]

    def _as_tokens(self, name: str, values: Any) -> list[int]:
        try:
            if isinstance(values, str | bytes):
                raise TypeError
            tokens = [operator.index(value) for value in values]
        except TypeError:
            raise Error(f"{name} must be a list of integers, not {values!r:.60}") from None
        # The runtime checks the rest, but could not be told of these.
        if huge := [token for token in tokens if abs(token) >= 2**63]:
            limit = self.status().vocabulary
            raise Error(f"token {huge[0]} is out of range: the vocabulary has {limit} tokens")
        return tokens


class Sequence(Iterator[Event]):
    """The events of one submitted prompt. Closing or dropping it frees its blocks."""

    def __init__(self, batcher: Batcher, number: int) -> None:
        self._batcher, self._number = batcher, number
        self.close = weakref.finalize(self, batcher.abandon, number)

    def __next__(self) -> Event:
        if not self.close.alive:
            raise StopIteration
        event = self._batcher.receive(self._number)
        if event.is_last:
            self.close()
        if event.token < 0:
            raise Error(
                "the model's logits are not finite; with an f16 cache, try cache_dtype='f32'"
            )
        return event
