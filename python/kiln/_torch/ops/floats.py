"""The operators that see how a float is stored: its sign, its exponent and its bits."""

import math

import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import require
from kiln._torch.ops.elementwise import is_nan, operand
from kiln._torch.types import Scalar, Size, compute_dtype, is_static


def _integer_type(dtype: torch.dtype, prefix: str = "") -> torch.dtype:
    return getattr(torch, f"{prefix}int{8 * dtype.itemsize}")


def _bitcast(g: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    if torch.bool in (x.dtype, dtype) or x.dtype == dtype:
        return x.to(dtype)
    return g.apply("bitcast", [x], x.shape, dtype, to=dtype)


def _bits(g: Context, x: Tensor) -> Tensor:
    return _bitcast(g, x, _integer_type(x.dtype))


@lowers("view.dtype")
def _view_as_type(g: Context, x: Tensor, dtype: torch.dtype) -> Tensor:
    """The first of the narrow elements holds the lowest bits of the wide one."""
    narrow, wide = sorted((x.dtype, dtype), key=lambda type: type.itemsize)
    if (count := wide.itemsize // narrow.itemsize) == 1:
        return _bitcast(g, x, dtype)
    shifts = g.iota(count).to(_integer_type(wide, "u")) * (8 * narrow.itemsize)
    bits = _bitcast(g, x, _integer_type(x.dtype, "u")).to(shifts.dtype)
    if x.dtype == wide:
        bits = g.binary("bitwise shr", g.reshape(bits, (*x.shape, 1)), shifts)
    else:
        parts = g.binary("bitwise shl", g.reshape(bits, (*g.result.shape, count)), shifts)
        bits = g.reduce("sum", parts, [x.rank])
    return _bitcast(g, bits.to(_integer_type(dtype, "u")), dtype)


@lowers("signbit")
def _sign_bit(g: Context, x: Tensor) -> Tensor:
    return (_bits(g, x) if x.is_float else x) < 0


@lowers("copysign.Tensor", "copysign.Scalar")
def _copy_sign(g: Context, x: Tensor, sign: Scalar) -> Tensor:
    x, sign = (_bits(g, operand(g, value, g.result.dtype)) for value in (x, sign))
    limits = torch.iinfo(x.dtype)
    return _bitcast(g, x & limits.max | sign & limits.min, g.result.dtype)


@lowers("nextafter")
def _next_after(g: Context, x: Tensor, goal: Tensor) -> Tensor:
    x, goal = (operand(g, value, g.result.dtype) for value in (x, goal))
    bits = _bits(g, x)
    # Larger bits are further from 0.
    stepped = g.select((x < goal) ^ (x < 0), bits + 1, bits - 1)
    least = _bits(g, goal) & torch.iinfo(bits.dtype).min | 1
    y = _bitcast(g, g.select(g.compare("eq", x, 0), least, stepped), x.dtype)
    return g.select(g.compare("eq", x, goal) | is_nan(g, goal), goal, g.select(is_nan(g, x), x, y))


def _layout(dtype: torch.dtype) -> tuple[int, int]:
    """The number of bits below the exponent, and the exponent's bias."""
    limits = torch.finfo(dtype)
    return -int(math.log2(limits.eps)), 1 - int(math.log2(limits.tiny))


@lowers("frexp.Tensor")
def _split_exponent(g: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.to(compute_dtype(x.dtype))
    (fraction, bias), size = _layout(x.dtype), g.unary("abs", x)
    is_subnormal = size < torch.finfo(x.dtype).tiny
    bits = _bits(g, g.select(is_subnormal, x * 2**fraction, x))
    exponent = (g.binary("bitwise shr", bits, fraction) & 2 * bias + 1) - (bias - 1)
    mantissa = _bitcast(g, bits - g.binary("bitwise shl", exponent, fraction), x.dtype)
    exponent = g.select(is_subnormal, exponent - fraction, exponent)
    is_ordinary = (size > 0) & (size < math.inf)
    return g.select(is_ordinary, mantissa, x), g.select(is_ordinary, exponent, 0)


@lowers("ldexp.Tensor")
def _scale_by_exponent(g: Context, x: Tensor, exponent: Tensor) -> Tensor:
    if exponent.is_float or not x.is_float:
        power = g.binary("pow", g.scalar(2, compute_dtype(g.result.dtype)), operand(g, exponent))
        return operand(g, x) * power
    # A power of 2 may not fit the type although the product does, but a third of it fits.
    x, exponent = operand(g, x), operand(g, exponent, torch.int64)
    fraction, bias = _layout(x.dtype)
    limit = 3 * (bias - 3)
    exponent = g.binary("min", g.binary("max", exponent, -limit), limit).to(_integer_type(x.dtype))
    for part in (exponent - exponent / 3 * 2, exponent / 3, exponent / 3):
        x = x * _bitcast(g, g.binary("bitwise shl", part + bias, fraction), x.dtype)
    return x


@lowers("hypot")
def _hypotenuse(g: Context, x: Tensor, y: Tensor) -> Tensor:
    """Scales by a power of 2 where the squares would overflow or vanish."""
    x, y = (g.unary("abs", operand(g, value)) for value in (x, y))
    larger, (_, bias) = g.binary("max", x, y), _layout(x.dtype)
    limit, factor = 2.0 ** (bias // 3), g.scalar(2.0 ** (bias * 3 // 4), x.dtype)
    scale = g.select(larger > limit, 1 / factor, g.select(larger < 1 / limit, factor, 1))
    length = g.unary("sqrt", (x * scale) * (x * scale) + (y * scale) * (y * scale)) / scale
    return g.select(g.compare("eq", x, math.inf) | g.compare("eq", y, math.inf), math.inf, length)


@lowers("round.decimals")
def _round_to_decimals(g: Context, x: Tensor, *, decimals: Size) -> Tensor:
    require(x.is_float and is_static(decimals), "it needs floats, and a constant for the decimals")
    scale = g.scalar(float(f"1e{abs(decimals)}"), x.dtype).to(compute_dtype(x.dtype))
    if decimals < 0:
        return g.unary("math round", operand(g, x) / scale) * scale
    return g.unary("math round", operand(g, x) * scale) / scale
