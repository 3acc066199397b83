"""Reductions, scans and sorts."""

import math
from collections.abc import Callable
from typing import Any

from kiln._jit import arithmetic, flow, layout, reduction, types
from kiln._jit.emitter import current
from kiln._jit.tensor import from_index, tensor, to_tensor
from kiln.language import core, shapes
from kiln.language import math as functions


def _reduce(kind: str, input: tensor, axis: int | None, keep_dims: bool) -> Any:
    if types.unwrap(axis) is None:
        total = reduction.reduce_all(kind, input)
        return shapes.reshape(total, (1,) * len(input.shape)) if keep_dims else total
    number = shapes.find_axis(axis, len(input.shape))
    totals = reduction.reduce(kind, input, number)
    return shapes.expand_dims(totals, number) if keep_dims else totals


def _get_sum_type(input: tensor, dtype: types.dtype | None) -> types.dtype:
    own = input.dtype
    if dtype or own.is_floating() or own.primitive_bitwidth >= 32:
        return dtype or own
    return types.int32 if own.is_int_signed() else types.uint32


def sum(input: Any, axis: int | None = None, keep_dims: bool = False, dtype: Any = None) -> Any:
    element = _get_sum_type(to_tensor(input), dtype)
    terms = arithmetic.widen(arithmetic.convert(input, element))
    return arithmetic.cast(_reduce("add", terms, axis, keep_dims), element)


def xor_sum(input: tensor, axis: int | None = None, keep_dims: bool = False) -> Any:
    if not input.dtype.is_int():
        raise TypeError(f"tl.xor_sum takes integers, not {input}")
    return _reduce("xor", input, axis, keep_dims)


def reduce_or(input: tensor, axis: int | None = None, keep_dims: bool = False) -> Any:
    if not input.dtype.is_int():
        raise TypeError(f"tl.reduce_or takes integers, not {input}")
    return _reduce("or", input, axis, keep_dims)


def histogram(input: tensor, num_bins: int, mask: Any = None) -> Any:
    """How many elements are 0, 1, and so on."""
    if not input.dtype.is_int():
        raise TypeError(f"tl.histogram takes integers, not {input}")
    bins: Any = core.arange(0, num_bins)

    def count(counter: str, before: flow.Variables) -> flow.Variables:
        number = from_index(counter, types.int32)
        is_in: Any = input == number
        total = sum(core.cast(is_in if mask is None else is_in & mask, types.int32))
        return {"counts": core.where(bins == number, total, before["counts"])}

    return flow.loop((0, bins.numel, 1), {"counts": core.zeros_like(bins)}, count)["counts"]


def _find_extreme(name: str, input: tensor, axis: int | None, keep_dims: bool) -> Any:
    """NaN counts only where there is nothing else."""
    if input.dtype.is_int():
        wide = arithmetic.cast(input, types.int32) if input.dtype.itemsize < 4 else input
        return _reduce(name + ("si" if wide.dtype.is_int_signed() else "ui"), wide, axis, keep_dims)
    wide = arithmetic.widen(input)
    found = _reduce(f"{name}numf", wide, axis, keep_dims)

    def restore_nan() -> flow.Variables:
        numbers = _reduce("maxsi", core.cast(wide == wide, types.int32), axis, keep_dims)
        return {"extreme": core.where(numbers, found, math.nan)}

    is_identity = found == (-math.inf if name == "max" else math.inf)
    is_doubtful = reduction.reduce_all("maxsi", core.cast(is_identity, types.int32))
    return flow.branch(flow.to_condition(is_doubtful), restore_nan, lambda: {"extreme": found})[
        "extreme"
    ]


def _find_with_index(
    name: str, input: tensor, axis: int | None, keep_dims: bool
) -> tuple[Any, Any]:
    """Of equal elements, the first."""
    if types.unwrap(axis) is None:
        raise ValueError("an index needs an axis")
    number = shapes.find_axis(axis, len(input.shape))
    size = input.shape[number]
    best = arithmetic.cast(_find_extreme(name, input, number, False), input.dtype)
    is_best = input == shapes.expand_dims(best, number)
    places = core.where(is_best, shapes.count_along(input, number), size)
    first = _reduce("minsi", places, number, keep_dims) & (size - 1)
    return shapes.expand_dims(best, number) if keep_dims else best, first


def _define_extreme(name: str) -> tuple[Any, Any]:
    def extreme(
        input: Any,
        axis: int | None = None,
        return_indices: bool = False,
        return_indices_tie_break_left: bool = True,
        keep_dims: bool = False,
    ) -> Any:
        find = _find_with_index if return_indices else _find_extreme
        return find(name, to_tensor(input), axis, keep_dims)

    def index(
        input: tensor, axis: int, tie_break_left: bool = True, keep_dims: bool = False
    ) -> Any:
        return _find_with_index(name, input, axis, keep_dims)[1]

    return extreme, index


max, argmax = _define_extreme("max")
min, argmin = _define_extreme("min")


def softmax(
    x: Any, dim: int | None = None, keep_dims: Any = None, ieee_rounding: bool = False
) -> Any:
    axis = dim or 0
    exponentials = functions.exp(x - max(x, axis, keep_dims=True))
    return exponentials / sum(exponentials, axis, keep_dims=True)


