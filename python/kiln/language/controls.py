"""Control of memory and threads by hand: buffers, asynchronous copies and layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, SupportsIndex

from kiln._jit import arithmetic, layout, types
from kiln._jit.emitter import Buffer, Index, compute, current, emit, spell
from kiln._jit.tensor import get_row_axes, tensor, to_index, to_tensor
from kiln.language import core

_WARP_LANES = 32
_MAX_PENDING = 63


@dataclass(eq=False, repr=False)
class buffer:
    """Memory of one program, for one tensor or a ring of them. It starts with any contents."""

    memory: Buffer
    shape: tuple[int, ...]
    slots: int
    slot: Index | None = None

    def __repr__(self) -> str:
        return f"a buffer of {self.dtype}{list(self.shape)}"

    @property
    def dtype(self) -> types.dtype:
        return self.memory.dtype

    def __getitem__(self, step: Any) -> "buffer":
        """Slot `step`, modulo the number of slots."""
        number = to_tensor(step) if isinstance(types.unwrap(step), int | tensor) else None
        if self.slot is not None or number is None or number.shape or not number.dtype.is_int():
            raise IndexError(f"{self} takes one scalar integer as its slot, not {step!r}")
        if isinstance(slot := to_index(number), int):
            return replace(self, slot=slot % self.slots)
        rest = emit(f"arith.remsi {slot}, {spell(self.slots)} : index")
        positive = compute("addi", rest, self.slots)
        return replace(self, slot=emit(f"arith.remui {positive}, {spell(self.slots)} : index"))

    def load(self) -> tensor:
        like = self._describe()
        return like.like(f"tile.load {self._spell_slot()}")

    def store(self, value: Any) -> None:
        """Converts `value` to the buffer's type, and broadcasts it to its shape."""
        self._write("tile.store", arithmetic.convert(value, self.dtype))

    def _write(self, op: str, value: tensor) -> None:
        fitted = layout.broadcast_to(value, self.shape, get_row_axes(self.shape))
        current().add(f"{op} {fitted.name}, {self._spell_slot()}")

    def _describe(self) -> tensor:
        return tensor("", self.dtype, self.shape, get_row_axes(self.shape))

    def _spell_slot(self) -> str:
        """`%view[slot, 0, 0] : tile`"""
        if self.slot is None and self.slots > 1:
            raise IndexError(f"{self} has {self.slots} slots; choose one, as in buffer[step]")
        like = self._describe()
        rows, columns = like.matrix
        view = emit(
            f"tile.view {self.memory.name} offset 0 "
            f"axes [{self.slots} : {rows * columns}], [{rows} : {columns}], [{columns} : 1] "
            f": {self.memory.type} -> !tile.view<{self.dtype.mlir}>"
        )
        return f"{view}[{self.slot or 0}, 0, 0] : {like.mlir}"


def _allocate(op: str, shape: Sequence[SupportsIndex], dtype: Any, slots: SupportsIndex) -> buffer:
    sizes, element, count = layout.check_shape(shape), types.unwrap(dtype), slots.__index__()
    if not isinstance(element, types.dtype) or element.is_ptr() or element == types.float8e5:
        raise TypeError(f"a buffer holds numbers of a type such as tl.float32, not {element!r}")
    if not sizes or not 1 <= count <= layout.MAX_ELEMENTS // math.prod(sizes):
        raise ValueError(
            f"a buffer needs an axis, a slot and at most {layout.MAX_ELEMENTS} elements in all, "
            f"unlike {count} of {list(sizes)}"
        )
    memory = Buffer("", element)
    memory.name = emit(f"{op} {spell(count * math.prod(sizes))} : {memory.type}")
    return buffer(memory, sizes, count)


def alloc_shared(
    shape: Sequence[SupportsIndex], dtype: types.dtype, slots: SupportsIndex = 1
) -> buffer:
    """In a GPU's shared memory, where `tl.dot` reads it in place."""
    return _allocate("tile.alloc shared", shape, dtype, slots)


def alloc_scratch(
    shape: Sequence[SupportsIndex], dtype: types.dtype, slots: SupportsIndex = 1
) -> buffer:
    """In a GPU's global memory."""
    return _allocate("tile.alloc", shape, dtype, slots)


def copy_async(
    destination: buffer,
    source: Any,
    mask: Any = None,
    other: Any = None,
    *,
    offsets: Sequence[Any] | None = None,
    boundary_check: Sequence[int] = (),
) -> None:
    """Starts to copy what `tl.load` would read, or a descriptor's block at `offsets`."""
    if not isinstance(destination, buffer):
        raise TypeError(
            f"a copy goes to a buffer of tl.alloc_shared or tl.alloc_scratch, not {destination!r}"
        )
    if offsets is None:
        value = core.load(source, mask, other, boundary_check)
    elif mask is None and other is None and hasattr(type(source), "load"):
        value = source.load(offsets)
    else:
        raise TypeError("`offsets` go with a tensor descriptor, which takes no mask")
    if (value.dtype, value.shape) != (destination.dtype, destination.shape):
        raise TypeError(f"cannot copy {value} to {destination}")
    destination._write("tile.store async", value)


def wait_copies(pending: SupportsIndex = 0) -> None:
    """Waits for all of this program's copies but the last `pending`."""
    if not 0 <= (count := pending.__index__()) <= _MAX_PENDING:
        raise ValueError(f"from 0 to {_MAX_PENDING} copies can be pending, not {count}")
    current().add(f"tile.wait {count}")


def with_layout(
    input: tensor,
    elements: Sequence[SupportsIndex],
    lanes: Sequence[SupportsIndex],
    warps: Sequence[SupportsIndex],
) -> tensor:
    """The same tensor. Along each axis, a GPU's thread holds that many `elements` side by side,
    a warp has that many `lanes`, and the program that many `warps`."""
    value = to_tensor(input)
    if len(value.shape) not in (1, 2):
        raise ValueError(f"a layout is for one or two axes, unlike {value}")
    parts = []
    for name, given in {"elements": elements, "lanes": lanes, "warps": warps}.items():
        counts = [count.__index__() for count in given]
        if len(counts) != len(value.shape) or any(
            not 1 <= count <= 1024 or count & (count - 1) for count in counts
        ):
            raise ValueError(
                f"`{name}` needs a power of two up to 1024 for each axis of {value}, not {counts}"
            )
        if name == "lanes" and math.prod(counts) != _WARP_LANES:
            raise ValueError(f"a warp has {_WARP_LANES} lanes, unlike {counts}")
        sides = math.prod(counts[: value.row_axes]), math.prod(counts[value.row_axes :])
        parts.append(f"{name} {list(sides)}")
    return value.like(f"tile.arrange {value.name} {' '.join(parts)} : {value.mlir}")
