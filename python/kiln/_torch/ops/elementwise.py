"""Arithmetic, comparisons, logic, activations and casts, with PyTorch's type promotion."""

import math
from collections.abc import Callable
from functools import partial

import sympy
import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import require
from kiln._torch.types import (
    Scalar,
    UnsupportedError,
    compute_dtype,
    equals,
    is_static,
    scalar_dtype,
)


def operand(g: Context, value: Scalar, dtype: torch.dtype = None) -> Tensor:
    """`value`, ready to broadcast to the result, in the type in which that is computed."""
    if isinstance(value, Tensor) and not value.is_float:
        value = value.to(dtype or g.result.dtype)  # An integer is rounded to 16 bits first.
    x, result = g.scalar(value, dtype or compute_dtype(g.result.dtype)), g.result
    target = result.shape[result.rank - x.rank :]
    # A dynamic size other than the result's may be one that PyTorch has guarded to be 1.
    pairs = zip(x.shape, target, strict=True)
    return g.broadcast(x, (size if is_static(size) else wanted for size, wanted in pairs))


def checked(g: Context, value: Scalar, dtype: torch.dtype = None) -> Scalar:
    """A number that eager refuses unless it fits the integer type, by default the result's.

    That holds for bounds and for values to fill with. The operands of arithmetic wrap instead.
    """
    dtype = dtype or g.result.dtype
    if isinstance(value, Tensor | complex | None) or dtype.is_floating_point or dtype == torch.bool:
        return value
    limits, kind = torch.iinfo(dtype), scalar_dtype(value)
    # An unsigned type takes a negative integer as its two's complement.
    least = limits.min if dtype.is_signed or kind == torch.float64 else -limits.max
    if isinstance(value, int | float):
        if not least <= value <= limits.max:
            raise UnsupportedError(f"{value} cannot be converted to {dtype} without overflow")
    elif kind != torch.bool and limits.bits < 64:
        message = f"a number cannot be converted to {dtype} without overflow"
        g.sizes.require((value >= least) & (value <= limits.max), message)
    return value


def common_dtype(*values: Scalar) -> torch.dtype:
    stand_ins = {torch.bool: True, torch.int64: 1, torch.float64: 1.0}
    return torch.result_type(
        *(
            torch.empty([1] * value.rank, dtype=value.dtype, device="meta")
            if isinstance(value, Tensor)
            else stand_ins[scalar_dtype(value)]
            for value in values
        )
    )


def rounding_to(dtype: torch.dtype) -> Callable[[Tensor], Tensor]:
    """Rounds a step that eager takes in a 16-bit type, where Kiln would keep 32 bits."""
    return lambda x: x.to(dtype).to(compute_dtype(dtype))


def is_nan(g: Context, x: Tensor) -> Tensor:
    return g.compare("ne", x, x)


def _truncate(g: Context, x: Tensor) -> Tensor:
    return g.select(x < 0, g.unary("math ceil", x), g.unary("math floor", x))


def _is_negative(x: Tensor) -> Tensor:
    """Also true for -0."""
    return (x < 0) | (1 / x < 0)


def _logarithm(base: int, g: Context, x: Tensor) -> Tensor:
    """Is exact at the powers of `base`, on which `floor` and `ceil` of the result depend."""
    y = g.unary("log", x.to(torch.float64)) / math.log(base)
    if x.dtype != torch.float64:
        return y
    whole = g.unary("math round", y)
    return g.select(g.compare("eq", g.binary("pow", g.scalar(base, x.dtype), whole), x), whole, y)


# Functions of one operand

