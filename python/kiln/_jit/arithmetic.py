"""Casts, Python's operators on tensors and pointers, and `where`."""

from dataclasses import replace
from typing import Any

from kiln._jit import layout, types
from kiln._jit.affine import Affine, Bounds, subtract_saturating
from kiln._jit.emitter import compute
from kiln._jit.tensor import (
    Value,
    create_constant,
    has_indices,
    pointer,
    tensor,
    to_index,
    to_tensor,
)

_OPS = {
    # For floats, for signed integers and for unsigned ones.
    "add": ("addf", "addi", "addi"),
    "sub": ("subf", "subi", "subi"),
    "mul": ("mulf", "muli", "muli"),
    "truediv": ("divf", None, None),
    "floordiv": (None, "divsi", "divui"),
    "mod": ("remf", "remsi", "remui"),
    "and": (None, "andi", "andi"),
    "or": (None, "ori", "ori"),
    "xor": (None, "xori", "xori"),
    "lshift": (None, "shli", "shli"),
    "rshift": (None, "shrsi", "shrui"),
    "minnum": ("minnumf", "minsi", "minui"),
    "maxnum": ("maxnumf", "maxsi", "maxui"),
    "minimum": ("minimumf", "minsi", "minui"),
    "maximum": ("maximumf", "maxsi", "maxui"),
}
_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _convert(op: str, value: tensor, to: types.dtype) -> tensor:
    return value.like(f"arith.{op} {value.name} : {value.mlir} to {value.mlir_of(to)}", to)


def bitcast(value: tensor, to: types.dtype) -> tensor:
    if value.dtype.primitive_bitwidth != to.primitive_bitwidth:
        raise TypeError(f"cannot bitcast {value.dtype} to {to}, which has another size")
    if value.dtype.mlir == to.mlir:
        return tensor(value.name, to, value.shape, value.row_axes)
    return _convert("bitcast", value, to)


def cast(value: tensor, to: types.dtype) -> tensor:
    source = value.dtype
    if source == to:
        return value
    if source == types.float8e5:
        bits = cast(bitcast(value, types.uint8), types.uint16) << 8
        return cast(bitcast(bits, types.float16), to)
    if to == types.float8e5:
        return _round_to_e5m2(cast(value, types.float32))
    if to.is_bool():
        return compare("ne", value, create_constant(0, source))
    if to == types.index:
        return _cast_to_index(value)
    if source.is_int() and to.is_int():
        return _cast_integer(value, to)
    if source.is_int():
        exact = (
            to if to.primitive_bitwidth >= 32 else types.float64 if source.itemsize > 2 else None
        )
        op = "uitofp" if source.is_int_unsigned() else "sitofp"
        return cast(_convert(op, value, exact or types.float32), to)
    if source.primitive_bitwidth < 32 and to != types.float32:
        return cast(cast(value, types.float32), to)
    if to.is_int():
        return _saturate(value, to)
    is_wider = to.primitive_bitwidth > source.primitive_bitwidth
    return _convert("extf" if is_wider else "truncf", value, to)


def _round_to_e5m2(value: tensor) -> tensor:
    """Adding 2**21 times a number's power of two leaves it two bits. It saturates."""
    bits = bitcast(value, types.uint32)
    size = binary("minimum", apply("math.absf", value), 57344.0)
    power = binary("maxnum", bitcast(size, types.uint32) & 0x7F800000, (127 - 14) << 23)
    shifter = bitcast(power + (21 << 23), types.float32)
    half = bitcast(cast(size + shifter - shifter, types.float16), types.uint16)
    upper = where(compare("eq", value, value), half >> 8, 0x7E) | ((bits >> 24) & 0x80)
    return bitcast(cast(upper, types.uint8), types.float8e5)


def cast_towards_zero(value: tensor, to: types.dtype) -> tensor:
    """A float, to a narrower one."""
    nearest = cast(value, to)
    is_beyond = apply("math.absf", cast(nearest, value.dtype)) > apply("math.absf", value)
    return bitcast(bitcast(nearest, types.get_unsigned(to)) - is_beyond, to)


