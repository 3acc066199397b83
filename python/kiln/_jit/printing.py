"""`device_print`. Programs append to a log, which the launch prints once they have ended.

The log's first word counts the others. A record is the number of its `Print`, the task, and the
elements.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from kiln._jit import arithmetic, layout, memory, types
from kiln._jit.affine import Affine
from kiln._jit.emitter import TASK, Buffer, Print, current
from kiln._jit.tensor import Argument, from_index, pointer, tensor, to_tensor

LOG_WORDS = 2**20


def device_print(prefix: Any = "", *values: Any, hex: bool = False) -> None:
    """Prints each element of each value, with its program and its index."""
    if not isinstance(prefix, str):
        prefix, values = "", (prefix, *values)
    if not values:
        return _record(prefix, None)
    if prefix := prefix.rstrip(": "):
        prefix += ": "
    for number, value in enumerate(values):
        label = prefix + f"(operand {number}) " * (len(values) > 1)
        if isinstance(value, pointer):
            label += f"{value.argument.name} + " * (value.choice is None)
            value = arithmetic.cast(arithmetic.get_offsets(value), types.int64)
        _record(label, to_tensor(value), hex)
    return None


def _record(label: str, value: tensor | None, is_hex: bool = False) -> None:
    emitter = current()
    log = emitter.log = emitter.log or Buffer("%log", types.int64)
    start = pointer(Argument("", -1, log, 0, LOG_WORDS), from_index(0), from_index(0))
    size = 2 + (0 if value is None else value.numel)
    place = memory.update(("", "addi", "addi"), start, size, None) + 1
    fits = place + size <= LOG_WORDS
    memory.store(start + place, len(emitter.prints) + 1, fits)
    memory.store(start + place + 1, from_index(TASK, types.int64), fits)
    if value is None:
        return emitter.prints.append(Print(label, None, (), False))
    emitter.prints.append(Print(label, value.dtype, value.shape, is_hex))
    if is_hex:
        value = arithmetic.bitcast(value, types.get_unsigned(value.dtype))
    elif value.dtype.is_floating():
        value = arithmetic.bitcast(arithmetic.cast(value, types.float64), types.int64)
    steps = Affine(0, layout.get_dense_strides(value.shape))
    offsets = layout.generate(steps, types.int32, value.shape, value.row_axes) if value.shape else 0
    return memory.store(start + place + 2 + offsets, value, fits)


def _spell(words: Any, element: types.dtype, is_hex: bool) -> list[str]:
    if is_hex:
        return [f"0x{word:0{2 * element.itemsize}x}" for word in words.view(np.uint64)]
    if element.is_floating():
        return list(map(str, words.view(np.float64).astype("f8" if element.is_fp64() else "f4")))
    return list(map(str, words.view(np.uint64) if element.is_int_unsigned() else words))


def read_log(log: Any, prints: Sequence[Print], grid: Sequence[int]) -> Iterator[str]:
    """Its lines, by program."""
    records, place = [], 1
    while place < LOG_WORDS and log[place]:
        entry = prints[log[place] - 1]
        end = place + 2 + (math.prod(entry.shape) if entry.dtype else 0)
        records.append((int(log[place + 1]), entry, log[place + 2 : end]))
        place = end
    for task, (label, element, shape, is_hex), words in sorted(records, key=lambda x: x[0]):
        program = (
            f"pid ({task % grid[0]}, {task // grid[0] % grid[1]}, {task // grid[0] // grid[1]})"
        )
        if element is None:
            yield f"{program} {label}"
            continue
        for index, text in zip(np.ndindex(shape), _spell(words, element, is_hex), strict=True):
            digits = (f"{i:{len(str(size - 1))}}" for i, size in zip(index, shape, strict=True))
            yield f"{program} idx ({', '.join(digits)}) {label}{text}"
    if place <= log[0]:
        yield f"(the rest is left out: a launch prints at most {LOG_WORDS} numbers)"
