"""Traces a kernel for one kind of arguments, and wraps it in a model at the `tile` stage.

The model's inputs are the buffers that the kernel only reads, and its outputs those that it writes,
and then its status. A model takes no scalars, so the last inputs are empty tensors whose sizes are
the lengths of the outputs, the grid and the kernel's numbers.

A kernel for another model is not wrapped. Its launch there `updates` the buffers that it writes.
"""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from kiln._errors import Error
from kiln._jit import arithmetic, checks, memory, pointers, types
from kiln._jit.arguments import ONE, Constant, Group, Memory, Number
from kiln._jit.emitter import (
    TASK,
    Buffer,
    Check,
    Emitter,
    Index,
    Place,
    Print,
    compute,
    current,
    emit,
    emitting,
    spell,
)
from kiln._jit.environment import Assumption, assumptions
from kiln._jit.source import Source
from kiln._jit.tensor import Argument, create_constant, from_index, pointer, tensor
from kiln._jit.tracer import Tracer

GRID = ["%grid0", "%grid1", "%grid2"]
SIZES_IN_TENSOR = 32


class Module(NamedTuple):
    text: str
    buffers: list[Buffer]
    tensors: list[Argument]
    checks: list[Check]
    assumptions: list[Assumption]
    prints: list[Print]
    """If there are any, the last buffer is their log."""
    is_flat: bool
    places: list[Place]


class Stored(NamedTuple):
    """A float that a model computes, which is passed as a tensor of one element."""

    memory: Memory
    dtype: types.dtype


class _Binder:
    """Makes the kernel's values from the descriptions of its arguments."""

    def __init__(self, groups: Sequence[int] | None) -> None:
        self.groups = groups
        self.buffers: dict[int, Buffer] = {}
        self.tensors: list[Argument] = []
        self.read_only: list[Argument] = []
        self.numbers: list[str] = []
        self.placements: list[str] = []

    def bind(self, name: str, description: Any) -> Any:
        if isinstance(description, Memory):
            return self._bind_memory(name, description)
        if isinstance(description, Stored):
            value = memory.load(self._bind_memory(name, description.memory), None, None)
            return arithmetic.cast(value, description.dtype)
        if isinstance(description, Constant):
            return description.value
        if isinstance(description, Group):
            items = [self.bind(name, item) for item in description.items]
            kind = description.kind
            return kind(*items) if hasattr(kind, "_fields") else tuple(items)
        return (
            create_constant(1, types.int32)
            if description == ONE
            else self._bind_number(description)
        )

    def _bind_number(self, number: Number) -> Any:
        self.numbers.append(f"%number{len(self.numbers)}")
        bits = compute("subi", -1, self.numbers[-1]) if number.is_negative else self.numbers[-1]
        if number.dtype.is_floating():
            return arithmetic.bitcast(
                from_index(bits, types.get_unsigned(number.dtype)), number.dtype
            )
        return from_index(bits, number.dtype)

    def _bind_memory(self, name: str, description: Memory) -> pointer:
        number, element = len(self.tensors), description.get_type(name)
        group = self.groups[number] if self.groups else number
        if all_memory := current().all_memory:
            buffer = pointers.reinterpret(all_memory, element)
        else:
            buffer = self.buffers.setdefault(group, Buffer(f"%buffer{group}", element))
        if buffer.dtype != element:
            message = f"argument '{name}' overlaps one that is written, and has another type"
            raise pointers.NeedsFlatMemoryError(message)
        start: Index = 0
        if self.groups or all_memory:
            start, length = f"%start{number}", f"%length{number}"
            self.placements += [start, length]
        else:
            length = emit(f"memref.dim {buffer.name}, {spell(0)} : {buffer.type}")
        self.tensors.append(argument := Argument(name, number, buffer, start, length))
        if not description.is_writable:
            self.read_only.append(argument)
        return pointer(argument, from_index(0), from_index(0))


