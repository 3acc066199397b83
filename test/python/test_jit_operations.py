"""The operations of `kiln.language`, against NumPy and Triton's rules."""

import math
import statistics

import numpy as np
import pytest
from jit_support import draw, each_device  # noqa: F401

import kiln
import kiln.language as tl


@kiln.jit
def locate(base, SHAPE: tl.constexpr):
    count: tl.constexpr = int(np.prod(SHAPE))
    return base + tl.arange(0, count).reshape(SHAPE) if SHAPE else base


@kiln.jit
def apply(result, operands, SHAPES: tl.constexpr, f: tl.constexpr):
    values = [tl.load(locate(x, shape)) for x, shape in zip(operands, SHAPES[1:], strict=True)]
    found = f(*values)
    assert found.shape == SHAPES[0], found
    assert found.dtype == result.dtype.element_ty, found
    tl.store(locate(result, SHAPES[0]), found)


def check(f, expected, *operands, **tolerance):
    expected = np.asarray(expected)
    result = np.zeros(expected.shape, expected.dtype)
    apply[(1,)](result, operands, tuple(x.shape for x in (result, *operands)), f)
    if tolerance:
        np.testing.assert_allclose(result, expected, **tolerance)
    else:
        np.testing.assert_array_equal(result, expected)


def test_integer_division_rounds_towards_zero():
    x, y = np.int32([7, -7, 7, -7, -(2**31), 0, 5, 1]), np.int32([2, 2, -2, -2, -1, 3, 5, 9])
    check(lambda x, y: x // y, np.int32([3, -3, -3, 3, -(2**31), 0, 1, 0]), x, y)
    check(lambda x, y: x % y, np.int32([1, -1, 1, -1, 0, 0, 0, 1]), x, y)
    check(lambda x, y: x / y, np.float32(x) / np.float32(y), x, y)


@pytest.mark.parametrize(
    ("first", "second", "common"),
    [
        (np.int8, np.int32, np.int32),
        (np.int32, np.uint32, np.uint32),
        (np.uint8, np.int64, np.int64),
        (np.int64, np.float16, np.float16),
        (np.float16, np.float32, np.float32),
        (np.float64, np.bool_, np.float64),
    ],
)
def test_promotion(first, second, common):
    x, y = draw(4, 1, dtype=first), draw(8, dtype=second)
    check(lambda x, y: x * y + x, x.astype(common) * y.astype(common) + x.astype(common), x, y)


def test_a_python_number_takes_the_type_of_the_tensor():
    x = draw(16, dtype=np.int8)
    check(lambda x: x * 100, x * np.int8(100), x)
    check(lambda x: x * 0.5, x * np.float32(0.5), x)
    check(lambda x: x.to(tl.float16) * 0.1, np.float16(x) * np.float16(0.1), x)


def test_int32_wraps_before_it_is_widened():
    expected = np.int64(np.arange(8, dtype=np.int32) * np.int32(2**30))[:, None]
    check(lambda: (tl.arange(0, 8) * 2**30).to(tl.int64)[:, None], expected)


def test_a_comparison_sees_that_a_product_has_wrapped():
    steps = np.arange(512, dtype=np.int32)
    check(lambda: tl.arange(0, 512) * 9_999_991 < 5, steps * 9_999_991 < 5)


def test_a_masked_divisor_of_zero_does_not_trap():
    x, y = np.int32([7, 8, 9, 1]), np.int32([2, 0, 0, 1])
    check(lambda x, y: tl.where(y != 0, x // y + x % y, -1), np.int32([4, -1, -1, 1]), x, y)
    check(lambda x, y: x.sum() // y.min() * 0 + (x // y).max() * 0, np.int32(0), x, y)


def test_a_cast_to_an_integer_saturates():
    x = np.float32([np.nan, np.inf, -np.inf, 1e10, 200.9, -0.9, -128.5, 2**31])
    check(lambda x: x.to(tl.int8), np.int8([0, 127, -128, 127, 127, 0, -128, 127]), x)
    check(lambda x: x.to(tl.uint32), np.uint32([0, 2**32 - 1, 0, 2**32 - 1, 200, 0, 0, 2**31]), x)
    check(lambda: tl.full((2,), -np.inf, tl.float32).to(tl.int64), np.int64([-(2**63)] * 2))


def test_a_long_shift_leaves_no_bits():
    x, counts = np.int32([-5, 5, -5, 5]), np.int32([32, -1, 1, 100])
    check(lambda x, n: x << n, np.int32([0, 0, -10, 0]), x, counts)
    check(lambda x, n: x >> n, np.int32([-1, 0, -3, 0]), x, counts)
    check(lambda x: x.to(tl.uint32) >> 32, np.uint32([0] * 4), x)


def test_a_right_shift_follows_the_sign_of_what_is_shifted():
    x, count = np.int16([-8, 8]), np.uint32([1, 2])
    check(lambda x, count: x >> count, np.uint32([2**32 - 4, 2]), x, count)


def test_a_user_function_may_branch():
    @kiln.jit
    def fill(before, value):
        if value < 0:
            return before
        return value if value < 9 else 9

    x = np.int32([3, -1, -1, 5, -2, 70, -1, 0])
    check(lambda x: tl.associative_scan(x, 0, fill), np.int32([3, 3, 3, 5, 5, 9, 9, 0]), x)


def test_bits():
    x = draw(16, dtype=np.int32)
    check(lambda x: (x >> 2) ^ (~x << 3) | (x & 5), (x >> 2) ^ (~x << 3) | (x & 5), x)
    check(lambda x: x.to(tl.uint32) >> 2, x.view(np.uint32) >> 2, x)
    check(lambda x: x.to(tl.int32, bitcast=True), draw(16).view(np.int32), draw(16))
    big = np.uint64([2**64 - 1, 2**63 + 12345])
    check(lambda x: tl.umulhi(x, x), np.uint64([int(n) ** 2 >> 64 for n in big]), big)


FUNCTIONS = {
    "exp2": np.exp2,
    "log2": np.log2,
    "rsqrt": lambda x: x**-0.5,
    "tanh": np.tanh,
    "cos": np.cos,
    "atan": np.arctan,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "rint": np.rint,
    "ceil": np.ceil,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    x = np.abs(draw(64)) * 9
    expected = np.float32(FUNCTIONS[name](np.float64(x)))
    check(getattr(tl.libdevice, name), expected, x, rtol=1e-6, atol=1e-7)


def test_powers_of_two_are_exact():
    x = np.float32([-np.inf, -125, -3, 0, 10, 127, 128, np.nan])
    check(tl.exp2, np.float32([0, 2.0**-125, 0.125, 1, 1024, 2.0**127, np.inf, np.nan]), x)


def test_extremes_ignore_nan_unless_there_is_nothing_else():
    x = np.float32([[np.nan, 1], [np.nan, np.nan], [-np.inf, np.nan], [3, 2]])
    check(lambda x: tl.max(x, 1), np.fmax(*x.T), x)
    check(lambda x: tl.minimum(x, 2.5), np.fmin(x, np.float32(2.5)), x)
    check(lambda x: tl.minimum(x, 2.5, tl.PropagateNan.ALL), np.minimum(x, np.float32(2.5)), x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((64,), 0), ((4, 32), 0), ((4, 32), 1), ((2, 4, 8), 0), ((2, 4, 8), -1)]
)
def test_reductions_and_scans(shape, axis):
    x = draw(*shape, dtype=np.int8)
    sums = np.cumsum(x, axis, np.int32)
    check(lambda x: tl.sum(x, axis, keep_dims=True), x.sum(axis, np.int32, keepdims=True), x)
    check(lambda x: x.argmax(axis), np.int32(x.argmax(axis)), x)
    check(lambda x: tl.cumsum(x, axis), sums, x)
    check(lambda x: tl.flip(tl.cumsum(tl.flip(x, axis), axis, reverse=True), axis), sums, x)


@kiln.jit
def compose(first_scale, first_shift, scale, shift):
    return first_scale * scale, first_shift * scale + shift


def test_user_functions_combine_in_order():
    scales, shifts = draw(2, 4, 16, dtype=np.int32)
    states = shifts.copy()
    for i in range(1, 16):
        states[:, i] += states[:, i - 1] * scales[:, i]
    check(lambda *xs: tl.associative_scan(xs, 1, compose)[1], states, scales, shifts)
    check(lambda *xs: tl.reduce(xs, 1, compose)[1], states[:, -1], scales, shifts)


def test_sort():
    x = draw(4, 16)
    x[1, 3] = np.nan
    check(tl.sort, np.sort(x), x)
    check(lambda x: tl.sort(x, descending=True), np.sort(x)[:, ::-1], x)


def test_shapes():
    x, y = draw(2, 4, 8)
    check(lambda x: x.T.reshape(2, 16), x.T.reshape(2, 16), x)
    check(lambda x: x.reshape(2, 2, 8).permute(2, 0, 1), x.reshape(2, 2, 8).transpose(2, 0, 1), x)
    check(lambda x, y: x[:, None, :] * y[None, :, :], x[:, None] * y, x, y)
    check(tl.join, np.stack([x, y], -1), x, y)
    check(lambda x: x.reshape(4, 4, 2).split()[1], x[:, 1::2], x)
    check(tl.interleave, np.stack([x, y], -1).reshape(4, 16), x, y)
    index = draw(4, 2, dtype=np.uint8) % 8
    check(lambda x, i: tl.gather(x, i, 1), np.take_along_axis(x, index, 1), x, index)


@pytest.mark.parametrize(
    ("dtype", "wide"), [(np.int8, np.int32), (np.float16, np.float32), (np.float32, np.float32)]
)
def test_dot(dtype, wide):
    a, b = draw(16, 32, dtype=np.int8).astype(dtype), draw(32, 16, dtype=np.int8).astype(dtype)
    check(tl.dot, a.astype(wide) @ b.astype(wide), a, b)


def test_random_numbers():
    """The first words are Random123's known answer for a counter and a key of zeros."""
    zero = np.zeros(1, np.int32)
    check(lambda i: tl.join(*tl.randint4x(0, i)[:2]), np.uint32([[0x6627E8D5, 0xE169C58D]]), zero)
    places = np.arange(4096, dtype=np.int32)
    check(lambda i: tl.sum(tl.rand(7, i)) / 4096, np.float32(0.5), places, atol=0.02)
    check(lambda i: tl.sum(tl.abs(tl.randn(7, i))) / 4096, np.float32(0.798), places, atol=0.04)


def test_a_batch_of_products():
    a, b = (draw(2, *shape, dtype=np.int8).astype(np.float32) for shape in [(16, 32), (32, 16)])
    check(tl.dot, a @ b, a, b)
    check(lambda x, y: tl.dot(x, y, tl.full((2, 16, 16), 3, tl.float32)), a @ b + 3, a, b)


def test_counts_and_selections():
    x = draw(2, 16, dtype=np.int32)
    check(lambda x: tl.topk(x, 4), -np.sort(-x)[:, :4], x)
    check(lambda x: tl.reduce_or(x & 0x35, 1), np.bitwise_or.reduce(x & 0x35, 1), x)
    counts = np.bincount(x[(x >= 0) & (x < 32) & (x % 2 == 0)], minlength=32).astype(np.int32)
    check(lambda x: tl.histogram(x.ravel(), 32, x.ravel() % 2 == 0), counts, x)
    check(lambda x: tl.squeeze(tl.unsqueeze(x, 1), -2), x, x)


def test_swizzle2d_goes_down_bands():
    def number(x):
        i, j = tl.swizzle2d(x // 2, x % 2, 4, 2, 3)
        return i * 2 + j

    check(number, np.int32([0, 2, 4, 1, 3, 5, 6, 7]), np.arange(8, dtype=np.int32))


def test_narrow_floats_round_as_asked():
    x = np.float32([1.125, 1.375, -1.13, 1e9, 2**-17, 1.1 * 2**-17, np.nan, -0.0])
    nearest = np.float32([1, 1.5, -1.25, 57344, 0, 2**-16, np.nan, -0.0])
    check(lambda x: x.to(tl.float8e5).to(tl.float32), nearest, x)
    check(lambda x: tl.full((8,), -1.13, tl.float8e5).to(tl.float32), np.full(8, -1.25, "f4"), x)
    x = np.float32([1 + 0.9 / 1024, -1 - 0.9 / 1024, 1e9, np.inf])
    check(lambda x: x.to(tl.float16, "rtz"), np.float16([1, -1, 65504, np.inf]), x)


def test_functions_that_are_made_of_others():
    lib = tl.extra.libdevice
    x = np.float32([1e-6, 0.3, 1, 2.5, 40, 1e9, -0.5, -7.25])
    check(lib.lgamma, np.float32([*map(math.lgamma, x)]), x, rtol=2e-7)
    check(lambda x: lib.hypot(x * 1e25, 3e25), np.hypot(x * 1e25, np.float32(3e25)), x, rtol=2e-7)
    y = np.float32([0, 1e-20, 0.01, -0.4, 0.6, 0.99, 1 - 2**-24, -0.5])
    inverse = [statistics.NormalDist().inv_cdf(0.5 + float(p) / 2) / 2**0.5 for p in y]
    inverse[1] = 1e-20 * math.pi**0.5 / 2
    check(lib.erfinv, np.float32(inverse), y, rtol=2e-7)
    check(lib.erfinv, np.float32([np.inf, -np.inf, np.nan, np.nan]), np.float32([1, -1, 2, -1.001]))
    x, y = np.float32([[0, 1, -1, 1, np.inf, 2, 1e-45, 1], [-1, 2, 2, 1, 0, -9, 0, np.nan]])
    check(lib.nextafter, np.nextafter(x, y), x, y)
    check(lib.ffs, np.int32([0, 1, 3, 32]), np.int32([0, 7, 12, -(2**31)]))
