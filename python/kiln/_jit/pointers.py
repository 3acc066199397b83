"""Pointers that take another type, that come from integers, or that have several arguments."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from kiln._errors import Error
from kiln._jit import arithmetic, checks, types
from kiln._jit.emitter import Buffer, at_entry, compute, current, emit
from kiln._jit.tensor import Argument, create_constant, from_index, pointer, tensor

ORIGIN = 2**16
"""The address at which the one buffer of a flat kernel starts. No tensor lies below it."""
_END = 2**57


class NeedsFlatMemoryError(Error):
    """The kernel must be traced again, with all of the process's memory as its one buffer."""


def reinterpret(buffer: Buffer, element: types.dtype) -> Buffer:
    source = buffer.source or buffer
    result = Buffer("", element, source=source)
    result.name = emit(f"tile.reinterpret {source.name} : {source.type} to {result.type}")
    return result


def _retype(argument: Argument, element: types.dtype) -> Argument:
    """The whole elements of that type within the same bytes."""
    known: dict[types.dtype, Argument] = current().retyped.setdefault(
        argument.number, {argument.buffer.dtype: argument}
    )
    if element not in known:
        first = next(iter(known.values()))
        old, new = first.buffer.dtype.itemsize, element.itemsize
        with at_entry():
            start = compute("ceildivsi", compute("muli", first.start, old), new)
            end = compute("muli", compute("addi", first.start, first.length), old)
            length = compute("subi", compute("shrsi", end, new.bit_length() - 1), start)
            buffer = replace(reinterpret(first.buffer, element), owner=first.buffer)
            known[element] = first._replace(
                buffer=buffer, start=start, length=compute("maxsi", length, 0)
            )
    return known[element]


def _count_bytes(address: pointer) -> Any:
    """From the start of its buffer."""
    first = arithmetic.binary("add", address.base, from_index(address.argument.start))
    return arithmetic.binary("add", first, address.offsets) * address.dtype.element_ty.itemsize


def _locate(argument: Argument, bytes: Any) -> pointer:
    size = argument.buffer.dtype.itemsize
    if size > 1:
        message = f"a pointer to {argument.buffer.dtype} must be a multiple of {size} bytes"
        checks.require((bytes & (size - 1)) == 0, message)
    origin = pointer(argument, from_index(0), from_index(0))
    result: pointer = origin + (bytes >> (size.bit_length() - 1)) - from_index(argument.start)
    return result


def _get_all_memory() -> Argument:
    if memory := current().all_memory:
        return Argument("", -1, memory, 0, _END)
    message = "pointers and integers become each other only in a launch on a CPU, outside any model"
    raise NeedsFlatMemoryError(str(current().place.blame(message)))


def cast(value: pointer | tensor, to: types.dtype) -> pointer | tensor:
    """Where either is a pointer."""
    if value.dtype == to:
        return value
    if isinstance(value, pointer) and value.choice is not None:
        (_, result), *others = ((chosen, cast(one, to)) for chosen, one in split(value))
        for chosen, other in others:
            result = select(chosen, other, result)
        return result
    if isinstance(value, pointer) and isinstance(to, types.pointer_type):
        argument = _retype(value.argument, to.element_ty)
        if to.element_ty.itemsize == value.dtype.element_ty.itemsize:
            return replace(value, argument=argument)
        return _locate(argument, _count_bytes(value))
    number = to if isinstance(value, pointer) else value.dtype
    if number not in (types.int64, types.uint64):
        raise TypeError(f"{value.dtype} cannot become {to}; an address is an integer of 64 bits")
    memory = _get_all_memory()
    if isinstance(value, pointer):
        return arithmetic.cast(_count_bytes(value) + ORIGIN, to)
    assert isinstance(to, types.pointer_type)
    return _locate(_retype(memory, to.element_ty), arithmetic.cast(value, types.index) - ORIGIN)


def get_choice(address: pointer) -> tensor:
    if address.choice is not None:
        return address.choice
    return create_constant(address.argument.number, types.int32)


def join_targets(first: tuple[Argument, ...], second: tuple[Argument, ...]) -> tuple[Argument, ...]:
    if (one := first[0].buffer.dtype) != (other := second[0].buffer.dtype):
        raise TypeError(f"one value cannot point to both {one} and {other}")
    return tuple(dict.fromkeys(first + second))


def select(condition: Any, on_true: Any, on_false: Any) -> Any:
    """`where`, for numbers or pointers."""
    if not (isinstance(on_true, pointer) and isinstance(on_false, pointer)):
        return arithmetic.where(condition, on_true, on_false)
    first, *others = join_targets(on_true.targets, on_false.targets)
    choice = (
        arithmetic.where(condition, get_choice(on_true), get_choice(on_false)) if others else None
    )
    offsets = arithmetic.where(condition, *map(arithmetic.get_offsets, (on_true, on_false)))
    result: pointer = pointer(first, from_index(0), from_index(0), tuple(others), choice) + offsets
    return result


def split(address: pointer) -> Iterator[tuple[tensor, pointer]]:
    """The same offsets into each of its arguments, and where that is the chosen one."""
    for argument in address.targets:
        is_chosen = arithmetic.compare("eq", address.choice, argument.number)
        yield is_chosen, pointer(argument, address.base, address.offsets)
