"""Measures how far an output lies from the expected one, so that no large value hides the rest."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

QUARTILES_TO_USUAL = 16
"""For normal values, this many times the lower quartile of their magnitudes is about the largest in
a million. Outliers do not change it."""


def find_error(actual: NDArray[Any], expected: NDArray[Any], order: float = np.inf) -> float:
    """The norm of the difference over that of `expected`; by default, the largest difference.

    Each value counts in units of its own magnitude, or of the usual one if that is larger, since a
    sum that cancels is as far off as its neighbours.
    """
    expected = expected.astype(np.float64)
    magnitudes = np.abs(expected)
    others = magnitudes[magnitudes > 0]
    quartile = np.quantile(others, 0.25, method="lower") if others.size > 1 else 0
    usual = min(QUARTILES_TO_USUAL * quartile, magnitudes.max())
    scales = np.maximum(magnitudes, usual or np.finfo(np.float32).tiny)
    difference, whole = (
        float(np.linalg.norm((x / scales).ravel(), order)) for x in (actual - expected, expected)
    )
    return difference / (whole or 1)
