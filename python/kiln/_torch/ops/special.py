"""The error, gamma and modified Bessel functions and their relatives, over their whole range.

Each divides out what grows, vanishes or has a pole, which leaves a function that a polynomial fits.
"""

import math
from functools import partial
from typing import Any

import mpmath
import torch
from numpy.polynomial import Polynomial

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import require
from kiln._torch.ops.elementwise import operand
from kiln._torch.ops.polynomials import Approximation, polynomial
from kiln._torch.types import Size, is_static

# Error functions


def _exact_erfcx_factor(t: Any) -> Any:
    x = 3 / t - 3
    return (x + 0.5) * mpmath.exp(x * x) * mpmath.erfc(x)


_ERFCX_FACTOR = Approximation(_exact_erfcx_factor, 0, 1)


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x^2) * erfc(x), for x >= 0."""
    return _ERFCX_FACTOR(3 / (x + 3)) / (x + 0.5)


def _gaussian(g: Context, x: Tensor, scale: float) -> Tensor:
    """exp(scale * x^2) for x >= 0. As exp would magnify the rounding of x^2, its bulk is exact."""
    x = g.binary("min", x, 60)
    head = g.unary("math floor", x * 64) * (1 / 64)
    return g.unary("exp", head * head * scale) * g.unary("exp", (x - head) * (x + head) * scale)


@lowers("erfc")
def _erfc(g: Context, x: Tensor) -> Tensor:
    size = g.unary("abs", x := operand(g, x))
    tail = _scaled_tail(size) * _gaussian(g, size, -1)
    return g.select(x < 0, -tail + 2, g.select(size > 0, tail, x + 1))


@lowers("special_erfcx")
def _erfcx(g: Context, x: Tensor) -> Tensor:
    size = g.unary("abs", x := operand(g, x))
    tail = _scaled_tail(size)
    return g.select(x < 0, _gaussian(g, size, 1) * 2 - tail, g.select(size > 0, tail, x + 1))


@lowers("special_log_ndtr")
def _log_ndtr(g: Context, x: Tensor) -> Tensor:
    size = g.unary("abs", x := operand(g, x))
    scaled = _scaled_tail(size * math.sqrt(0.5)) * 0.5
    above = g.unary("math log1p", -scaled * _gaussian(g, size, -0.5))
    return g.select(x < 0, g.unary("log", scaled) - x * 0.5 * x, above)


def _exact_erfinv_ratio(w: Any) -> Any:
    """erfinv(x) / x, where w = -log(1 - x^2)."""

    def excess(square: Any) -> Any:
        tail = mpmath.erfc(mpmath.sqrt(square))
        return mpmath.log(tail * (2 - tail)) + w

    y = mpmath.sqrt(mpmath.findroot(excess, (0.78 * w, w)))
    return y / mpmath.erf(y)


def _exact_erfinv_tail(log_w: Any) -> Any:
    return _exact_erfinv_ratio(mpmath.exp(log_w)) / mpmath.exp(log_w / 2)


def _erfinv_ratio(g: Context, complement: Tensor) -> Tensor:
    """erfinv(x) / x, from 1 - x^2."""
    w, limits = -g.unary("log", complement), torch.finfo(complement.dtype)
    furthest = -math.log(limits.tiny * limits.eps)
    centre = Approximation(_exact_erfinv_ratio, 0, 6)
    tail = Approximation(_exact_erfinv_tail, math.log(6), math.log(furthest))
    far = tail(g.unary("log", g.binary("min", w, furthest))) * g.unary("sqrt", w)
    return g.select(w < 6, centre(w), far)


@lowers("erfinv")
def _erfinv(g: Context, x: Tensor) -> Tensor:
    x = operand(g, x)
    return x * _erfinv_ratio(g, (-x + 1) * (x + 1))


@lowers("special_ndtri")
def _ndtri(g: Context, p: Tensor) -> Tensor:
    p = operand(g, p)
    return (p * 2 - 1) * math.sqrt(2) * _erfinv_ratio(g, p * 4 * (-p + 1))


# Gamma functions. These cancel near their zeros, so they are computed in f64.

_SERIES_FROM = 10
"""From here on, Stirling's series with the Bernoulli numbers below is exact in f64."""
_BERNOULLI = {k: float(mpmath.bernoulli(k)) for k in range(2, 16, 2)}
_SINC = Approximation(lambda square: mpmath.sincpi(mpmath.sqrt(square)), 0, 0.25)


def _sine(turns: Tensor) -> Tensor:
    """sin(pi * turns) / pi, for at most half a turn."""
    return turns * _SINC(turns * turns)


def _is_pole(g: Context, x: Tensor) -> Tensor:
    return g.compare("le", x, 0) & g.compare("eq", g.unary("math round", x), x)


