"""Builds functions by hand, as lowerings do, and runs them."""

import math

import pytest
import sympy
import torch

from kiln._model import Model
from kiln._options import Options
from kiln._torch.regions import RegionBuilder
from kiln._torch.types import TensorType, UnsupportedError

ROWS = sympy.Symbol("rows", integer=True, nonnegative=True)


@pytest.fixture
def g():
    return RegionBuilder()


@pytest.fixture
def x(g):
    x = g.argument("x", TensorType((ROWS, 3), torch.float32), ["rows", ""])
    g.sizes.bind_dimension(ROWS, x, 0)
    return x


def build(g, *results):
    source = g.finish("built", {f"y{i}": y for i, y in enumerate(results)})
    with Options().compile(source) as fd:
        return Model(fd, "built", None, None, None)


def test_a_composite_op(g, x):
    (y,) = g.op("composite.log_cum_sum_exp", [x], [x], axis=0)
    data = torch.randn(5, 3)
    torch.testing.assert_close(build(g, y)(data), data.logcumsumexp(0))


def test_operands_are_grouped_as_the_op_declares(g, x):
    y = g.pad(g.slice(x, 0, ROWS - 2, 2), [0, 1], [ROWS, 0], -math.inf)
    data = torch.randn(5, 3)
    expected = torch.nn.functional.pad(data[-2:], (1, 0, 0, 5), value=-math.inf)
    torch.testing.assert_close(build(g, y)(data), expected)


def test_what_a_block_computes_is_computed_again_after_it(g, x):
    (y,) = g.branch(ROWS > 2, lambda: [g.slice(x, 0, 1, ROWS - 1)], lambda: [x + 1])
    model = build(g, y, g.slice(x + 1, 0, 1, ROWS - 1))
    long, short = torch.randn(4, 3), torch.randn(2, 3)
    torch.testing.assert_close(model(long), (long[1:], long[1:] + 1))
    torch.testing.assert_close(model(short), (short + 1, short[1:] + 1))


@pytest.mark.parametrize("rows", [0, 1, 5])
def test_a_loop_collects_its_items(g, x, rows):
    def step(number, total):
        total = total + g.reshape(g.slice(x, 0, number, 1), [3])
        return [total, total]

    data = torch.randn(rows, 3)
    model = build(g, *g.repeat(ROWS, [g.full((3,), 0, x.dtype)], step))
    torch.testing.assert_close(model(data), (data.sum(0), data.cumsum(0)))


def test_numbers_keep_their_bits(g):
    numbers = [(-0.0, torch.float32), (0.0, torch.float32), (0.1, torch.float64)]
    numbers += [(0.1, torch.bfloat16), (1e9, torch.float16), (-1, torch.int8), (2, torch.bool)]
    numbers += [(2**32 - 1, torch.uint32), (-(2**63), torch.int64)]
    g.argument("unused", TensorType((), torch.float32), [])
    model = build(g, *(g.scalar(*number) for number in numbers))
    for got, (value, dtype) in zip(model(torch.tensor(0.0)), numbers, strict=True):
        assert repr(got.item()) == repr(torch.tensor(value, dtype=dtype).item())


def test_an_op_is_made_once(g, x):
    assert (x + 1).value == (x + 1).value != (x + 2).value


def test_weights_are_not_copied(g):
    weight = torch.randn(100, 100)
    source = g.finish("built", {"y": g.weight(weight) + g.weight(weight)})
    assert [array.ctypes.data for array in source.weights.values()] == [weight.data_ptr()]
    assert len(source.mlir) < 1000


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda g, x: x + x.to(torch.int32), UnsupportedError, "element types"),
        (lambda g, x: g.apply("exp", [x], (ROWS, 4)), UnsupportedError, "result must be"),
        (lambda g, x: g.unary("softmax", x), UnsupportedError, "requires attribute 'axis'"),
        (lambda g, x: g.unary("softmax", x, axis=0.5), UnsupportedError, "'axis'.*integer"),
        (lambda g, x: g.unary("softmax", x, axis=ROWS), UnsupportedError, "must be a constant"),
        (lambda g, x: g.unary("math sine", x), UnsupportedError, "'kind'"),
        (lambda g, x: g.reshape(x, (-1, 3)), UnsupportedError, "negative"),
        (lambda g, x: g.unary("softmax", x, axes=1), TypeError, "has no attribute axes"),
        (lambda g, x: g.unary("sine", x), TypeError, "no op kiln.sine"),
    ],
)
def test_a_bad_op_is_refused_as_it_is_made(g, x, make, error, message):
    with pytest.raises(error, match=message):
        make(g, x)
    torch.testing.assert_close(build(g, -x)(torch.ones(2, 3)), -torch.ones(2, 3))