def trace(
    source: Source,
    arguments: dict[str, Any],
    groups: Sequence[int] | None,
    warps: int,
    stages: int,
    is_wrapped: bool = True,
    is_flat: bool = False,
) -> Module:
    """`groups` gives the buffer of each tensor, if some overlap. Their starts and lengths then
    follow the numbers. So they do if the kernel `is_flat`, with one buffer for all of memory."""
    if warps not in (1, 2, 4, 8, 16, 32):
        raise Error(f"num_warps must be a power of two up to 32, not {warps!r}")
    if type(stages) is not int or not 0 <= stages < 2**31:
        raise Error(f"num_stages must be an integer from 0 up, not {stages!r}")
    emitter, binder = Emitter(source.locate(source.tree)), _Binder(groups)
    if is_flat:
        emitter.all_memory = binder.buffers[0] = Buffer("%memory", types.uint8, is_written=True)
    depends: list[Assumption] = []
    token = assumptions.set(depends)
    try:
        with emitting(emitter):
            values = {name: binder.bind(name, x) for name, x in arguments.items()}
            for name, declared in source.scalar_types.items():
                if isinstance(values[name], tensor):
                    values[name] = arithmetic.cast(values[name], declared)
            Tracer(source, values).call()
    finally:
        assumptions.reset(token)
    for argument in binder.read_only:
        if argument.buffer.is_written:
            raise Error(f"the kernel writes to argument '{argument.name}', which is read-only")
    if emitter.log and not is_wrapped:
        raise Error(f"{source.function.__name__} prints, which a kernel within a model cannot")
    buffers = [*binder.buffers.values(), *filter(None, [emitter.log])]
    name = re.sub(r"\W", "_", source.function.__name__, flags=re.ASCII)
    numbers = [*GRID, *binder.numbers, *binder.placements]
    read = [buffer for buffer in buffers if not buffer.is_written]
    written = [buffer for buffer in buffers if buffer.is_written]

    results = [*written, checks.STATUS]
    parameters = [
        *(f"{buffer.name}_old: {buffer.type}" for buffer in ([] if is_wrapped else results)),
        *(_spell_parameter(buffer, binder.tensors) for buffer in read),
        *(f"{number}: index" for number in numbers),
        *(_spell_parameter(buffer, binder.tensors) for buffer in results),
        f"{TASK}: index",
    ]
    here = emitter.place.spell()
    lines = [
        f"func.func @{name}({', '.join(parameters)})"
        f" attributes {{tile.kernel, block.warps = {warps}, tile.stages = {stages}}} {{",
        *emitter.lines,
        "return",
        f"}} {here}",
    ]
    if is_wrapped:
        lines = [
            'module attributes {kiln.stage = "tile"} {',
            *_spell_main(name, read, written, numbers, here),
            "module @kernels {",
            *lines,
            "} }",
        ]
    aliases = [f"{alias} = {place.spell()}" for place, alias in emitter.locations.items()]
    text, places = "\n".join(aliases + lines), [emitter.place, *emitter.locations]
    return Module(
        text, buffers, binder.tensors, emitter.checks, depends, emitter.prints, is_flat, places
    )


def _spell_parameter(buffer: Buffer, tensors: list[Argument]) -> str:
    """The emulator's reports take the buffer's name from its location."""
    names = "/".join(dict.fromkeys(tensor.name for tensor in tensors if tensor.buffer is buffer))
    return f"{buffer.name}: {buffer.type}" + (f' loc("{names}")' if names else "")


def _spell_main(
    name: str, read: list[Buffer], written: list[Buffer], numbers: list[str], here: str
) -> list[str]:
    lengths = [f"{buffer.name}_length" for buffer in written]
    inputs = [f"{buffer.name}: tensor<?x{buffer.dtype.stored}>" for buffer in read]
    host = []
    sizes = lengths + numbers
    for first in range(0, len(sizes), SIZES_IN_TENSOR):
        part = sizes[first : first + SIZES_IN_TENSOR]
        carrier = f"tensor<0x{'?x' * len(part)}i8>"
        inputs.append(f"%sizes{first}: {carrier}")
        for axis, size in enumerate(part, 1):
            host.append(f"{size}_axis = arith.constant {axis} : index")
            host.append(f"{size} = tensor.dim %sizes{first}, {size}_axis : {carrier}")

    operands = ", ".join([buffer.name for buffer in read] + numbers)
    kinds = [f"tensor<?x{buffer.dtype.stored}>" for buffer in read] + ["index"] * len(numbers)
    results = ", ".join(buffer.name for buffer in [*written, checks.STATUS])
    outputs = ", ".join([*(f"tensor<?x{b.dtype.stored}>" for b in written), "tensor<?xi64>"])
    return [
        f"func.func @main({', '.join(inputs)}) -> ({outputs}) {{",
        *host,
        f"%plane = arith.muli {GRID[0]}, {GRID[1]} : index",
        f"%tasks = arith.muli %plane, {GRID[2]} : index",
        "%two = arith.constant 2 : index",
        f"{results} = kiln.launch @kernels::@{name}({operands})"
        f" sizes({', '.join([*lengths, '%two'])}) tasks(%tasks)"
        f" : ({', '.join(kinds)}) -> ({outputs}) {here}",
        f"return {results} : {outputs}",
        "}",
    ]
