"""Bounds as large and as small as an integer can be, as constants and when the model runs."""

from itertools import product

import numpy as np
import pytest
from onnx_support import OPT_LEVELS, Fed, floats, parse, single_node

import kiln

i64 = np.int64
MIN, MAX = -(2**63), 2**63 - 1
EXTREMES = [MIN, MIN + 1, -(2**31), 2**31 - 1, 2**31, MAX - 1, MAX]

pytestmark = pytest.mark.parametrize("opt_level", OPT_LEVELS)


def build(op, operands, opt_level, **attributes):
    model, _ = single_node(op, operands, dynamic=True, **attributes)
    return kiln.compile(model, opt_level=opt_level, threads=1)


def slice_rows(x, start, end, step):
    """Unlike Python, ONNX begins a backward slice at row 0 if it starts before that."""
    return x[max(start, -len(x)) : end : step]


@pytest.mark.parametrize("step", [None, 1, -1, 2, MAX, MIN])
def test_slice(step, opt_level):
    x, fed = floats(7, 2), Fed(i64([1]))
    model = build("Slice", [Fed(x), fed, fed, i64([0]), i64([step]) if step else fed], opt_level)
    bounds = [*EXTREMES, -8, -2, 0, 3, 7]
    for start, end, by in product(bounds, bounds, [step] if step else [MIN, -3, -1, 1, 2, MAX]):
        given = [i64([value]) for value in (start, end, by)][: 2 if step else 3]
        np.testing.assert_array_equal(model(x, *given), slice_rows(x, start, end, by))


def test_a_slice_past_two_to_the_31(opt_level):
    text = """g (uint8[1] x, int64[1] n) => (y)
            <int64[1] a = {3000000000}, int64[1] b = {3000000002}> {
        wide = Expand(x, n)
        part = Slice(wide, a, b)
        y = Shape(part)
    }"""
    assert kiln.compile(parse(text), opt_level=opt_level)(np.uint8([1]), i64([2**32])) == [2]


RANGES = [
    (0, MIN, 1),
    (0, MAX, -1),
    (MAX, MIN, 1),
    (MIN, MAX, -2),
    (MIN, MIN + 3, 1),
    (MAX - 3, MAX, 2),
    (MAX, MAX - 3, -1),
    (MIN, MAX, 2**62),
    (MAX, MIN, MIN),
    (-5, MAX, MAX),
    (0, MAX, 2**61),
    (0, 5, MAX),
    (2, -3, -2),
]


@pytest.mark.parametrize("is_fed", [(1, 1, 1), (1, 1, 0), (0, 1, 0), (0, 0, 0)], ids=str)
def test_range(is_fed, opt_level):
    for bounds in RANGES:
        operands = [Fed(i64(x)) if fed else i64(x) for x, fed in zip(bounds, is_fed, strict=True)]
        model, feed = single_node("Range", operands)
        result = kiln.compile(model, opt_level=opt_level).run(feed)["y0"]
        assert result.tolist() == list(range(*bounds))


def test_a_range_that_cannot_be_made_is_an_error(opt_level):
    model = build("Range", [Fed(i64(0))] * 3, opt_level)
    with pytest.raises(kiln.Error, match="delta is zero"):
        model(i64(0), i64(5), i64(0))
    with pytest.raises(kiln.Error, match=r"overflows|out of memory"):
        model(i64(MIN), i64(MAX), i64(1))


def test_loop(opt_level):
    text = """g (int64 n, int64 x) => (y, steps) <int64 one = {1}, int64 three = {3}> {
        y, steps = Loop(n, "", x) <body = b (int64 i, bool c, int64 v) => (d, w, s) {
            w = Add(v, one)
            d = Less(w, three)
            s = Identity(i)
        }>
    }"""
    model = kiln.compile(parse(text), opt_level=opt_level)
    for count in EXTREMES:
        total, steps = model(i64(count), i64(0))
        assert (total, steps.tolist()) == ((3, [0, 1, 2]) if count > 0 else (0, []))


@pytest.mark.parametrize("upper", [0, 1])
def test_trilu(upper, opt_level):
    x = floats(3, 5)
    fed = build("Trilu", [Fed(x), Fed(i64(0))], opt_level, upper=upper)
    for k in (MIN, MAX):
        expected = x * ((k < 0) == upper)
        np.testing.assert_array_equal(fed(x, i64(k)), expected)
        constant = build("Trilu", [Fed(x), i64(k)], opt_level, upper=upper)
        np.testing.assert_array_equal(constant(x), expected)


def test_clip(opt_level):
    x = i64([*EXTREMES, 0])
    model = build("Clip", [Fed(x), Fed(i64(0)), Fed(i64(0))], opt_level)
    for low, high in product(EXTREMES, EXTREMES):
        np.testing.assert_array_equal(model(x, i64(low), i64(high)), np.clip(x, low, high))


ROWS = Fed(floats(3, 2))


@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        ("Pad", [ROWS, Fed(i64([1, 0, 0, 0]))], {}),
        ("Pad", [ROWS, Fed(i64([0, 0, 1, 0]))], {"mode": "edge"}),
        ("TopK", [ROWS, Fed(i64([1]))], {"outputs": 2}),
        ("Gather", [ROWS, Fed(i64([1]))], {}),
        ("Tile", [ROWS, Fed(i64([1, 1]))], {}),
        ("Expand", [Fed(floats(1)), Fed(i64([1, 1]))], {}),
        ("Reshape", [ROWS, Fed(i64([6, 1]))], {}),
        ("Split", [ROWS, Fed(i64([2, 1]))], {"outputs": 2}),
    ],
)
def test_an_impossible_size_is_an_error_that_leaves_the_model_usable(
    op, operands, attributes, opt_level
):
    model = build(op, operands, opt_level, **attributes)
    x, good = (operand.value for operand in operands)
    before = model.run({"x0": x, "x1": good})
    for extreme in (MIN, MIN + 1, MAX - 1, MAX):
        with pytest.raises(kiln.Error):
            model(x, np.where(good, extreme, 0))
    np.testing.assert_equal(model.run({"x0": x, "x1": good}), before)