_FUNCTIONS: dict[str, Callable[[Context, Tensor], Tensor]] = {
    "reciprocal": lambda g, x: 1 / x,
    "rsqrt": lambda g, x: 1 / g.unary("sqrt", x),
    "exp2": lambda g, x: g.binary("pow", g.scalar(2, x.dtype), x),
    "log2": partial(_logarithm, 2),
    "log10": partial(_logarithm, 10),
    "silu": lambda g, x: x * g.unary("sigmoid", x),
    "trunc": lambda g, x: _truncate(g, x) if x.is_float else x,
    "sign": lambda g, x: x if x.dtype == torch.bool else (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "angle": lambda g, x: g.select(is_nan(g, x), x, (x < 0).to(x.dtype) * math.pi),
    "bitwise_not": lambda g, x: x ^ -1,
}


def _function(name: str, g: Context, x: Tensor) -> Tensor:
    return _FUNCTIONS[name](g, operand(g, x))


def _unary(op: str, g: Context, x: Tensor) -> Tensor:
    x = operand(g, x)
    # The only math functions with an integer result are roundings.
    return x if op.startswith("math") and not x.is_float else g.unary(op, x)


for _name in _FUNCTIONS:
    lowers(_name)(partial(_function, _name))
for _name in ("neg", "abs", "relu", "exp", "log", "sqrt", "erf", "tanh", "sigmoid"):
    lowers(_name)(partial(_unary, _name))
for _name in ("floor", "ceil", "round", "expm1", "log1p"):
    lowers(_name)(partial(_unary, f"math {_name}"))
for _name in (
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "asinh",
    "acosh",
    "atanh",
):
    lowers(_name)(partial(_unary, f"math {_name}"))

lowers("isnan")(is_nan)


@lowers("isinf")
def _is_inf(g: Context, x: Tensor) -> Tensor:
    if not x.is_float:
        return g.full(x.shape, False, torch.bool)
    return g.compare("eq", g.unary("abs", x), math.inf)


@lowers("gelu")
def _gelu(g: Context, x: Tensor, *, approximate: str) -> Tensor:
    return g.unary("gelu", operand(g, x), approximate=approximate == "tanh")


@lowers("leaky_relu")
def _leaky_relu(g: Context, x: Tensor, slope: Scalar) -> Tensor:
    x = operand(g, x)
    return g.select(x > 0, x, x * slope)


@lowers("threshold")
def _threshold(g: Context, x: Tensor, limit: Scalar, value: Scalar) -> Tensor:
    x, limit, value = (operand(g, checked(g, item)) for item in (x, limit, value))
    return g.select(g.compare("le", x, limit), value, x)


@lowers("hardtanh")
def _hardtanh(g: Context, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    if not x.dtype.is_signed and any(isinstance(n, int | float) and n <= -1 for n in (low, high)):
        raise UnsupportedError(f"{x.dtype} cannot have a negative limit")
    return _clamp(g, x, low, high)


@lowers("clamp", "clamp.Tensor")
def _clamp(g: Context, x: Tensor, low: Scalar, high: Scalar) -> Tensor:
    x = operand(g, x)
    for op, bound in (("max", low), ("min", high)):
        if bound is not None:
            x = g.binary(op, x, operand(g, checked(g, bound)))
    return x


# Arithmetic


def _arithmetic(
    op: str, on_bools: str, g: Context, x: Scalar, y: Scalar, alpha: Scalar = 1
) -> Tensor:
    x, y = operand(g, x), operand(g, y)
    if x.dtype == torch.bool:
        return g.binary(f"bitwise {on_bools}", x, y if alpha == 1 else y & alpha)
    return g.binary(op, x, y if alpha == 1 else y * checked(g, alpha))


lowers("add.Tensor", "add.Scalar")(partial(_arithmetic, "add", "or"))
lowers("sub.Tensor", "sub.Scalar")(partial(_arithmetic, "sub", "xor"))
lowers("mul.Tensor", "mul.Scalar")(partial(_arithmetic, "mul", "and"))
lowers("maximum")(partial(_arithmetic, "max", "or"))
lowers("minimum")(partial(_arithmetic, "min", "and"))


def _extreme_number(op: str, on_bools: str, g: Context, x: Tensor, y: Tensor) -> Tensor:
    """Is NaN only if both operands are."""
    x, y = operand(g, x), operand(g, y)
    x, y = g.select(is_nan(g, x), y, x), g.select(is_nan(g, y), x, y)
    return _arithmetic(op, on_bools, g, x, y)


lowers("fmax")(partial(_extreme_number, "max", "or"))
lowers("fmin")(partial(_extreme_number, "min", "and"))


def _truncated_remainder(g: Context, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Also says where rounding the quotient down, not towards zero, makes a difference."""
    remainder = g.binary("rem", x, y)
    return remainder, g.compare("ne", remainder, 0) & ((remainder < 0) ^ (y < 0))


def _divisor(g: Context, value: Scalar) -> Tensor:
    y = operand(g, value)
    is_safe = isinstance(value, int) and value % 256**y.dtype.itemsize != 0
    if not (y.is_float or is_safe):
        has_zero = g.reduce("max", g.compare("eq", y, 0), range(y.rank))
        is_allowed = sympy.Or(g.sizes.read(has_zero) < 1, equals(g.result.count, 0))
        g.sizes.require(is_allowed, "integer division by zero")
    return y


@lowers("div.Tensor", "div.Scalar", "div.Tensor_mode", "div.Scalar_mode", "true_divide.Tensor")
def _divide(g: Context, x: Scalar, y: Scalar, *, rounding_mode: str | None = None) -> Tensor:
    a, b = operand(g, x), _divisor(g, y)
    if rounding_mode != "floor":
        return _truncate(g, a / b) if rounding_mode and a.is_float else a / b
    remainder, differs = _truncated_remainder(g, a, b)
    if not a.is_float:
        return a / b - differs.to(a.dtype)
    # Flooring a / b would be one too many where that division rounds up to a whole number.
    whole = g.unary("math round", (a - remainder) / b - differs.to(a.dtype))
    return g.select(g.compare("eq", b, 0), a / b, whole)


lowers("floor_divide", "floor_divide.Scalar")(partial(_divide, rounding_mode="floor"))


def _rounded(g: Context, value: Scalar) -> Scalar:
    """For the operators that round a number to a 16-bit result's type before they use it."""
    return g.scalar(value, g.result.dtype) if g.result.is_float else value


@lowers("fmod.Tensor", "fmod.Scalar")
def _fmod(g: Context, x: Tensor, y: Scalar) -> Tensor:
    return g.binary("rem", operand(g, _rounded(g, x)), _divisor(g, _rounded(g, y)))


@lowers("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor")
def _remainder(g: Context, x: Scalar, y: Scalar) -> Tensor:
    divisor = _divisor(g, _rounded(g, y))
    remainder, differs = _truncated_remainder(g, operand(g, _rounded(g, x)), divisor)
    return g.select(differs, remainder + divisor, remainder)


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(g: Context, x: Scalar, exponent: Scalar) -> Tensor:
    if common_dtype(x, exponent) == torch.bool:
        raise UnsupportedError("a boolean power of a boolean is not supported")
    base = operand(g, x)
    if base.is_float and exponent in (0.5, -0.5):
        return g.unary("sqrt", base) if exponent > 0 else 1 / g.unary("sqrt", base)
    if exponent in (2, 3):
        return base * base if exponent == 2 else base * base * base
    if base.is_float:
        return g.binary("pow", base, operand(g, exponent))
    if not isinstance(exponent, Tensor | bool):
        g.sizes.require(exponent >= 0, "an integer cannot be raised to a negative power")
    return _integer_power(g, base, operand(g, checked(g, exponent)))


def _integer_power(g: Context, base: Tensor, exponent: Tensor) -> Tensor:
    """Squares and multiplies, which wraps exactly as PyTorch does."""
    result, square = g.scalar(1, base.dtype), base
    for bit in range(torch.iinfo(base.dtype).bits - int(base.dtype.is_signed)):
        result = g.select((exponent & 1 << bit).to(torch.bool), result * square, result)
        square = square * square
    vanishes = (exponent < 0) & g.compare("ne", g.unary("abs", base), 1)
    return g.select(vanishes, 0, result)


@lowers("gcd")
def _greatest_divisor(g: Context, x: Tensor, y: Tensor) -> Tensor:
    """Euclid's algorithm, until every pair has finished."""
    require(not g.result.is_float and g.result.dtype != torch.bool, "it needs integers")
    pair = [g.broadcast(g.unary("abs", operand(g, t)), g.result.shape) for t in (x, y)]
    divisor: Tensor = g.loop(
        pair,
        lambda a, b: g.reduce("max", a.to(torch.bool), range(a.rank)),
        lambda a, b: [g.binary("rem", b, a), g.select(a.to(torch.bool), a, b)],
    )[1]
    return divisor


@lowers("lcm")
def _least_multiple(g: Context, x: Tensor, y: Tensor) -> Tensor:
    wide = torch.promote_types(g.result.dtype, torch.int32)  # C++ takes `abs` before it wraps.
    share = operand(g, x) / _greatest_divisor(g, x, y)
    return g.unary("abs", share.to(wide) * operand(g, y).to(wide))


@lowers("atan2")
def _atan2(g: Context, y: Tensor, x: Tensor) -> Tensor:
    y, x = operand(g, y), operand(g, x)
    one = g.scalar(1, x.dtype)
    sign = g.select(_is_negative(y), -one, one)
    # Equal magnitudes cover 0 / 0 and inf / inf, which have angles too.
    is_diagonal = g.compare("eq", g.unary("abs", y), g.unary("abs", x))
    slope = g.select(is_diagonal, g.compare("ne", y, 0).to(x.dtype), g.unary("abs", y / x))
    angle = g.unary("math atan", slope)
    return sign * g.select(_is_negative(x), -angle + math.pi, angle)


# Comparisons and logic


def _compare(relation: str, g: Context, x: Tensor, y: Scalar) -> Tensor:
    dtype = common_dtype(x, y)
    return g.compare(relation, operand(g, x, dtype), operand(g, y, dtype))


def _bitwise(kind: str, g: Context, x: Scalar, y: Scalar) -> Tensor:
    return g.binary(f"bitwise {kind}", operand(g, x), operand(g, y))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _name))
for _name in ("and", "or", "xor"):
    _overloads = (f"bitwise_{_name}.{kind}" for kind in ("Tensor", "Scalar", "Scalar_Tensor"))
    lowers(f"logical_{_name}", *_overloads)(partial(_bitwise, _name))
for _name in ("left", "right"):
    _overloads = (f"bitwise_{_name}_shift.{kind}" for kind in ("Tensor", "Tensor_Scalar"))
    _operators = (f"__{_name[0]}shift__.{kind}" for kind in ("Tensor", "Scalar"))
    lowers(*_overloads, *_operators)(partial(_bitwise, f"sh{_name[0]}"))


@lowers("logical_not")
def _logical_not(g: Context, x: Tensor) -> Tensor:
    return x.to(torch.bool) ^ True


@lowers("where.self")
def _where(g: Context, condition: Tensor, x: Scalar, y: Scalar) -> Tensor:
    dtype = g.result.dtype
    return g.select(operand(g, condition, torch.bool), operand(g, x, dtype), operand(g, y, dtype))


# Casts and copies


@lowers("_to_copy", "prims::convert_element_type")
def convert(g: Context, x: Tensor | Scalar, *_: object) -> Tensor:
    dtype = g.result.dtype
    if not isinstance(x, Tensor):  # `torch.vmap` casts the numbers in its arithmetic.
        return operand(g, x, dtype)
    if x.is_float and not dtype.is_floating_point and dtype != torch.bool and dtype.itemsize < 4:
        x = x.to(torch.int32)  # PyTorch wraps into the narrow types, where Kiln would saturate.
    return x.to(dtype)


@lowers("copy")
def _copy(g: Context, destination: Tensor, source: Scalar, non_blocking: bool) -> Tensor:
    if not isinstance(source, Tensor):
        return g.full(destination.shape, source, destination.dtype)
    return g.broadcast(convert(g, source), destination.shape)
