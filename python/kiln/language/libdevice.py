"""The further functions that Triton takes from NVIDIA's libdevice, under the same names."""

from collections.abc import Callable
from math import inf, nan, pi
from typing import Any

from kiln._jit import arithmetic, types
from kiln._jit.tensor import tensor, to_tensor
from kiln.language import core, math

abs, ceil, cos, erf, exp, exp2 = math.abs, math.ceil, math.cos, math.erf, math.exp, math.exp2
floor, fma, log, log2, rsqrt = math.floor, math.fma, math.log, math.log2, math.rsqrt
sin, sqrt, tanh, div_rn, sqrt_rn = math.sin, math.sqrt, math.tanh, math.div_rn, math.sqrt
acos, asin, atan, atan2, tan = map(math.define, ("acos", "asin", "atan", "atan2", "tan"))
acosh, asinh, atanh, cosh, sinh = map(math.define, ("acosh", "asinh", "atanh", "cosh", "sinh"))
cbrt, erfc, expm1, log10, log1p = map(math.define, ("cbrt", "erfc", "expm1", "log10", "log1p"))
copysign, pow, round, trunc = map(math.define, ("copysign", "powf", "round", "trunc"))
rint = nearbyint = math.define("roundeven")
fast_expf, fast_logf, fast_sinf, fast_cosf = exp, log, sin, cos
fast_log2f, fast_log10f, fast_tanf, fast_tanhf = log2, log10, tan, tanh
fast_powf, fast_dividef, fma_rn, rsqrt_rn = pow, math.fdiv, fma, rsqrt
add_rn, sub_rn, mul_rn = core.add, core.sub, core.mul


def _define_cast(to: types.dtype, first: Callable[[Any], Any] = to_tensor) -> Any:
    return lambda x: arithmetic.cast(first(x), to)


def _define_bitcast(to: types.dtype) -> Any:
    return lambda x: arithmetic.bitcast(to_tensor(x), to)


def _in_double(function: Callable[..., Any]) -> Any:
    """The steps of a formula then lose nothing that an f32 result would show."""

    def call(*operands: Any) -> tensor:
        result = function(*(arithmetic.convert(x, types.float64) for x in operands))
        return arithmetic.cast(result, to_tensor(operands[0]).dtype)

    return call


float2int_rn, float2int_rz, float2int_rd, float2int_ru = (
    _define_cast(types.int32, rounding) for rounding in (rint, trunc, floor, ceil)
)
llrint, llround = _define_cast(types.int64, rint), _define_cast(types.int64, round)
int2float_rn = uint2float_rn = ll2float_rn = double2float_rn = _define_cast(types.float32)
int_as_float = uint_as_float = _define_bitcast(types.float32)
float_as_int, float_as_uint = _define_bitcast(types.int32), _define_bitcast(types.uint32)
longlong_as_double, double_as_longlong = map(_define_bitcast, (types.float64, types.int64))
exp10 = fast_exp10f = _in_double(lambda x: pow(10.0, x))
normcdf = _in_double(lambda x: erfc(x * -(0.5**0.5)) / 2)
ldexp = scalbn = _in_double(lambda x, n: x * exp2(floor(n / 2)) * exp2(ceil(n / 2)))


def rcp_rn(x: Any) -> tensor:
    return math.fdiv(1.0, x)


def saturatef(x: Any) -> tensor:
    return core.clamp(x, 0.0, 1.0)


def signbit(x: Any) -> tensor:
    return arithmetic.cast(copysign(core.zeros_like(to_tensor(x)) + 1, x) < 0, types.int32)


@_in_double
def hypot(x: Any, y: Any) -> Any:
    big = core.maximum(abs(x), abs(y), core.PropagateNan.ALL)
    ratio = core.minimum(abs(x), abs(y)) / core.where(big == 0, 1.0, big)
    return core.where(isinf(x) | isinf(y), inf, big * sqrt(1 + ratio * ratio))


@_in_double
def erfinv(y: Any) -> Any:
    """Halley's method, from Winitzki's approximation. Near 1 only `erfc` shows the error."""
    size = abs(y)
    logarithm = log1p(-size) + log1p(size)
    middle = 2 / (pi * 0.147) + logarithm / 2
    x = sqrt(core.maximum(sqrt(middle * middle - logarithm / 0.147) - middle, 0.0))
    for _ in range(3):
        error = core.where(size < 0.5, erf(x) - size, (1 - size) - erfc(x))
        x -= error / (2 / pi**0.5 * exp(-x * x) + x * error)
    return copysign(core.where(size < 1, x, core.where(size == 1, inf, nan)), y)


@_in_double
def lgamma(x: Any) -> Any:
    """Stirling's series after 15 steps up, and the reflection formula below 0."""
    z, steps = abs(x), 1.0
    for _ in range(15):
        steps, z = core.where(z < 15, steps * z, steps), core.where(z < 15, z + 1, z)
    series: Any = 0.0
    for coefficient in (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12):
        series = series / (z * z) + coefficient
    positive = (z - 0.5) * (log(z) - 1) + 0.41893853320467274 + series / z - log(steps)
    negative = -log(abs(x * sin(pi * (x - rint(x)))) / pi) - positive
    result = core.where(x < 0, negative, core.where((x == 1) | (x == 2), 0.0, positive))
    return core.where(isinf(x), inf, result)


def fmod(x: Any, y: Any) -> tensor:
    return arithmetic.binary("mod", x, y)


def isnan(x: Any) -> tensor:
    return arithmetic.compare("ne", x, x)


def isinf(x: Any) -> tensor:
    return arithmetic.compare("eq", abs(x), inf)


def finitef(x: Any) -> tensor:
    return arithmetic.compare("lt", abs(x), inf)


isfinited = finitef


def popc(x: Any) -> tensor:
    return arithmetic.cast(arithmetic.apply("math.ctpop", to_tensor(x)), types.int32)


def clz(x: Any) -> tensor:
    return arithmetic.cast(arithmetic.apply("math.ctlz", to_tensor(x)), types.int32)


def ffs(x: Any) -> Any:
    """The place of the lowest bit that is set, from 1."""
    value = to_tensor(x)
    return core.where(value == 0, 0, value.dtype.primitive_bitwidth - clz(value & -value))


def nextafter(x: Any, y: Any) -> Any:
    start, goal = arithmetic.promote(x, y)
    bits = arithmetic.bitcast(start, types.get_unsigned(start.dtype))
    next_bits = core.where((start < goal) == (start > 0), bits + 1, bits - 1)
    least = copysign(arithmetic.bitcast(core.zeros_like(bits) + 1, start.dtype), goal)
    moved = core.where(start == 0, least, arithmetic.bitcast(next_bits, start.dtype))
    return core.where(isnan(start) | isnan(goal), nan, core.where(start == goal, goal, moved))


def fdim(x: Any, y: Any) -> Any:
    return core.where(x <= y, 0.0, x - y)


rcbrt = _in_double(lambda x: 1 / cbrt(x))
rhypot = _in_double(lambda x, y: 1 / hypot(x, y))