def map_elementwise(scalar_fn: Callable[..., Any], *args: Any, pack: int = 1) -> Any:
    """The user's function is written for scalars, and runs on whole tensors."""
    if pack != 1:
        raise ValueError("tl.map_elementwise takes one element at a time")
    values, emitter = layout.broadcast(*map(to_tensor, args)), current()
    was_elementwise, emitter.is_elementwise = emitter.is_elementwise, True
    result = scalar_fn(*values)
    emitter.is_elementwise = was_elementwise

    def fit(value: Any) -> tensor:
        return layout.broadcast_to(to_tensor(value), values[0].shape)

    return tuple(map(fit, result)) if isinstance(result, tuple) else fit(result)


def _combine(combine_fn: Callable[..., Any], first: list[Any], second: list[Any]) -> list[tensor]:
    result = map_elementwise(combine_fn, *first, *second)
    results = list(result) if isinstance(result, tuple) else [result]
    if len(results) != len(first):
        raise ValueError(f"{combine_fn} must return {len(first)} values, not {len(results)}")
    return results


def reduce(
    input: Any, axis: int | None, combine_fn: Callable[..., Any], keep_dims: bool = False
) -> Any:
    """Combines neighbours in rounds, so `combine_fn` need only be associative."""
    values = layout.broadcast(*(input if isinstance(input, tuple) else [input]))
    shape = values[0].shape
    axes = range(len(shape)) if types.unwrap(axis) is None else [shapes.find_axis(axis, len(shape))]
    kept = [i for i in range(len(shape)) if i not in axes]
    rows, size = math.prod(shape[i] for i in kept), math.prod(shape[i] for i in axes)
    values = [shapes.permute(value, *kept, *axes) for value in values]
    while (size := size // 2) > 0:
        halves = [shapes.split(shapes.reshape(value, rows, size, 2)) for value in values]
        values = _combine(combine_fn, [pair[0] for pair in halves], [pair[1] for pair in halves])
    sizes = [1 if i in axes else n for i, n in enumerate(shape) if keep_dims or i not in axes]
    results = tuple(shapes.reshape(value, sizes) for value in values)
    return results if isinstance(input, tuple) else results[0]


def associative_scan(
    input: Any, axis: int, combine_fn: Callable[..., Any], reverse: bool = False
) -> Any:
    values = layout.broadcast(*(input if isinstance(input, tuple) else [input]))
    axis = shapes.find_axis(axis, len(values[0].shape))
    size = values[0].shape[axis]
    for gap in (1 << bit for bit in range(size.bit_length() - 1)):
        source: Any = core.add(shapes.count_along(values[0], axis), gap if reverse else -gap)
        earlier = [shapes.gather(value, source, axis) for value in values]
        exists = source < size if reverse else source >= 0
        combined = _combine(combine_fn, earlier, values)
        values = [core.where(exists, new, old) for new, old in zip(combined, values, strict=True)]
    return tuple(values) if isinstance(input, tuple) else values[0]


def _scan(kind: str, input: tensor, axis: int, reverse: bool) -> tensor:
    axis = shapes.find_axis(axis, len(input.shape))
    terms = arithmetic.widen(shapes.flip(input, axis) if reverse else input)
    totals = arithmetic.cast(reduction.scan(kind, terms, axis), input.dtype)
    return shapes.flip(totals, axis) if reverse else totals


def cumsum(input: tensor, axis: int = 0, reverse: bool = False, dtype: Any = None) -> tensor:
    return _scan("add", arithmetic.cast(input, _get_sum_type(input, dtype)), axis, reverse)


def cumprod(input: tensor, axis: int = 0, reverse: bool = False) -> tensor:
    return _scan("mul", input, axis, reverse)


def sort(x: Any, dim: int | None = None, descending: bool = False) -> Any:
    """A bitonic network. NaN is greater than any number."""
    axis = shapes.find_axis(-1 if dim is None else dim, len(x.shape))
    place: Any = shapes.count_along(x, axis)
    for stage in range(x.shape[axis].bit_length() - 1):
        for bit in range(stage, -1, -1):
            other: Any = shapes.gather(
                x, place ^ ((2 << bit) - 1 if bit == stage else 1 << bit), axis
            )
            wants_less = ((place & (1 << bit)) == 0) != descending
            low, high = core.where(wants_less, other, x), core.where(wants_less, x, other)
            x = core.where((low < high) | ((low == low) & (high != high)), other, x)
    return x


bitonic_merge = sort


def topk(x: Any, k: int, dim: int | None = None, descending: bool = True) -> Any:
    """The first `k` in sorted order."""
    axis = shapes.find_axis(-1 if dim is None else dim, len(x.shape))
    if k > x.shape[axis]:
        raise ValueError(f"{x} has no {k} elements along axis {axis}")
    result = core.zeros([k if i == axis else size for i, size in enumerate(x.shape)], types.int32)
    return shapes.gather(sort(x, axis, descending), shapes.count_along(result, axis), axis)
