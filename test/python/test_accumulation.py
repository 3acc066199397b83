"""Long totals do not drift, and 16-bit floats keep f32's range between steps."""

import ml_dtypes
import numpy as np
import pytest
from onnx_support import OPT_LEVELS, Fed, parse, single_node

import kiln

f16, f32, f64, i64 = np.float16, np.float32, np.float64, np.int64
LONG = 1 << 18

pytestmark = pytest.mark.parametrize("opt_level", OPT_LEVELS)


def run_node(opt_level, op, *operands, **attributes):
    model, feed = single_node(op, operands, **attributes)
    return kiln.compile(model, opt_level=opt_level).run(feed)["y0"]


@pytest.mark.parametrize("shape", [(LONG,), (LONG // 8, 11)])
def test_running_totals(shape, opt_level):
    steps = np.full(shape, 440 / 24000, f32)
    sums = run_node(opt_level, "CumSum", Fed(steps), i64(0))
    np.testing.assert_allclose(sums, np.cumsum(steps, 0, f64), 1e-7)
    factors = np.full(shape, 1 + 3e-7, f32)
    products = run_node(opt_level, "CumProd", Fed(factors), i64(0), opset=26)
    np.testing.assert_allclose(products, np.cumprod(factors, 0, f64), 1e-7)


@pytest.mark.parametrize("shape", [(1, 1, LONG), (1, 11, LONG // 8)])
def test_reductions(shape, opt_level):
    x = np.full(shape, 1 + 3e-7, f32)
    tenths, count = x / 10, shape[2]
    tenth = float(tenths.max())
    for op, operands, attributes, expected in [
        ("ReduceSum", [Fed(tenths), [2]], {}, tenth * count),
        ("ReduceL2", [Fed(tenths), [2]], {}, tenth * count**0.5),
        ("ReduceProd", [Fed(x), [2]], {}, float(x.max()) ** count),
        ("AveragePool", [Fed(tenths)], {"kernel_shape": [count]}, tenth),
    ]:
        actual = run_node(opt_level, op, *operands, **attributes)
        np.testing.assert_allclose(actual, expected, 3e-6, err_msg=op)


def test_product_whose_parts_leave_the_range(opt_level):
    x = np.tile(f32([2.0**20, 2.0**-20]), 32)
    assert run_node(opt_level, "ReduceProd", Fed(x)) == 1


@pytest.mark.parametrize(("dtype", "count"), [(f32, LONG), (f16, 9000), (ml_dtypes.bfloat16, 200)])
def test_many_updates_of_one_element(dtype, count, opt_level):
    updates = np.full(count, 0.1, dtype)
    operands = Fed(np.zeros(2, dtype)), Fed(np.ones(count, i64)), Fed(updates)
    totals = run_node(opt_level, "ScatterElements", *operands, reduction="add")
    assert totals.tolist() == np.array([0, float(updates[0]) * count]).astype(dtype).tolist()


def full(value, *shape):
    return np.full(shape, value, f16)


ROWS, BIG = full(16, 4, 768), full(60000, 3)
PEAK = f16([0, 0, 0, 0, 8000])
IMAGE, FILTER = full(200, 1, 2, 1, 1), full(200, 2, 2, 1, 1)
OVERFLOWING_STEPS = [
    ("Gemm", [ROWS, ROWS], {"transB": 1, "alpha": 2.0**-6}, 3072),
    ("Gemm", [ROWS * 16, ROWS * 16], {"transB": 1, "alpha": 2.0**-26}, 0.75),
    ("Gemm", [ROWS, ROWS, full(-49152, 4)], {"transB": 1, "beta": 3.0}, 49152),
    ("Gemm", [ROWS, ROWS / 2, full(-49152, 4)], {"transB": 1}, 49152),
    ("com.microsoft.FusedMatMul", [ROWS, ROWS], {"transB": 1, "alpha": 2.0**-6}, 3072),
    ("com.microsoft.FusedMatMul", [ROWS, ROWS], {"transB": 1, "alpha": 2.0**-26}, 3 / 1024),
    ("Mean", [BIG, BIG, BIG], {}, 60000),
    ("Sum", [BIG, BIG, -BIG], {}, 60000),
    ("Conv", [IMAGE, FILTER, -BIG[:2]], {}, 20000),
    ("ConvTranspose", [IMAGE, FILTER, -BIG[:2]], {}, 20000),
    ("Einsum", [ROWS, ROWS, full(2.0**-8, 4)], {"equation": "ik,jk,j->i"}, 3072),
    ("Einsum", [ROWS * 8, full(2.0**-8, 4)], {"equation": "ik,i->i"}, 384),
    ("LayerNormalization", [PEAK, full(40000, 5), full(-20000, 5)], {}, [-4e4] * 4 + [6e4]),
]


@pytest.mark.parametrize(("op", "operands", "attributes", "expected"), OVERFLOWING_STEPS)
def test_steps_of_one_operator_do_not_overflow(op, operands, attributes, expected, opt_level):
    # The operands are inputs, weights beside one input, and all known when compiling.
    for fed in (len(operands), 1, 0):
        given = [*map(Fed, operands[:fed]), *operands[fed:]]
        actual = run_node(opt_level, op, *given, **attributes)
        assert actual.dtype == f16
        np.testing.assert_array_equal(actual, f16(expected))


def run_text(body, x, opt_level):
    model = parse(f"g (float16[n,m] x) => (float16[?,?] y) {{ {body} }}")
    return kiln.compile(model, opt_level=opt_level)(f16(x))


@pytest.mark.parametrize(
    "body",
    [
        "s = Mul (x, x)  y = Div (s, x)",
        "t = Transpose (x)  s = MatMul (x, t)  y = Sqrt (s)",
        "s = ReduceSumSquare (x)  r = LeakyRelu (s)  y = Sqrt (r)",
    ],
)
def test_arithmetic_hands_on_f32(body, opt_level):
    assert run_text(body, [[1000]], opt_level) == 1000


@pytest.mark.parametrize(
    "casts",
    [
        "r = Cast <to = 10> (s)",
        "w = Cast <to = 1> (s)  r = Cast <to = 10> (w)",
        "w = Relu (s)  r = Cast <to = 10> (w)",
    ],
)
def test_casts_round(casts, opt_level):
    body = f"s = Mul (x, x)  {casts}  y = Div (r, x)"
    assert run_text(body, [[1000, 2]], opt_level).tolist() == [[np.inf, 2]]


def test_a_check_for_overflow_sees_it(opt_level):
    body = "s = Mul (x, x)  big = IsInf (s)  y = Where (big, x, s)"
    assert run_text(body, [[1000, 2]], opt_level).tolist() == [[1000, 4]]


def test_spelled_out_log_softmax_keeps_a_small_log_probability(opt_level):
    body = """top = ReduceMax (x)  shifted = Sub (x, top)  powers = Exp (shifted)
        total = ReduceSum (powers)  log = Log (total)  y = Sub (shifted, log)"""
    actual = run_text(body, [[0, -10, -10]], opt_level)
    np.testing.assert_allclose(actual[0, 0], -np.log1p(2 * np.exp(-10)), 1e-3)