def _saturate(value: tensor, to: types.dtype) -> tensor:
    """NaN gives 0. Beyond its range the op gives poison, which could erase the whole kernel."""
    least, most = to.get_int_min_value(), to.get_int_max_value()
    is_low, is_high = value < float(least), value >= float(most + 1)
    within = where((value >= float(least)) & ~is_high, value, 0.0)
    whole = _convert("fptoui" if to.is_int_unsigned() else "fptosi", within, to)
    return where(is_low, least, where(is_high, most, whole))


def _cast_integer(value: tensor, to: types.dtype) -> tensor:
    source = value.dtype
    if (
        value.constant is not None
        and to.get_int_min_value() <= value.constant <= to.get_int_max_value()
    ):
        return create_constant(value.constant, to, value.shape, value.row_axes)
    if source == types.index:
        return _convert("index_cast", value, to)
    if source.mlir == to.mlir:
        return bitcast(value, to)
    if to.primitive_bitwidth < source.primitive_bitwidth:
        return _convert("trunci", value, to)
    result = _convert("extui" if source.is_int_unsigned() else "extsi", value, to)
    if not has_indices(result):
        return result
    affine = value.affine and value.affine._replace(is_widened=True)
    return replace(result, affine=affine, offsets=value.offsets, is_position=value.is_position)


def _cast_to_index(value: tensor) -> tensor:
    if not value.dtype.is_int():
        raise TypeError(f"an offset must be an integer, not {value}")
    if value.affine and not value.affine.guard:
        affine = value.affine._replace(is_widened=False)
        return layout.generate(affine, types.index, value.shape, value.row_axes)
    if isinstance(value.constant, int) and not value.shape:
        return create_constant(int(to_index(value)), types.index)
    result = value.offsets
    if result is None:
        op = "index_castui" if value.dtype.is_int_unsigned() else "index_cast"
        result = _convert(op, value, types.index)
    return replace(result, affine=value.affine)


def widen(value: tensor) -> tensor:
    """Floats of under 32 bits are computed in f32, and rounded after each op."""
    is_narrow = value.dtype.is_floating() and value.dtype.primitive_bitwidth < 32
    return cast(value, types.float32) if is_narrow else value


def promote(lhs: Any, rhs: Any, divides: bool = False) -> tuple[tensor, tensor]:
    lhs, rhs = types.unwrap(lhs), types.unwrap(rhs)
    weak = isinstance(lhs, int | float), isinstance(rhs, int | float)
    own = [
        types.type_of_number(value) if is_weak else to_tensor(value).dtype
        for value, is_weak in zip((lhs, rhs), weak, strict=True)
    ]
    common = types.promote((own[0], own[1]), weak, divides)
    return convert(lhs, common), convert(rhs, common)


def convert(value: Any, to: types.dtype) -> tensor:
    """Casts a tensor, or rounds a Python number straight to that type."""
    value = types.unwrap(value)
    if isinstance(value, int | float):
        return create_constant(value, to)
    return cast(to_tensor(value), to)


def _get_affine(value: tensor) -> Affine | None:
    if not has_indices(value):
        return None
    return value.affine if value.shape else Affine(to_index(value))


def _is_position(value: tensor) -> bool:
    return value.is_position or (value.constant is not None and abs(value.constant) < 2**24)


def _get_bounds(mask: tensor) -> Bounds:
    if not mask.shape:
        return Bounds((), True, mask.name)
    return mask.bounds or Bounds((None,) * len(mask.shape), False)


def _find_affine(op: str, lhs: tensor, rhs: tensor) -> Affine | None:
    """What is known of `op` on two tensors that have not been broadcast."""
    if op not in ("add", "sub", "mul", "mod"):
        return None
    left, right = _get_affine(lhs), _get_affine(rhs)
    if not left or not right:
        return None
    if op in ("add", "sub"):
        return left.combine(f"{op}i", right)
    if not rhs.shape:
        return left.scale(right.base) if op == "mul" else left.wrap(right.base, lhs.shape)
    return right.scale(left.base) if op == "mul" and not lhs.shape else None


