"""Approximates smooth functions by polynomials, fitted to each element type when needed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import mpmath
import torch
from numpy.polynomial import chebyshev

from kiln._torch.builder import Tensor


def polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    result = x.builder.scalar(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result


@dataclass(frozen=True)
class Approximation:
    """`function` between `low` and `high`, where it must be smooth and far from 0."""

    function: Callable[[Any], Any]
    """Takes and gives mpmath's numbers."""
    low: float
    high: float

    def __call__(self, x: Tensor) -> Tensor:
        middle, radius = (self.high + self.low) / 2, (self.high - self.low) / 2
        return polynomial((x - middle) * (1 / radius), _fit(self, x.dtype))


@cache
def _fit(goal: Approximation, dtype: torch.dtype) -> list[float]:
    """Interpolates at Chebyshev's points, and drops the terms that rounding would hide."""
    count = 48 if dtype == torch.float64 else 24
    with mpmath.workdps(30):
        angles = [mpmath.pi * (i + 0.5) / count for i in range(count)]
        points = (goal.low + (goal.high - goal.low) * (mpmath.cos(a) + 1) / 2 for a in angles)
        values = list(map(goal.function, points))
        sums = (mpmath.fdot(values, (mpmath.cos(k * a) for a in angles)) for k in range(count))
        series = [float(total) * (2 if k else 1) / count for k, total in enumerate(sums)]
    kept = chebyshev.chebtrim(series, abs(series[0]) * torch.finfo(dtype).eps / 8)
    return list(map(float, chebyshev.cheb2poly(kept)))
