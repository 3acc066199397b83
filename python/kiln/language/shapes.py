"""Operations that move a tensor's elements."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from kiln._jit import arithmetic, layout, reduction, types
from kiln._jit.affine import Affine
from kiln._jit.tensor import get_row_axes, pointer, tensor, to_tensor


def _move(input: Any, move: Callable[[tensor], tensor]) -> Any:
    if isinstance(input, pointer):
        choice = input.choice
        if choice is not None and choice.shape:
            choice = move(layout.broadcast_to(choice, input.shape))
        return replace(input, offsets=move(input.offsets), choice=choice)
    return move(to_tensor(input))


def _read_list(items: Sequence[Any]) -> list[int]:
    """Sizes and axes come one by one, or as a tuple."""
    is_packed = len(items) == 1 and isinstance(items[0], tuple | list)
    return [item.__index__() for item in (items[0] if is_packed else items)]


def find_axis(axis: Any, rank: int) -> int:
    number: int = axis.__index__()
    if not -rank <= number < rank:
        raise ValueError(f"there is no axis {number} among {rank}")
    return number % rank


def expand_dims(input: Any, axis: int | Sequence[int]) -> Any:
    def expand(value: tensor) -> tensor:
        given = _read_list([axis])
        rank = len(value.shape) + len(given)
        added = {find_axis(each, rank) for each in given}
        if len(added) < len(given):
            raise ValueError(f"the new axes {given} are not all different")
        old = iter(range(len(value.shape)))
        axes = [None if each in added else next(old) for each in range(rank)]
        shape = tuple(1 if each is None else value.shape[each] for each in axes)
        return layout.pick_axes(value, axes, shape, get_row_axes(shape))

    return _move(input, expand)


def unsqueeze(x: Any, dim: int) -> Any:
    return expand_dims(x, dim)


def squeeze(x: Any, dim: int) -> Any:
    axis = find_axis(dim, len(x.shape))
    return reshape(x, x.shape[:axis] + x.shape[axis + 1 :])


def broadcast_to(input: Any, *shape: Any) -> Any:
    return _move(input, lambda x: layout.broadcast_to(x, layout.check_shape(_read_list(shape))))


def broadcast(input: Any, other: Any) -> tuple[Any, Any]:
    shape, _ = layout.join_shapes(
        *(x.offsets if isinstance(x, pointer) else to_tensor(x) for x in (input, other))
    )
    return broadcast_to(input, shape), broadcast_to(other, shape)


def reshape(input: Any, *shape: Any, can_reorder: bool = False) -> Any:
    sizes = layout.check_shape(_read_list(shape))
    if math.prod(sizes) != input.numel:
        raise ValueError(f"cannot reshape {input} to {list(sizes)}")
    return _move(input, lambda x: layout.reshape(x, sizes, get_row_axes(sizes)))


view = reshape


def item(input: Any) -> Any:
    return reshape(input, ())


def ravel(x: Any, can_reorder: bool = False) -> Any:
    return reshape(x, x.numel)


def permute(input: Any, *dims: Any) -> Any:
    order = _read_list(dims)
    if sorted(order) != list(range(len(input.shape))):
        raise ValueError(f"{order} is no order of the axes of {input}")
    return _move(input, lambda x: reduction.permute(x, order))


def trans(input: Any, *dims: Any) -> Any:
    """Swaps the last two axes, unless `dims` give an order."""
    rank = len(input.shape)
    if not dims and rank < 2:
        raise ValueError(f"cannot transpose {input}")
    return permute(input, *(dims or (*range(rank - 2), rank - 1, rank - 2)))


def count_along(like: tensor, axis: int) -> tensor:
    """Each element's index along one axis."""
    strides = tuple(int(i == axis and size > 1) for i, size in enumerate(like.shape))
    return layout.generate(Affine(0, strides), types.int32, like.shape, like.row_axes)


def join(a: Any, b: Any) -> tensor:
    """Along a new last axis."""
    first, second = (expand_dims(x, -1) for x in layout.broadcast(*arithmetic.promote(a, b)))
    pair = broadcast_to(first, *first.shape[:-1], 2)
    is_first = arithmetic.compare("eq", count_along(pair, len(pair.shape) - 1), 0)
    return arithmetic.where(is_first, pair, second)


def split(a: tensor) -> tuple[tensor, tensor]:
    """The halves of the last axis, whose size is 2."""
    if a.shape[-1:] != (2,):
        raise ValueError(f"tl.split needs a last axis of 2, unlike {a}")
    shape, buffer = a.shape[:-1], layout.spill(a)
    like = tensor("", a.dtype, shape or (1,), get_row_axes(shape))
    strides = layout.get_dense_strides(a.shape)[:-1] or (0,)
    first, second = (layout.read(buffer, Affine(half, strides), like) for half in (0, 1))
    return (first, second) if shape else (layout.extract(first), layout.extract(second))


def interleave(a: Any, b: Any) -> Any:
    pairs = join(a, b)
    return reshape(pairs, *pairs.shape[:-2], math.prod(pairs.shape[-2:]))


def cat(input: tensor, other: tensor, can_reorder: bool = False, dim: int = 0) -> Any:
    if input.shape != other.shape:
        raise ValueError(f"tl.cat takes two tensors of one shape, not {input} and {other}")
    rank = len(input.shape)
    axis = find_axis(dim, rank)
    halves = permute(join(input, other), *range(axis), rank, *range(axis, rank))
    return reshape(halves, [size << (i == axis) for i, size in enumerate(input.shape)])


def flip(x: tensor, dim: int | None = None) -> tensor:
    axis = find_axis(-1 if dim is None else dim, len(x.shape))
    strides = list(layout.get_dense_strides(x.shape))
    last = strides[axis] * (x.shape[axis] - 1)
    strides[axis] *= -1
    return layout.rearrange(x, Affine(last, tuple(strides)), x.shape, x.row_axes)


def gather(src: tensor, index: tensor, axis: int) -> tensor:
    """Takes `src` at `index` along one axis. An index beyond that axis wraps."""
    axis = find_axis(axis, len(src.shape))
    others = [[size for i, size in enumerate(x.shape) if i != axis] for x in (src, index)]
    if len(src.shape) != len(index.shape) or others[0] != others[1] or not index.dtype.is_int():
        raise ValueError(f"{index} cannot index axis {axis} of {src}")
    strides = list(layout.get_dense_strides(src.shape))
    step, strides[axis] = strides[axis], 0
    lines = layout.generate(Affine(0, tuple(strides)), types.index, index.shape, index.row_axes)
    within = arithmetic.binary("and", arithmetic.cast(index, types.index), src.shape[axis] - 1)
    places = arithmetic.binary("add", lines, arithmetic.binary("mul", within, step))
    buffer = layout.spill(src)
    return places.like(
        f"tile.gather {buffer.name}[{places.name}] : {buffer.type}, {places.mlir_of(src.dtype)}",
        src.dtype,
    )