def _divide(name: str, lhs: tensor, rhs: tensor) -> tensor:
    """A divisor of 0 would trap, and so would the least integer over -1."""
    divisor = where(compare("eq", rhs, 0), 1, rhs)
    if name.endswith("si"):
        is_minus_one = compare("eq", rhs, -1)
        divisor = where(is_minus_one, 1, divisor)
        lhs = where(is_minus_one, binary("sub", 0, lhs), lhs)
    return lhs.like(f"arith.{name} {lhs.name}, {divisor.name} : {lhs.mlir}")


def _shift(name: str, lhs: tensor, rhs: tensor) -> tensor:
    """A count that is negative, or the width or more, shifts every bit out."""
    last = lhs.dtype.primitive_bitwidth - 1
    is_within = (rhs >= 0) & (rhs <= last)
    count = where(is_within, rhs, create_constant(last, rhs.dtype))
    shifted = lhs.like(f"arith.{name} {lhs.name}, {count.name} : {lhs.mlir}")
    return shifted if name == "shrsi" else where(is_within, shifted, False)


def binary(op: str, lhs: Any, rhs: Any) -> tensor:
    left, right = promote(lhs, rhs, divides=op in ("truediv", "floordiv", "mod"))
    if op == "truediv" and left.dtype.is_int():
        left, right = cast(left, types.float32), cast(right, types.float32)
    element = left.dtype
    # What is shifted says whether its sign comes in, whatever the type of the count.
    is_signed = (lhs if op == "rshift" and isinstance(lhs, tensor) else left).dtype.is_int_signed()
    name = _OPS[op][0 if element.is_floating() else 1 if is_signed else 2]
    if name is None:
        raise TypeError(f"`{op}` takes integers, not {left} and {right}")
    if op == "add":
        for sums, product in ((left, right), (right, left)):
            if product.factors and sums.shape == product.shape:
                return multiply_matrices(*product.factors, sums)

    x, y = layout.broadcast(widen(left), widen(right))
    if op in ("floordiv", "mod") and element.is_int() and y.constant in (None, 0, -1):
        result = _divide(name, x, y)
    elif op.endswith("shift") and y.constant not in range(element.primitive_bitwidth):
        result = _shift(name, x, y)
    else:
        result = cast(x.like(f"arith.{name} {x.name}, {y.name} : {x.mlir}"), element)
    result.is_position = op in ("add", "mul") and all(map(_is_position, (left, right)))
    if not result.shape:
        return result
    result.affine = _find_affine(op, left, right)
    if op == "and" and element.is_bool():
        result.bounds = _get_bounds(left).intersect(_get_bounds(right))
    is_partly_affine = any(layout.is_affine(v) or v.offsets is not None for v in (left, right))
    if op == "add" and element != types.index and is_partly_affine and not layout.is_affine(result):
        result.offsets = binary(op, cast(left, types.index), cast(right, types.index))
    return result


def multiply_matrices(lhs: tensor, rhs: tensor, is_tf32: bool, sums: tensor) -> tensor:
    return sums.like(
        f"tile.dot {lhs.name}, {rhs.name}, {sums.name}{' {kiln.tf32}' * is_tf32}"
        f" : {lhs.mlir}, {rhs.mlir} -> {sums.mlir}"
    )


