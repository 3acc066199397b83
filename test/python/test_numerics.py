"""The errors of the f32 polynomials stay within what docs/numerics.md states."""

import math
import platform

import numpy as np
import pytest
from mlir_support import apply_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The exact function, and the greatest relative error.
FUNCTIONS = {
    "exp": (np.exp, 5e-7),
    "log": (np.log, 5e-7),
    "math log1p": (np.log1p, 5e-7),
    "erf": (np.vectorize(math.erf), 5e-7),
    "tanh": (np.tanh, 5e-7),
    "math sin": (np.sin, 3e-7),
    "math cos": (np.cos, 3e-7),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 6e-7),
}
SMALLEST_RESULT = 1.7e-38
targets = pytest.mark.parametrize(
    "target", ["native", "x86-64"] if platform.machine() == "x86_64" else ["native"]
)


def evaluate(x, target):
    results = apply_ops({"x": x}, {f"{name} %x": x for name in FUNCTIONS}, target=target)
    return dict(zip(FUNCTIONS, results.values(), strict=True))


@targets
def test_relative_error(target):
    every_magnitude = np.arange(0, 2**32, 16411, dtype=np.uint32).view(np.float32)
    dense = [np.linspace(-limit, limit, 200_001, dtype=np.float32) for limit in (5, 10, 90)]
    x = np.concatenate([every_magnitude, *dense])
    for name, actual in evaluate(x, target).items():
        function, bound = FUNCTIONS[name]
        exact = function(x.astype(np.float64))
        exact[exact > np.finfo(np.float32).max] = np.inf
        np.testing.assert_allclose(actual, exact, bound, SMALLEST_RESULT, err_msg=name)


@targets
def test_gelu_does_not_cancel_below_zero(target):
    x = np.float32([*np.linspace(-12, 12, 200_001), -1e30, 1e30, np.inf, np.nan])
    [actual] = apply_ops({"x": x}, {"gelu %x": x}, target=target).values()
    exact = x / 2.0 * np.vectorize(math.erfc)(x.astype(np.float64) / -math.sqrt(2))
    np.testing.assert_allclose(actual, exact, 5e-7, 2e-7)
    np.testing.assert_allclose(actual, exact, 5e-4, 2e-8)


@targets
def test_tanh_form_of_gelu_does_not_cancel_either(target):
    x = np.float32([*np.linspace(-9, 12, 200_001), -1e30, 1e30, np.inf, np.nan])
    [actual] = apply_ops({"x": x}, {"gelu %x {approximate}": x}, target=target).values()
    x = x.astype(np.float64)
    exact = x / (1 + np.exp(-math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)))
    np.testing.assert_allclose(actual, exact, 5e-7, 2e-7)
    np.testing.assert_allclose(actual, exact, 2e-5)


@targets
def test_exact_values(target):
    x = np.array([-np.inf, -1e30, -200, 0, 200, 1e30, np.inf, np.nan], np.float32)
    results = evaluate(x, target)
    inf, nan = np.inf, np.nan
    np.testing.assert_array_equal(results["exp"], [0, 0, 0, 1, inf, inf, inf, nan])
    np.testing.assert_array_equal(results["sigmoid"], [0, 0, 0, 0.5, 1, 1, 1, nan])
    edges = evaluate(np.float32([-np.inf, -2, -1, -0.0, 0, 1, np.inf, np.nan]), target)
    np.testing.assert_array_equal(edges["log"], [nan, nan, nan, -inf, -inf, 0, inf, nan])
    ln2 = np.float32(math.log(2))
    np.testing.assert_array_equal(edges["math log1p"], [nan, nan, -inf, 0, 0, ln2, inf, nan])
    for name in ("erf", "tanh"):
        np.testing.assert_array_equal(results[name], [-1, -1, -1, 0, 1, 1, 1, nan])


@targets
def test_ranges(target):
    results = evaluate(np.linspace(-110, 12, 500_001, dtype=np.float32), target)
    assert abs(results["erf"]).max() == abs(results["tanh"]).max() == 1
    assert results["exp"][results["exp"] != 0].min() >= np.finfo(np.float32).smallest_normal


@targets
def test_angles_at_which_a_sinusoid_is_zero_or_one(target):
    near = (np.arange(-90_000, 90_000) * (np.pi / 2)).astype(np.float32)
    x = np.concatenate([near, np.nextafter(near, -np.inf), np.nextafter(near, np.inf), [-0.0]])
    results = evaluate(x.astype(np.float32), target)
    for name in ("math sin", "math cos"):
        function, bound = FUNCTIONS[name]
        np.testing.assert_allclose(results[name], function(x), bound, err_msg=name)
        assert abs(results[name]).max() == 1
    assert np.signbit(results["math sin"][-1])
    assert results["math cos"][-1] == 1