@lowers("lgamma")
def _lgamma(g: Context, x: Tensor) -> Tensor:
    x = operand(g, x).to(torch.float64)
    size = product = g.unary("abs", x)
    # gamma(z) = gamma(z + n) / (z * (z + 1) * ... * (z + n - 1))
    for step in range(1, _SERIES_FROM):
        product = product * (size + step)
    is_small = size < _SERIES_FROM
    z, product = g.select(is_small, size + _SERIES_FROM, size), g.select(is_small, product, 1)
    series = polynomial(1 / (z * z), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / z
    stirling = (z - 0.5) * (g.unary("log", z) - 1) + (math.log(2 * math.pi) - 1) / 2 + series
    # gamma(-z) * gamma(z) = -pi / (z * sin(pi * z))
    sine = _sine(g.unary("abs", x - g.unary("math round", x)))
    divisor = g.select(x < 0, sine * (size / product), product)
    y = g.select(x < 0, -stirling, stirling) - g.unary("log", divisor)
    y = g.select(g.compare("eq", x, 1) | g.compare("eq", x, 2), 0, y)
    return g.select(_is_pole(g, x), math.inf, y)


def _power(x: Tensor, exponent: int) -> Tensor:
    if exponent == 1:
        return x
    even = _power(x * x, exponent // 2)
    return even * x if exponent % 2 else even


def _positive_polygamma(g: Context, order: int, x: Tensor) -> Tensor:
    """Sums the first terms of the series of 1 / (x + k)^(order + 1), and estimates the others."""
    count = _SERIES_FROM + min(order, 30)
    inverse = 1 / (x + count)
    terms = [b * math.comb(k + order - 1, order) / k for k, b in _BERNOULLI.items()]
    total = (polynomial(inverse * inverse, terms) * inverse + 0.5) * _power(inverse, order + 1)
    total = total + _power(inverse, order) / order if order else total - g.unary("log", x + count)
    for step in reversed(range(count)):
        total = total + _power(1 / (x + step), order + 1)
    return total * float((-1) ** (order + 1) * math.factorial(order))


@lowers("polygamma")
def _polygamma(g: Context, order: Size, x: Tensor) -> Tensor:
    require(is_static(order) and 0 <= order <= 100, "the order must be a constant from 0 to 100")
    x = operand(g, x).to(torch.float64)
    y = _positive_polygamma(g, order, g.select(x < 0, -x + 1, x))
    # digamma(x) = digamma(1 - x) - pi * cot(pi * x), and each derivative of cot is a polynomial.
    reflection = Polynomial([0, math.pi])
    for _ in range(order):
        reflection = reflection.deriv() * Polynomial([-math.pi, 0, -math.pi])
    turns = x - g.unary("math round", x)
    cotangent = _sine(-g.unary("abs", turns) + 0.5) / _sine(turns)
    reflected = y * (-1) ** order - polynomial(cotangent, list(map(float, reflection.coef)))
    pole = (-1) ** (order + 1) * math.inf if order else g.select(x < 0, math.nan, -1 / x)
    return g.select(_is_pole(g, x), pole, g.select(x < 0, reflected, y))


@lowers("digamma")
def _digamma(g: Context, x: Tensor) -> Tensor:
    return _polygamma(g, 0, x)


# Modified Bessel functions of the first kind


def _exact_bessel_near(order: int, x: Any) -> Any:
    return mpmath.besseli(order, x) * mpmath.exp(-x) * ((x + 1) ** (order + 1) / x**order)


def _exact_bessel_far(order: int, inverse: Any) -> Any:
    return mpmath.besseli(order, 1 / inverse) * mpmath.exp(-1 / inverse) / mpmath.sqrt(inverse)


_BESSEL_NEAR = [Approximation(partial(_exact_bessel_near, order), 0, 8) for order in (0, 1)]
_BESSEL_FAR = [Approximation(partial(_exact_bessel_far, order), 0, 1 / 8) for order in (0, 1)]


def _scaled_bessel(order: int, g: Context, x: Tensor) -> Tensor:
    """exp(-|x|) times the function."""
    size = g.unary("abs", x := operand(g, x))
    near = _BESSEL_NEAR[order](size) / (size + 1)
    near = near * (size / (size + 1)) if order else near
    y = g.select(size < 8, near, _BESSEL_FAR[order](1 / size) / g.unary("sqrt", size))
    return g.select(x < 0, -y, y) if order else y


def _bessel(order: int, g: Context, x: Tensor) -> Tensor:
    """exp(|x|) overflows before the result does, so it is applied in halves."""
    half = g.unary("exp", g.unary("abs", operand(g, x)) * 0.5)
    return _scaled_bessel(order, g, x) * half * half


lowers("special_i0e")(partial(_scaled_bessel, 0))
lowers("special_i1e")(partial(_scaled_bessel, 1))
lowers("i0", "special_modified_bessel_i0")(partial(_bessel, 0))
lowers("special_i1", "special_modified_bessel_i1")(partial(_bessel, 1))