def compare(op: str, lhs: Any, rhs: Any) -> tensor:
    if isinstance(lhs, pointer) and isinstance(rhs, pointer):
        if lhs.choice is not None or lhs.targets != rhs.targets:
            raise TypeError("only pointers into one argument can be compared")
        lhs, rhs = get_offsets(lhs), get_offsets(rhs)
    left, right = promote(lhs, rhs)
    x, y = layout.broadcast(widen(left), widen(right))
    if x.dtype.is_floating():
        name = "cmpf une" if op == "ne" else f"cmpf o{op}"
    else:
        sign = "" if op in ("eq", "ne") else "s" if x.dtype.is_int_signed() else "u"
        name = f"cmpi {sign}{op}"
    result = x.like(f"arith.{name}, {x.name}, {y.name} : {x.mlir}", types.int1)
    if result.shape and op not in ("eq", "ne"):
        low, high = (left, right) if op in ("lt", "le") else (right, left)
        first, second = _get_affine(low), _get_affine(high)
        if first and second:
            gap = first.combine("subi", second)
            if low.dtype != types.int32:
                gap = gap._replace(base=subtract_saturating(first.base, second.base))
            gap = gap._replace(base=compute("subi", gap.base, int(op in ("le", "ge"))))
            result.bounds = Bounds.below_zero(gap, result.shape)
            if low.is_position and {*gap.strides} <= {0, 1} and len(result.shape) <= 2:
                return _spell_as_prefix(result, result.bounds)
    return result


def _spell_as_prefix(mask: tensor, bounds: Bounds) -> tensor:
    for axis, extent in enumerate(bounds.get_extents(mask.shape)):
        if bounds.limits[axis] is not None:
            return replace(layout.create_prefix(mask, axis, extent), bounds=bounds)
    return mask


def where(condition: Any, on_true: Any, on_false: Any) -> tensor:
    chosen, x, y = layout.broadcast(convert(condition, types.int1), *promote(on_true, on_false))
    result = x.like(f"arith.select {chosen.name}, {x.name}, {y.name} : {chosen.mlir}, {x.mlir}")
    if x.affine and x.constant is None and chosen.bounds and chosen.bounds.is_exact:
        result.affine = x.affine.unless_masked(chosen.bounds, x.shape)
    return result


def apply(op: str, *operands: tensor) -> tensor:
    """An op of the `math` dialect, or another whose operands and result have one type."""
    wide = layout.broadcast(*map(widen, operands))
    result = wide[0].like(f"{op} {', '.join(value.name for value in wide)} : {wide[0].mlir}")
    return cast(result, operands[0].dtype)


def get_offsets(address: pointer) -> tensor:
    return binary("add", address.base, address.offsets)


def _advance(op: str, address: pointer, step: Any) -> pointer:
    distance = cast(to_tensor(step), types.index)
    if distance.shape:
        return replace(address, offsets=binary(op, address.offsets, distance))
    return replace(address, base=binary(op, address.base, distance))


def _negate(value: tensor) -> tensor:
    return apply("arith.negf", value) if value.dtype.is_floating() else binary("sub", 0, value)


def _invert(value: tensor) -> tensor:
    ones = -1 if value.dtype.is_int_signed() else value.dtype.get_int_max_value()
    return binary("xor", value, create_constant(ones, value.dtype))


def _define_operators() -> None:
    for op in _OPS:
        setattr(tensor, f"__{op}__", lambda x, y, op=op: _dispatch(op, x, y))
        setattr(tensor, f"__r{op}__", lambda y, x, op=op: binary(op, x, y))
    for op in _COMPARISONS:
        setattr(Value, f"__{op}__", lambda x, y, op=op: _compare_or_decline(op, x, y))
    for name, method in {"neg": _negate, "invert": _invert, "pos": lambda x: x}.items():
        setattr(tensor, f"__{name}__", method)
    for name, op in {"add": "add", "radd": "add", "sub": "sub"}.items():
        setattr(pointer, f"__{name}__", lambda x, y, op=op: _advance(op, x, y))


def _dispatch(op: str, lhs: tensor, rhs: Any) -> Any:
    return NotImplemented if isinstance(rhs, pointer) else binary(op, lhs, rhs)


def _compare_or_decline(op: str, lhs: Value, rhs: Any) -> Any:
    return NotImplemented if rhs is None else compare(op, lhs, rhs)


_define_operators()
