"""Collects the MLIR text of the kernel that is being traced, and folds arithmetic on indices."""

import operator
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from kiln._errors import Error
from kiln._jit.types import dtype

Index = int | str
"""A constant, or the name of a value of type `index`."""

TASK = "%task"


class Place(NamedTuple):
    """A line of a kernel's source."""

    file: str
    line: int
    text: str

    def blame(self, message: str) -> Error:
        return Error(f"{self.file}:{self.line}: error: {message}\n    {self.text.strip()}")

    def spell(self) -> str:
        escaped = "".join(f"\\{byte:02X}" for byte in self.file.encode(errors="surrogateescape"))
        return f'loc("{escaped}":{self.line}:1)'


@dataclass(eq=False)
class Buffer:
    """The memory behind one pointer argument, or several that overlap."""

    name: str
    dtype: dtype
    is_written: bool = False
    source: "Buffer | None" = None
    """The parameter of the kernel, if this is that as another type."""
    owner: "Buffer | None" = None
    """That of the argument, if this is a cast of its pointer."""

    def mark_written(self) -> None:
        for buffer in filter(None, (self, self.owner, self.source)):
            buffer.is_written = True

    @property
    def type(self) -> str:
        return f"memref<?x{self.dtype.stored}>"


class Check(NamedTuple):
    """Something that can fail when the kernel runs."""

    place: Place
    message: str
    argument: int | None = None
    """Which of the launch's tensors an access has left."""
    is_assertion: bool = False
    """Only these are checked on a GPU."""


class Print(NamedTuple):
    label: str
    dtype: dtype | None
    shape: tuple[int, ...]
    is_hex: bool


@dataclass
class Emitter:
    place: Place
    lines: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    locations: dict[Place, str] = field(default_factory=dict)
    values: int = 0
    scalars: ChainMap[str, str] = field(default_factory=ChainMap)
    """The result of each op on scalars that is in scope, so that equal extents are one value."""
    is_elementwise: bool = False
    """Whether tensors stand for scalars, as they do in the function that a reduction is given."""
    retyped: dict[int, dict[dtype, Any]] = field(default_factory=dict)
    """Each argument whose pointer is cast, in its own type and then in the others."""
    all_memory: Buffer | None = None
    """The one buffer of a flat kernel."""
    log: Buffer | None = None
    prints: list[Print] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.entry = self.lines

    def name(self) -> str:
        self.values += 1
        return f"%v{self.values}"

    def add(self, op: str) -> None:
        location = self.locations.setdefault(self.place, f"#line{len(self.locations)}")
        self.lines.append(f"{op} loc({location})")


_current: ContextVar[Emitter] = ContextVar("emitter")


@contextmanager
def emitting(emitter: Emitter) -> Iterator[None]:
    token = _current.set(emitter)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Emitter:
    if emitter := _current.get(None):
        return emitter
    raise Error("this works only inside a kernel; launch one as kernel[grid](...)")


def emit(op: str) -> str:
    """Adds an op with one result, and returns its name."""
    emitter = current()
    if op in emitter.scalars:
        return emitter.scalars[op]
    name = emitter.name()
    emitter.add(f"{name} = {op}")
    if op.startswith("arith.") and "tensor<" not in op:
        emitter.scalars[op] = name
    return name


def emit_many(count: int, op: str) -> list[str]:
    emitter = current()
    names = [emitter.name() for _ in range(count)]
    emitter.add(f"{', '.join(names)} = {op}" if names else op)
    return names


@contextmanager
def block(lines: list[str] | None = None) -> Iterator[list[str]]:
    """Sends ops to a list of their own, which may be an earlier one."""
    emitter = current()
    outer, emitter.lines = emitter.lines, [] if lines is None else lines
    emitter.scalars = emitter.scalars.new_child()
    try:
        yield emitter.lines
    finally:
        emitter.lines, emitter.scalars = outer, emitter.scalars.parents


@contextmanager
def at_entry() -> Iterator[None]:
    """Sends ops to the kernel's own block, so that all that follows can use them."""
    emitter = current()
    scalars, emitter.scalars = emitter.scalars, ChainMap()
    with block(emitter.entry):
        yield
    emitter.scalars = scalars


def region(lines: Sequence[str]) -> str:
    return "\n".join(["{", *lines, "}"])


def spell(value: Index) -> str:
    return value if isinstance(value, str) else emit(f"arith.constant {value} : index")


_FOLDS: dict[str, Callable[[int, int], int]] = {
    "addi": operator.add,
    "subi": operator.sub,
    "muli": operator.mul,
    "shrsi": operator.rshift,
    "minsi": min,
    "maxsi": max,
    "ceildivsi": lambda x, y: -(-x // y),
}


def compute(op: str, lhs: Index, rhs: Index) -> Index:
    if isinstance(lhs, int) and isinstance(rhs, int):
        folded = _FOLDS[op](lhs, rhs)
        return (folded + 2**63) % 2**64 - 2**63
    if op == "muli" and 0 in (lhs, rhs):
        return 0
    if (op, rhs) in {("addi", 0), ("subi", 0), ("muli", 1), ("ceildivsi", 1)}:
        return lhs
    if (op, lhs) in {("addi", 0), ("muli", 1)}:
        return rhs
    return emit(f"arith.{op} {spell(lhs)}, {spell(rhs)} : index")


def compare(predicate: str, lhs: Index, rhs: Index) -> str:
    return emit(f"arith.cmpi {predicate}, {spell(lhs)}, {spell(rhs)} : index")


def both(lhs: str | None, rhs: str | None) -> str | None:
    """None is a condition that always holds."""
    return emit(f"arith.andi {lhs}, {rhs} : i1") if lhs and rhs else lhs or rhs
