"""Kernels that store more than one value, against NumPy."""

import numpy as np
import pytest
from kernels import Program

on_both = pytest.mark.parametrize(
    "options", [{}, {"target": "sm_80", "device": "emulator"}], ids=["cpu", "gpu"]
)


def kernel_names(model):
    return [kernel.name for kernel in model.kernels if "_rows" not in kernel.name]


def dense(p, rows, depth, dynamic, is_constant=True):
    """A matmul whose sums, and two functions of them, are all needed."""
    x = p.input(p.random(rows, depth), dynamic)
    w = (p.constant if is_constant else p.input)(Program(1).random(depth, 70))
    sums = p.op("matmul {0}, {1}", [x, w], np.float32(np.float64(x.data) @ w.data), dynamic)
    active = p.op("relu {0}", [sums], np.maximum(sums.data, 0), dynamic, same_type=True)
    both = p.op("sub {0}, {1}", [active, sums], active.data - sums.data, dynamic)
    for value in (sums, active, both):
        p.output(value, "dense")
    return p


@on_both
@pytest.mark.parametrize("depth", [33, 3000])
def test_a_matmul_stores_its_sums_and_their_activation(tmp_path, options, depth):
    model = dense(Program(), 19, depth, ()).run(tmp_path, **options)
    assert sum("matmul" in name and "slices" not in name for name in kernel_names(model)) == 1
    assert not any(name.startswith(("relu", "sub")) for name in kernel_names(model))


def test_variants_for_few_rows_store_every_result(tmp_path):
    """On every CPU, few rows gain from not packing weights that are an input."""
    model = dense(Program(), 2, 64, {0}, is_constant=False).compile(tmp_path)
    assert {kernel.name for kernel in model.kernels} >= {"matmul_relu_sub", "matmul_relu_sub_rows4"}
    for rows in (0, 1, 3, 40):
        dense(Program(), rows, 64, {0}, is_constant=False).check(model)


@on_both
@pytest.mark.parametrize("dynamic", [(), {0, 1}], ids=["static", "dynamic"])
def test_a_norm_stores_the_sum_that_it_reads(tmp_path, options, dynamic):
    p = Program()
    x, y = (p.input(p.random(5, 37), dynamic) for _ in range(2))
    total = p.op("add {0}, {1}", [x, y], x.data + y.data, dynamic)
    exps = np.exp(total.data)
    shares = exps / exps.sum(1, keepdims=True)
    p.output(p.op("softmax {0} axis 1", [total], shares, dynamic, same_type=True), "softmax")
    p.output(total, "sum")
    assert len(kernel_names(p.run(tmp_path, **options))) == 1


@on_both
def test_a_result_need_not_follow_from_the_product(tmp_path, options):
    p = Program()
    x, w, z = p.input(p.random(9, 20)), p.constant(p.random(20, 33)), p.input(p.random(9, 33))
    side = p.op("relu {0}", [z], np.maximum(z.data, 0), same_type=True)
    sums = p.op("matmul {0}, {1}", [x, w], x.data @ w.data)
    p.output(p.op("add {0}, {1}", [sums, side], sums.data + side.data), "sum")
    p.output(side, "side")
    (kernel,) = p.run(tmp_path, **options).kernels
    assert "contraction" in kernel.schedule
