"""ONNX's Div and Mod of integers: a divisor of zero is an error, and nothing traps."""

import numpy as np
import pytest
from onnx_support import OPT_LEVELS, Fed, parse, single_node

import kiln

i64 = np.int64
ERROR = "integer division by zero"

pytestmark = pytest.mark.parametrize("opt_level", OPT_LEVELS)
operators = pytest.mark.parametrize("op", ["Div", "Mod"])


def run_node(opt_level, op, *operands):
    model, feed = single_node(op, operands)
    return kiln.compile(model, opt_level=opt_level).run(feed)["y0"]


@operators
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, i64])
def test_zero_is_an_error_of_that_run_alone(op, dtype, opt_level):
    a, b = np.full((3, 41), 7, dtype), np.full((3, 41), 2, dtype)
    model, feed = single_node(op, [Fed(a), Fed(b)], dynamic=True)
    compiled = kiln.compile(model, opt_level=opt_level)
    b[2, 40] = 0
    with pytest.raises(kiln.Error, match=ERROR):
        compiled.run(feed)
    assert compiled(a[:0], b[2:]).shape == (0, 41)
    assert (compiled(a, b[:1]) == (3 if op == "Div" else 1)).all()


@operators
@pytest.mark.parametrize("size", [2, 5000])
def test_constant_zero(op, size, opt_level):
    divisor = np.arange(size)
    for dividend in (divisor, Fed(divisor)):
        with pytest.raises(kiln.Error, match=ERROR):
            run_node(opt_level, op, dividend, divisor)


def test_size_of_zero(opt_level):
    model = parse("g (int64[2] a, float[n] x) => (int64[2] y) { n = Shape (x)  y = Div (a, n) }")
    compiled = kiln.compile(model, opt_level=opt_level)
    assert compiled(i64([7, 8]), np.ones(2, np.float32)).tolist() == [3, 4]
    with pytest.raises(kiln.Error, match=ERROR):
        compiled(i64([7, 8]), np.ones(0, np.float32))


def test_zero_in_a_branch_that_is_not_taken(opt_level):
    model = parse("""g (bool c, int64[1] a) => (int64[1] y) { y = If (c) <
        then_branch = t () => (int64[1] q) { z = Constant <value_int = 0> ()  q = Div (a, z) },
        else_branch = e () => (int64[1] r) { r = Neg (a) }> }""")
    compiled = kiln.compile(model, opt_level=opt_level)
    assert compiled(np.array(False), i64([7])) == -7
    with pytest.raises(kiln.Error, match=ERROR):
        compiled(np.array(True), i64([7]))


@operators
@pytest.mark.parametrize("dtype", [np.int32, i64])
def test_least_value_by_minus_one_wraps(op, dtype, opt_level):
    a, b = dtype([np.iinfo(dtype).min]), dtype([-1])
    for operands in ([Fed(a), Fed(b)], [Fed(a), b], [a, b]):
        assert run_node(opt_level, op, *operands) == (a if op == "Div" else 0)


@pytest.mark.parametrize("size", [1, 5000])
def test_other_constants_need_no_check(size, opt_level):
    model, _ = single_node("Div", [Fed(np.arange(size)), np.arange(size) + 2])
    assert len(kiln.compile(model, opt_level=opt_level).kernels) == 1
