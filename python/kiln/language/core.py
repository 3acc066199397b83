"""Programs, new tensors, casts, memory and matrix products."""

import builtins
import enum
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, SupportsIndex

from kiln._jit import arithmetic, batches, layout, memory, module, pointers, tracer, types
from kiln._jit.affine import Affine
from kiln._jit.emitter import TASK, current, emit
from kiln._jit.tensor import (
    Value,
    create_constant,
    from_index,
    get_row_axes,
    pointer,
    tensor,
    to_tensor,
)


def _check_grid_axis(axis: Any) -> int:
    if types.unwrap(axis) not in (0, 1, 2):
        raise ValueError(f"a grid has the axes 0, 1 and 2, and not {axis}")
    return int(axis)


def program_id(axis: int) -> tensor:
    """This program's place along an axis of the grid."""
    place = TASK
    for size in module.GRID[: _check_grid_axis(axis)]:
        place = emit(f"arith.divui {place}, {size} : index")
    place = emit(f"arith.remui {place}, {module.GRID[axis]} : index")
    return replace(from_index(place, types.int32), is_position=True)


def num_programs(axis: int) -> tensor:
    return from_index(module.GRID[_check_grid_axis(axis)], types.int32)


def swizzle2d(i: Any, j: Any, size_i: Any, size_j: Any, size_g: Any) -> tuple[Any, Any]:
    """Renumbers a row-major grid so that it goes down bands of `size_g` rows, column by column."""
    number, band = i * size_j + j, size_g * size_j
    first, within = number // band * size_g, number % band
    rows = minimum(size_i - first, size_g)
    return first + within % rows, within // rows


def arange(start: SupportsIndex, end: SupportsIndex) -> tensor:
    first = start.__index__()
    shape = layout.check_shape([end.__index__() - first])
    if not -(2**31) <= first <= 2**31 - shape[0]:
        raise OverflowError("arange takes numbers that fit in int32")
    steps = layout.generate(Affine(first, layout.get_dense_strides(shape)), types.int32, shape, 0)
    return replace(steps, is_position=abs(first) < 2**24)


def full(shape: Sequence[SupportsIndex], value: Any, dtype: types.dtype) -> tensor:
    sizes = layout.check_shape(shape)
    scalar = layout.reshape(arithmetic.convert(value, dtype), (), 0)
    return layout.splat(scalar, sizes, get_row_axes(sizes)) if sizes else scalar


def zeros(shape: Sequence[SupportsIndex], dtype: types.dtype) -> tensor:
    return full(shape, 0, dtype)


def zeros_like(input: tensor) -> tensor:
    return create_constant(0, input.dtype, input.shape, input.row_axes)


def cast(
    input: Any, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False
) -> Any:
    dtype = types.unwrap(dtype)
    if not isinstance(dtype, types.dtype):
        raise TypeError(f"cannot cast to {dtype!r}; name a type such as tl.float32")
    if isinstance(input, pointer) or dtype.is_ptr():
        return pointers.cast(input if isinstance(input, pointer) else to_tensor(input), dtype)
    value = to_tensor(input)
    if bitcast:
        return arithmetic.bitcast(value, dtype)
    if fp_downcast_rounding not in (None, "rtne", "rtz"):
        raise ValueError(f"a float is rounded by 'rtne' or 'rtz', not {fp_downcast_rounding!r}")
    if fp_downcast_rounding is not None and value.dtype != dtype:
        narrows = value.dtype.is_floating() and value.dtype.itemsize > dtype.itemsize
        if not (narrows and dtype.is_floating()):
            raise TypeError(f"no float gets narrower from {value.dtype} to {dtype}")
        if fp_downcast_rounding == "rtz":
            return arithmetic.cast_towards_zero(value, dtype)
    return arithmetic.cast(value, dtype)


def where(condition: Any, x: Any, y: Any) -> Any:
    return pointers.select(condition, x, y)


class PropagateNan(enum.Enum):
    NONE = 0
    ALL = 1


def minimum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return arithmetic.binary("minimum" if propagate_nan == PropagateNan.ALL else "minnum", x, y)


