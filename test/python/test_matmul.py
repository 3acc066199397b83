"""Matmul on the contraction engine, against NumPy."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from kernels import Program, runnable_targets

import kiln

TARGETS = runnable_targets()
SMALL = range(1, 9)


def matmul(p, a, b, dynamic=(), attributes=""):
    wide = np.float64 if a.data.dtype.kind == "f" else a.data.dtype
    product = (a.data.astype(wide) @ b.data.astype(wide)).astype(a.data.dtype)
    return p.op("matmul {0}, {1} " + attributes, [a, b], product, dynamic)


def dynamic_matmul(m, k, n):
    p = Program(seed=m * k + n)
    a, b = p.input(p.random(m, k), {0, 1}), p.input(p.random(k, n), {0, 1})
    p.output(matmul(p, a, b, {0, 1}), f"{m}x{k}x{n}")
    return p


@pytest.mark.parametrize("target", TARGETS)
def test_one_build_serves_every_size(tmp_path, target):
    model = dynamic_matmul(2, 2, 2).compile(tmp_path, target=target)
    random = np.random.default_rng(0).integers(1, 300, (40, 3))
    for m, k, n in [*itertools.product(range(9), repeat=3), *random]:
        dynamic_matmul(m, k, n).check(model)


@pytest.mark.parametrize("target", TARGETS[-2:])
def test_every_small_static_size(tmp_path, target):
    p = Program()
    for m, k, n in itertools.product(SMALL, repeat=3):
        make = p.constant if (m + k + n) % 2 else p.input
        p.output(matmul(p, p.input(p.random(m, k)), make(p.random(k, n))), f"{m}x{k}x{n}")
    p.run(tmp_path, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_random_static_sizes_with_an_epilogue(tmp_path, target):
    p = Program(seed=1)
    sizes = [*p.rng.integers(1, 200, (8, 3)), (13, 2304, 150), (1, 700, 131), (301, 1031, 90)]
    for index, (m, k, n) in enumerate(sizes):
        make = p.input if index % 2 else p.constant
        y = matmul(p, p.input(p.random(m, k)), make(p.random(k, n)))
        for other in (p.constant(p.random(n)), p.input(p.random(m, n)), p.input(p.random(m, 1))):
            y = p.op("add {0}, {1}", [y, other], y.data + other.data)
        p.output(p.op("relu {0}", [y], np.maximum(y.data, 0), same_type=True), f"{m}x{k}x{n}")
    p.run(tmp_path, target=target)


def linear(batch, rows):
    p = Program()
    weight = p.constant(p.random(1536, 70))
    x = p.input(p.random(batch, rows, 1536), {0, 1})
    p.output(matmul(p, x, weight, {0, 1}), f"{batch}x{rows}")
    return p


def test_dynamic_rows_with_packed_weights(tmp_path):
    model = linear(1, 1).compile(tmp_path)
    for batch, rows in [(0, 5), *itertools.product([1, 3], [*range(1, 22), 127, 300])]:
        linear(batch, rows).check(model)


@pytest.mark.parametrize("level", [0, 2])
def test_batches_broadcast_and_operands_transpose(tmp_path, level):
    p = Program()
    for left, right in [((2, 1), (3,)), ((), (2, 3)), ((2, 3), ()), ((2, 3), (2, 3))]:
        for make in (p.input, p.constant):
            a, b = p.input(p.random(*left, 19, 7)), make(p.random(*right, 21, 19))
            swapped = []
            for x in (a, b):
                order = [*range(x.data.ndim - 2), x.data.ndim - 1, x.data.ndim - 2]
                swapped.append(p.op(f"transpose {{0}} {order}", [x], x.data.transpose(order)))
            p.output(matmul(p, *swapped), f"{left} {right}")
    x = p.input(p.random(20, 20))
    p.output(matmul(p, x, x), "square")
    p.output(matmul(p, p.constant(p.random(50, 20)), p.input(p.random(20, 1))), "vector")
    p.run(tmp_path, opt_level=level)


@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [(np.float16, 1e-3), (np.float64, 1e-14), (np.int8, 0), (np.uint8, 0), (np.int64, 0)],
)
def test_element_types(tmp_path, dtype, tolerance):
    p = Program()
    for make in (p.input, p.constant):
        a, b = p.input(p.random(23, 301, dtype=dtype)), make(p.random(301, 45, dtype=dtype))
        p.output(matmul(p, a, b), make.__name__)
    p.run(tmp_path, tolerance)


def scheduled(schedule):
    p = Program()
    a, b = p.input(p.random(53, 96)), p.input(p.random(96, 75))
    attributes = "{{kiln.schedule = #kiln.schedule<" + schedule + ">}}"
    p.output(matmul(p, a, b, attributes=attributes), "y")
    return p


@pytest.mark.parametrize(
    "schedule",
    [
        "map, tile = [1, 4], task = [5, 22]",
        "contraction, tile = [1, 16], task = [1, 16]",
        "contraction, tile = [2, 16], task = [8, 32], depth = 20, unroll = 5, outer = columns",
        "contraction, tile = [2, 16], task = [6, 48], depth = 32, split = columns, pack = true,"
        " prefetch = true",
        "contraction, tile = [2, 16], task = [6, 16], unroll = 8, stage = true",
        "contraction, tile = [2, 16], task = [10, 32], depth = 40, unroll = 3, outer = columns,"
        " split = columns, pack = true, prefetch = true, stage = true",
    ],
)
def test_any_legal_schedule_gives_the_same_product(tmp_path, schedule):
    scheduled(schedule).run(tmp_path)


@pytest.mark.parametrize("outer", ["rows", "columns"])
@pytest.mark.parametrize("depth", [0, 16])
def test_a_long_epilogue_runs_from_scratch(tmp_path, outer, depth):
    schedule = f"contraction, tile = [2, 16], task = [4, 48], depth = {depth}, outer = {outer}"
    attributes = "{{kiln.schedule = #kiln.schedule<" + schedule + ">}}"

    def program(rows, columns, axes):
        p = Program()
        a = p.input(p.random(rows, 32) / 4, axes & {0})
        y = matmul(p, a, p.input(p.random(32, columns), axes & {1}), axes, attributes=attributes)
        p.output(p.op("tanh {0}", [y], np.tanh(y.data), axes, same_type=True), "y")
        return p

    model = program(2, 2, {0, 1}).compile(tmp_path)
    for rows, columns in [(1, 1), (3, 16), (9, 47), (7, 96), (5, 131)]:
        program(rows, columns, {0, 1}).check(model)
    program(9, 131, set()).run(tmp_path)


@pytest.mark.parametrize("threads", [1, 3])
def test_staged_rows_never_outlive_their_launch(tmp_path, threads):
    """Each launch, run and batch has the same rows as the last, but other values in them."""
    schedule = "contraction, tile = [2, 16], task = [8, 16], unroll = 4, stage = true"
    attributes = "{{kiln.schedule = #kiln.schedule<" + schedule + ">}}"

    def program(seed, batch):
        p = Program(seed)
        x, w = p.input(p.random(batch, 7, 64), {0}), p.input(p.random(batch, 64, 64) / 8, {0})
        for _ in range(3):
            x = matmul(p, x, w, {0}, attributes=attributes)
        p.output(x, "y")
        return p

    model = program(0, 1).compile(tmp_path, threads=threads)
    for seed, batch in enumerate([1, 1, 3]):
        program(seed, batch).check(model)


def test_an_illegal_schedule_is_refused(tmp_path):
    with pytest.raises(kiln.Error, match=r"illegal schedule: the tile needs \d+ vector registers"):
        scheduled("contraction, tile = [40, 16], task = [40, 16]").compile(tmp_path)


def test_bits_do_not_depend_on_the_thread_count(tmp_path):
    p = linear(2, 100)
    feed = {"in0": p.inputs[0].data}
    one, three = (next(iter(p.compile(tmp_path, threads=n).run(feed).values())) for n in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("target", runnable_targets())
def test_few_rows_by_a_large_input_take_it_in_short_steps(tmp_path, target):
    def product(rows, depth, columns):
        p = Program()
        x, w = p.input(p.random(rows, depth), {0, 1}), p.input(p.random(depth, columns), {0, 1})
        exact = np.float32(np.float64(x.data) @ w.data)
        p.output(p.op("matmul {0}, {1}", [x, w], exact, {0, 1}), "y")
        return p

    model = product(2, 2, 2).compile(tmp_path, target=target)
    for shape in [(1, 0, 9), (1, 7, 1), (1, 301, 2100), (3, 16, 70), (4, 1001, 1025)]:
        product(*shape).check(model)


@pytest.mark.parametrize("dynamic", [(), {0}])
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_many_rows_share_a_widened_panel(tmp_path, dtype, dynamic):
    def product(rows):
        p = Program()
        x = p.input(p.rng.integers(-2, 3, (rows, 2600)).astype(dtype), dynamic)
        w = p.constant(Program(1).rng.integers(-2, 3, (2600, 203)).astype(dtype))
        exact = (np.float32(x.data) @ np.float32(w.data)).astype(dtype)
        p.output(p.op("matmul {0}, {1}", [x, w], exact, dynamic), "y")
        return p

    model = product(75).run(tmp_path, 0)
    for rows in (1, 15, 16) if dynamic else ():
        product(rows).check(model, 0)
