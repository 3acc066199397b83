"""Arithmetic, functions and matrix products of complex tensors."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from kiln._torch.builder import Tensor
from kiln._torch.complexes import Complex, multiply
from kiln._torch.lowering import LOWERINGS, Context, lowers_complex
from kiln._torch.ops.complex_views import get_part
from kiln._torch.ops.elementwise import operand
from kiln._torch.types import Scalar

aten = torch.ops.aten


def _real(op: Any, g: Context, *arguments: Any) -> Tensor:
    """Lowers a real operator, whose result is like a part of the current node's."""
    result: Tensor = LOWERINGS[op](g, *arguments)
    return result


def _is_real(value: Any) -> bool:
    return not isinstance(value, Complex | complex)


def _operand(g: Context, value: Any) -> Complex:
    return Complex(operand(g, get_part(g, value, "real")), operand(g, get_part(g, value, "imag")))


def _spread(g: Context, z: Complex) -> Complex:
    return z.map(lambda part: g.broadcast(part, g.result.shape))


def _times(g: Context, z: Complex, factor: Any) -> Complex:
    if not _is_real(factor):
        return z * _operand(g, factor)
    return z if factor == 1 else z.map(lambda part: part * operand(g, factor))


# Magnitudes and angles


@lowers_complex("complex")
def _join(g: Context, real: Tensor, imag: Tensor) -> Complex:
    return _spread(g, Complex(real, imag))


@lowers_complex("polar")
def _polar(g: Context, radius: Tensor, angle: Tensor) -> Complex:
    radius, angle = operand(g, radius), operand(g, angle)
    return Complex(radius * g.unary("math cos", angle), radius * g.unary("math sin", angle))


@lowers_complex("abs")
def _magnitude(g: Context, z: Complex) -> Tensor:
    return _real(aten.hypot.default, g, z.real, z.imag)


@lowers_complex("angle")
def _angle(g: Context, z: Complex) -> Tensor:
    return _real(aten.atan2.default, g, z.imag, z.real)


# Arithmetic


def _sum(combine: Any, g: Context, x: Any, y: Any, alpha: Scalar = 1) -> Complex:
    return _spread(g, combine(_operand(g, x), _times(g, _operand(g, y), alpha)))


lowers_complex("add.Tensor", "add.Scalar")(partial(_sum, operator.add))
lowers_complex("sub.Tensor", "sub.Scalar")(partial(_sum, operator.sub))


@lowers_complex("mul.Tensor", "mul.Scalar")
def _multiply(g: Context, x: Any, y: Any) -> Complex:
    x, y = (y, x) if _is_real(x) else (x, y)
    return _times(g, _operand(g, x), y)


@lowers_complex("div.Tensor", "div.Scalar", "true_divide.Tensor")
def _divide(g: Context, x: Any, y: Any) -> Complex:
    """Smith's method, which squares no part, and so overflows only with the quotient."""
    z, w = _operand(g, x), _operand(g, y)
    if _is_real(y):
        return z.map(lambda part: part / w.real)
    # Turning both by a right angle makes the divisor's real part the greater.
    is_upright = g.unary("abs", w.real) < g.unary("abs", w.imag)
    z, w = (_choose(g, is_upright, Complex(v.imag, -v.real), v) for v in (z, w))
    is_zero = g.compare("eq", w.real, 0)
    slope = g.select(is_zero, 0, w.imag / w.real)
    divisor = g.select(is_zero, 0, w.real + w.imag * slope)
    return Complex((z.real + z.imag * slope) / divisor, (z.imag - z.real * slope) / divisor)


def _choose(g: Context, condition: Tensor, z: Complex, w: Complex) -> Complex:
    return Complex(g.select(condition, z.real, w.real), g.select(condition, z.imag, w.imag))


# Functions