def maximum(x: Any, y: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return arithmetic.binary("maximum" if propagate_nan == PropagateNan.ALL else "maxnum", x, y)


def clamp(x: Any, min: Any, max: Any, propagate_nan: PropagateNan = PropagateNan.NONE) -> tensor:
    return minimum(maximum(x, min, propagate_nan), max, propagate_nan)


def add(x: Any, y: Any, sanitize_overflow: bool = True) -> Any:
    return (x if isinstance(y, Value) or isinstance(x, Value) else to_tensor(x)) + y


def sub(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    return arithmetic.binary("sub", x, y)


def mul(x: Any, y: Any, sanitize_overflow: bool = True) -> tensor:
    return arithmetic.binary("mul", x, y)


def dot(
    input: tensor,
    other: tensor,
    acc: tensor | None = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: types.dtype = types.float32,
) -> tensor:
    """`acc + input @ other`. Floats are added up in f32 or f64, and integers in int32."""
    lhs, rhs = to_tensor(input), to_tensor(other)
    if lhs.dtype.is_fp8() and rhs.dtype.is_fp8() and types.float8e5 in (lhs.dtype, rhs.dtype):
        lhs, rhs = arithmetic.cast(lhs, types.float16), arithmetic.cast(rhs, types.float16)
    if len(lhs.shape) == len(rhs.shape) > 2 and lhs.shape[:-2] == rhs.shape[:-2]:
        options = input_precision, allow_tf32, max_num_imprecise_acc, out_dtype
        return batches.multiply(lambda x, y, sums: dot(x, y, sums, *options), lhs, rhs, acc)
    if len(lhs.shape) != 2 or len(rhs.shape) != 2 or lhs.shape[1] != rhs.shape[0]:
        raise ValueError(f"tl.dot takes matrices of [M, K] and [K, N], not {lhs} and {rhs}")
    is_bytes = lhs.dtype.is_int() and lhs.dtype.primitive_bitwidth == 8
    if lhs.dtype != rhs.dtype or not (lhs.dtype.is_floating() or is_bytes):
        raise TypeError(f"tl.dot takes floats or 8-bit integers of one type, not {lhs} and {rhs}")
    wide = types.int32 if is_bytes else types.float64 if lhs.dtype.is_fp64() else types.float32
    is_tf32 = bool(allow_tf32) if input_precision is None else input_precision == "tf32"
    if is_bytes:
        lhs, rhs = arithmetic.cast(lhs, wide), arithmetic.cast(rhs, wide)
    sums = zeros((lhs.shape[0], rhs.shape[1]), wide)
    if acc is None:
        product = arithmetic.multiply_matrices(lhs, rhs, is_tf32, sums)
        is_narrow = lhs.dtype.is_floating() and lhs.dtype.itemsize < 4 and not lhs.dtype.is_bf16()
        return arithmetic.cast(
            replace(product, factors=(lhs, rhs, is_tf32)), out_dtype if is_narrow else wide
        )
    if acc.shape != sums.shape:
        raise ValueError(f"the product of {lhs} and {rhs} cannot be added to {acc}")
    product = arithmetic.multiply_matrices(lhs, rhs, is_tf32, arithmetic.cast(acc, wide))
    return arithmetic.cast(product, acc.dtype)


def load(
    pointer: Any,
    mask: Any = None,
    other: Any = None,
    boundary_check: Sequence[int] = (),
    padding_option: str = "",
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Any:
    """Where `mask` is false, nothing is read and the result is `other`, or 0."""
    if volatile:
        old = atomic_load(pointer, mask)
        return old if mask is None or other is None else where(mask, old, cast(other, old.dtype))
    if hasattr(type(pointer), "locate"):
        pointer, mask = pointer.locate(boundary_check)
        other = float("nan") if padding_option == "nan" else None
    return memory.load(pointer, mask, other)


def store(
    pointer: Any,
    value: Any,
    mask: Any = None,
    boundary_check: Sequence[int] = (),
    cache_modifier: str = "",
    eviction_policy: str = "",
) -> None:
    if hasattr(type(pointer), "locate"):
        pointer, mask = pointer.locate(boundary_check)
    memory.store(pointer, value, mask)


def _define_atomic(*kinds: str) -> Any:
    def atomic(
        pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
    ) -> tensor:
        """Returns the old values. Every atomic acquires and releases, for the whole device."""
        return memory.update((kinds[0], kinds[1], kinds[-1]), pointer, val, mask)

    return atomic


atomic_add = _define_atomic("addf", "addi")
atomic_xchg = _define_atomic("assign", "assign")
atomic_max = _define_atomic("maxnumf", "maxs", "maxu")
atomic_min = _define_atomic("minnumf", "mins", "minu")
atomic_and = _define_atomic("", "andi")
atomic_or = _define_atomic("", "ori")
atomic_xor = _define_atomic("", "xori")


def atomic_cas(pointer: Any, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> tensor:
    return memory.update(("", "assign", "assign"), pointer, val, None, cmp)


def atomic_load(pointer: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Any:
    element = pointer.dtype.element_ty
    bits = cast(pointer, types.pointer_type(types.get_unsigned(element)))
    return arithmetic.bitcast(atomic_or(bits, 0, mask), element)


def atomic_store(
    pointer: Any, val: Any, mask: Any = None, sem: Any = None, scope: Any = None
) -> None:
    atomic_xchg(pointer, val, mask)


get_int_dtype = types.get_int_dtype


def condition(arg1: Any, disable_licm: bool = False) -> Any:
    return arg1


range = tracer.create_range


def static_range(first: Any, stop: Any = None, step: Any = None) -> builtins.range:
    """A loop that is unrolled, and whose counter is a constexpr."""
    bounds = range(first, stop, step)
    return builtins.range(bounds.start, bounds.stop, bounds.step)


def static_assert(cond: Any, msg: str = "") -> None:
    if not cond:
        raise AssertionError(f"the assertion failed{': ' * bool(msg)}{msg}")


def static_print(*values: Any, **options: Any) -> None:
    print(*values, **options)


def device_assert(cond: Any, msg: str = "", mask: Any = None) -> None:
    """The launch raises an error once all programs have ended."""
    tracer.check_assertion(cond if mask is None else where(mask, cond, True), msg)


def debug_barrier() -> None:
    """A program's accesses are ordered anyway."""
    current()


def assume(cond: Any) -> None:
    current()


def multiple_of(input: Any, values: Any) -> Any:
    """A hint, which Kiln does not need."""
    return input


max_contiguous = max_constancy = multiple_of
