"""Gives a tensor another shape, or its elements other places.

A broadcast or a transposition of a matrix is one op, and affine integers are computed afresh.
Anything else goes through private memory, which a view can read in any order.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import SupportsIndex

from kiln._jit import types
from kiln._jit.affine import Affine, Bounds, Shape
from kiln._jit.emitter import Buffer, Index, current, emit, spell
from kiln._jit.tensor import create_constant, get_row_axes, spell_type, tensor

MAX_ELEMENTS = 2**20


def check_shape(shape: Sequence[SupportsIndex]) -> Shape:
    sizes = tuple(types.unwrap(size).__index__() for size in shape)
    if any(size < 1 or size & (size - 1) for size in sizes) or math.prod(sizes) > MAX_ELEMENTS:
        raise ValueError(
            f"a tensor's sizes must be powers of two, with at most {MAX_ELEMENTS} elements in all, "
            f"unlike {list(sizes)}"
        )
    return sizes


def get_dense_strides(shape: Shape) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(shape))


def create_view(buffer: Buffer, place: Affine, shape: Shape, row_axes: int) -> str:
    modes = [f"{size} : {stride}" for size, stride in zip(shape, place.strides, strict=True)]
    axes = f"[{', '.join(modes[:row_axes])}], [{', '.join(modes[row_axes:])}]"
    return emit(
        f"tile.view {buffer.name} offset {place.base} axes {axes} "
        f": {buffer.type} -> !tile.view<{buffer.dtype.mlir}>"
    )


def allocate(like: tensor) -> Buffer:
    buffer = Buffer("", like.dtype if like.dtype != types.index else types.int64)
    buffer.name = emit(f"tile.alloc {spell(like.numel)} : {buffer.type}")
    return buffer


def write_dense(value: tensor, buffer: Buffer) -> None:
    if value.dtype == types.index:
        wide = value.mlir_of(types.int64)
        value = value.like(f"arith.index_cast {value.name} : {value.mlir} to {wide}", types.int64)
    place = Affine(0, get_dense_strides(value.shape))
    view = create_view(buffer, place, value.shape, value.row_axes)
    current().add(f"tile.store {value.name}, {view}[0, 0] : {value.mlir}")


def read(buffer: Buffer, place: Affine, like: tensor) -> tensor:
    view = create_view(buffer, place, like.shape, like.row_axes)
    stored = like.mlir_of(buffer.dtype)
    value = like.like(f"tile.load {view}[0, 0] : {stored}", buffer.dtype)
    if like.dtype != types.index:
        return value
    return like.like(f"arith.index_cast {value.name} : {stored} to {like.mlir}")


def spill(value: tensor) -> Buffer:
    buffer = allocate(value)
    write_dense(value, buffer)
    return buffer


def rearrange(value: tensor, place: Affine, shape: Shape, row_axes: int | None = None) -> tensor:
    """Each element comes from the row-major position that `place` gives it."""
    like = tensor("", value.dtype, shape, get_row_axes(shape) if row_axes is None else row_axes)
    return read(spill(value), place, like)


def splat(scalar: tensor, shape: Shape, row_axes: int) -> tensor:
    if scalar.constant is not None:
        return create_constant(scalar.constant, scalar.dtype, shape, row_axes)
    result = tensor("", scalar.dtype, shape, row_axes)
    return result.like(f"tile.broadcast {scalar.name} : {scalar.mlir} to {result.mlir}")


def extract(value: tensor) -> tensor:
    """The scalar in a tile of one element."""
    zero = spell(0)
    return tensor(emit(f"tensor.extract {value.name}[{zero}, {zero}] : {value.mlir}"), value.dtype)


def generate(numbers: Affine, element: types.dtype, shape: Shape, row_axes: int) -> tensor:
    """The tensor that `numbers` describe."""
    like = tensor("", types.index, shape, row_axes)

    def apply(op: str, tile: str, operand: Index) -> str:
        scalar = emit(f"tile.broadcast {spell(operand)} : index to {like.mlir}")
        return emit(f"arith.{op} {tile}, {scalar} : {like.mlir}")

    total = emit(f"tile.broadcast {spell(numbers.base)} : index to {like.mlir}")
    for axis, (size, stride) in enumerate(zip(shape, numbers.strides, strict=True)):
        if stride == 0:
            continue
        side = int(axis >= row_axes)
        inner = math.prod(shape[axis + 1 : None if side else row_axes])
        steps = emit(f"tile.iota axis {side} : {like.mlir}")
        if inner > 1:
            steps = apply("divui", steps, inner)
        if size * inner < like.matrix[side]:
            steps = apply("remui", steps, size)
        if stride != 1:
            steps = apply("muli", steps, stride)
        total = emit(f"arith.addi {total}, {steps} : {like.mlir}")
    if element != types.index:
        total = emit(f"arith.index_cast {total} : {like.mlir} to {like.mlir_of(element)}")
    return tensor(total, element, shape, row_axes, affine=numbers)


def create_prefix(like: tensor, axis: int, length: Index) -> tensor:
    """A mask of one or two axes, in the form that the compiler knows to end at `length`."""
    indices = like.mlir_of(types.index)
    steps = emit(f"tile.iota axis {int(axis >= like.row_axes)} : {indices}")
    end = emit(f"tile.broadcast {spell(length)} : index to {indices}")
    return like.like(f"arith.cmpi slt, {steps}, {end} : {indices}", types.int1)


def is_affine(value: tensor) -> bool:
    return value.affine is not None and value.affine.guard is None


def transpose(value: tensor, shape: Shape, row_axes: int) -> tensor:
    turned = spell_type(value.dtype, value.matrix[::-1])
    name = emit(f"tile.transpose {value.name} : {value.mlir} to {turned}")
    return tensor(name, value.dtype, shape, row_axes)


def reshape(value: tensor, shape: Shape, row_axes: int) -> tensor:
    """Keeps the row-major order, and forgets what was known about the elements."""
    if not value.shape:
        return splat(value, shape, row_axes) if shape else value
    if not shape:
        return extract(value)
    if value.constant is not None:
        return create_constant(value.constant, value.dtype, shape, row_axes)
    result = tensor(value.name, value.dtype, shape, row_axes)
    if result.matrix == value.matrix:
        return result
    if 1 in value.matrix and result.matrix == value.matrix[::-1]:
        return transpose(value, shape, row_axes)
    return rearrange(value, Affine(0, get_dense_strides(shape)), shape, row_axes)


def pick_axes(value: tensor, axes: Sequence[int | None], shape: Shape, row_axes: int) -> tensor:
    """Permutes, adds and stretches axes. `axes` says which of the old ones each new one is."""
    kept = [None if axis is None or value.shape[axis] == 1 else axis for axis in axes]

    def pick(strides: Sequence[Index]) -> tuple[Index, ...]:
        return tuple(0 if axis is None else strides[axis] for axis in kept)

    affine = value.affine and value.affine._replace(strides=pick(value.affine.strides))
    if affine and not (affine.guard or affine.is_widened) and value.constant is None:
        return replace(
            generate(affine, value.dtype, shape, row_axes), is_position=value.is_position
        )
    bounds = value.bounds and Bounds(
        tuple(None if axis is None else value.bounds.limits[axis] for axis in kept),
        value.bounds.is_exact,
        value.bounds.guard,
    )
    moved = _move(value, kept, shape, row_axes)
    if moved is None:
        moved = rearrange(value, Affine(0, pick(get_dense_strides(value.shape))), shape, row_axes)
    return replace(moved, affine=affine or moved.affine, bounds=bounds)


def _move(value: tensor, axes: list[int | None], shape: Shape, row_axes: int) -> tensor | None:
    """Does the same with ops on matrices, if they can."""
    if not value.shape or value.constant is not None:
        return splat(replace(value, shape=(), row_axes=0), shape, row_axes)
    narrow = tuple(1 if axis is None else size for axis, size in zip(axes, shape, strict=True))
    order = [axis for axis in axes if axis is not None]
    if order == sorted(order):
        value = reshape(value, narrow, row_axes)
    elif len(value.shape) == len(shape) == 2:
        value = transpose(value, narrow, row_axes)
    else:
        return None
    result = tensor(value.name, value.dtype, shape, row_axes)
    if any(old not in (1, new) for old, new in zip(value.matrix, result.matrix, strict=True)):
        return None
    if narrow == shape:
        return result
    return result.like(f"tile.broadcast {value.name} : {value.mlir} to {result.mlir}")


def broadcast_to(value: tensor, shape: Shape, row_axes: int | None = None) -> tensor:
    if row_axes is None:
        row_axes = value.row_axes if value.shape == shape else get_row_axes(shape)
    if (value.shape, value.row_axes) == (shape, row_axes):
        return value
    added = len(shape) - len(value.shape)
    if added < 0 or any(a not in (1, b) for a, b in zip(value.shape, shape[added:], strict=True)):
        raise ValueError(f"cannot broadcast {value} to {list(shape)}")
    return pick_axes(value, [*[None] * added, *range(len(value.shape))], shape, row_axes)


def join_shapes(*values: tensor) -> tuple[Shape, int]:
    """The shape that all broadcast to, and its row axes. A column stays one."""
    rank = max(len(value.shape) for value in values)
    padded = [(1,) * (rank - len(value.shape)) + value.shape for value in values]
    shape = tuple(max(sizes) for sizes in zip(*padded, strict=True))
    if any(size not in (1, full) for own in padded for size, full in zip(own, shape, strict=True)):
        raise ValueError(f"cannot broadcast {' with '.join(map(str, values))}")
    row_axes = max(value.row_axes for value in values) if rank == 1 else get_row_axes(shape)
    return check_shape(shape), row_axes


def broadcast(*values: tensor) -> list[tensor]:
    shape, row_axes = join_shapes(*values)
    return [broadcast_to(value, shape, row_axes) for value in values]
