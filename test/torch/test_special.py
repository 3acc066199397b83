"""Special functions over the whole range of their type, and the operators on a float's bits."""

import math

import mpmath
import pytest
import torch
from torch import special
from torch_support import BUILDS, Function, assert_same, check

import kiln

FUNCTIONS = {
    "erfc": torch.erfc,
    "erfcx": special.erfcx,
    "log_ndtr": special.log_ndtr,
    "erfinv": torch.erfinv,
    "ndtri": special.ndtri,
    "lgamma": torch.lgamma,
    "digamma": torch.digamma,
    "i0": torch.i0,
    "i1": special.i1,
    "i0e": special.i0e,
    "i1e": special.i1e,
}


def spread(dtype, count):
    """Every magnitude, a grid over the small numbers, and the neighbours of 1 and 2."""
    limits = torch.finfo(dtype)
    exponents = math.log2(limits.tiny * limits.eps), math.log2(limits.max) - 0.01
    sizes = torch.logspace(*exponents, count, base=2, dtype=torch.float64)
    steps = torch.logspace(math.log2(limits.eps), 0, count // 8, base=2, dtype=torch.float64)
    grids = (torch.rand(count, dtype=torch.float64) * end for end in (1, 12, 100))
    edges = torch.tensor([0, 0.5, 1, 2, 3, 8, 10, math.inf, math.nan])
    x = torch.cat([sizes, *grids, 1 - steps, 1 + steps, 2 - steps, edges]).to(dtype)
    return torch.cat([x, -x])


def all_functions(x):
    return {name: function(x) for name, function in FUNCTIONS.items()}


@pytest.mark.parametrize("build", BUILDS)
def test_f32_has_a_small_relative_error_everywhere(build):
    x = spread(torch.float32, 200 if build == "gpu" else 20_000)
    actual = kiln.compile(Function(all_functions), (x,), **BUILDS[build])(x)
    exact = {name: y.float() for name, y in all_functions(x.double()).items()}
    assert_same(actual, exact, rtol=1.5e-6, atol=2e-38)


def test_f64_keeps_its_precision():
    x = spread(torch.float64, 2000)
    x = x[~(x.abs() < 1e-300) | (x == 0)]
    actual, expected = kiln.compile(Function(all_functions), (x,))(x), all_functions(x)
    # Eager loses digits just above a pole.
    is_near = (x < 0) & (x > -1e15) & (x.frac() < -0.9)
    expected["digamma"][is_near] = x.new_tensor(
        [float(mpmath.psi(0, v)) for v in x[is_near].tolist()]
    )
    for name in ("lgamma", "digamma"):  # These have zeros, near which the error is absolute.
        assert_same(actual.pop(name), expected.pop(name), rtol=1e-12, atol=2e-14)
    for name in ("i0", "i1"):  # Eager overflows a little before the result does.
        expected[name] = torch.where((x.abs() - 712).abs() < 3, actual[name], expected[name])
    assert_same(actual, expected, rtol=1e-12, atol=1e-300)


def test_polygamma_on_both_sides_of_zero():
    x, orders = torch.tensor([-7.3, -2.5, -0.9, -1e-3, 1e-4, 0.5, 3, 9.9, 47, 1e5]), (1, 2, 5, 12)
    actual = kiln.compile(Function(lambda x: [x.polygamma(n) for n in orders]), (x,))(x)
    with mpmath.workdps(40):
        exact = [torch.tensor([float(mpmath.psi(n, v)) for v in x.tolist()]) for n in orders]
    assert_same(actual, exact, rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
def test_signs_exponents_and_neighbours_are_exact(dtype):
    def cases(x, y, n):
        signs = x.signbit(), x.copysign(y).signbit(), x.copysign(y), x.copysign(-0.0)
        return signs, x.nextafter(y), x.frexp(), x.expand(-1, len(n)).ldexp(n), x.view(torch.int8)

    x = spread(dtype, 16)
    check(cases, x[:, None], x, torch.tensor([-3000, -140, -3, 0, 7, 200, 3000]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_hypot_neither_overflows_nor_vanishes(dtype):
    x, limits = spread(dtype, 40), torch.finfo(dtype)
    check(torch.hypot, x[:, None], x, rtol=2 * limits.eps, atol=limits.tiny * limits.eps)


def test_views_as_other_types_with_dynamic_sizes():
    def cases(x):
        wider = x.view(torch.int64), x.view(torch.float32), x.view(torch.bfloat16)
        return wider, x.view(torch.int8), (x > 9).view(torch.uint8), (x & 1).view(torch.bool)

    x = torch.randint(256, (3, 16), dtype=torch.uint8)
    model = kiln.compile(Function(cases), (x,), shapes={"x0": ("rows", 16)})
    for rows in (1, 5):
        x = torch.randint(256, (rows, 16), dtype=torch.uint8)
        assert_same(model(x), cases(x), rtol=0, atol=0)