def _exp(g: Context, z: Complex) -> Complex:
    radius = g.unary("exp", z.real)
    w = _polar(g, radius, z.imag)
    # 0 times an infinity or a NaN is 0 here, as the other factor is only a limit.
    vanishes = g.compare("eq", z.real, -math.inf)
    is_real = vanishes | g.compare("eq", z.imag, 0)
    return Complex(g.select(vanishes, 0, w.real), g.select(is_real, 0, w.imag))


def _log(g: Context, z: Complex) -> Complex:
    return Complex(g.unary("log", _magnitude(g, z)), _angle(g, z))


def _sqrt(g: Context, z: Complex) -> Complex:
    """The greater part comes from a sum that cannot cancel, and the lesser from that."""
    greater = g.unary("sqrt", g.unary("abs", z.real) / 2 + _magnitude(g, z) / 2)
    height = g.unary("abs", z.imag)
    lesser = g.select(g.compare("eq", height, math.inf), math.inf, height / (greater * 2))
    lesser = g.select(g.compare("eq", greater, 0), 0, lesser)
    root = _choose(g, z.real < 0, Complex(lesser, greater), Complex(greater, lesser))
    return Complex(root.real, operand(g, _real(aten.copysign.Tensor, g, root.imag, z.imag)))


def _sin(g: Context, z: Complex) -> Complex:
    return Complex(
        g.unary("math sin", z.real) * g.unary("math cosh", z.imag),
        g.unary("math cos", z.real) * g.unary("math sinh", z.imag),
    )


def _cos(g: Context, z: Complex) -> Complex:
    return Complex(
        g.unary("math cos", z.real) * g.unary("math cosh", z.imag),
        -g.unary("math sin", z.real) * g.unary("math sinh", z.imag),
    )


_FUNCTIONS: dict[str, Callable[[Context, Complex], Complex]] = {
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "sin": _sin,
    "cos": _cos,
    "reciprocal": lambda g, z: _divide(g, 1, z),
    "rsqrt": lambda g, z: _divide(g, 1, _sqrt(g, z)),
}


def _function(name: str, g: Context, z: Complex) -> Complex:
    return _FUNCTIONS[name](g, _operand(g, z))


for _name in _FUNCTIONS:
    lowers_complex(_name)(partial(_function, _name))


@lowers_complex("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(g: Context, base: Any, exponent: Any) -> Complex:
    z = _operand(g, base)
    if exponent == 0:
        return _spread(g, _operand(g, 1))
    if exponent in (-0.5, -1, -2):
        return _divide(g, 1, _power(g, base, -exponent))
    if exponent == 0.5:
        return _sqrt(g, z)
    if exponent in (1, 2, 3):
        return z if exponent == 1 else z * _power(g, base, exponent - 1)
    return _exp(g, _times(g, _log(g, z), exponent))


# Comparisons


def _test(combine: Any, g: Context, *operands: Any) -> Tensor:
    real, imag = (
        _real(g.node.target, g, *get_part(g, list(operands), name)) for name in ("real", "imag")
    )
    result: Tensor = combine(real, imag)
    return result


lowers_complex("eq.Tensor", "eq.Scalar")(partial(_test, operator.and_))
lowers_complex("ne.Tensor", "ne.Scalar", "isnan", "isinf")(partial(_test, operator.or_))


# Matrix products


@lowers_complex("mm", "bmm", "matmul")
def _matmul(g: Context, a: Complex, b: Complex) -> Complex:
    return multiply(partial(_real, aten.matmul.default, g), a, b)


@lowers_complex("linear")
def _linear(g: Context, x: Complex, weight: Complex, bias: Any) -> Complex:
    y = multiply(lambda a, b: _real(aten.linear.default, g, a, b, None), x, weight)
    return _sum(operator.add, g, y, bias) if bias else y


@lowers_complex("addmm", "baddbmm")
def _addmm(g: Context, c: Any, a: Complex, b: Complex, *, beta: Scalar, alpha: Scalar) -> Complex:
    y = _times(g, _operand(g, _matmul(g, a, b)), alpha)
    return y if beta == 0 else _sum(operator.add, g, y, c, beta)
