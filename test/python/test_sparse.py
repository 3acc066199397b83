"""Weights with blocks of zeros, which the CPU skips."""

import numpy as np
import pytest
import test_integer_kernels as integers
from kernels import Program, runnable_targets
from test_convolution import conv, relu

TARGETS = runnable_targets()


def prune(p, weights, block, density):
    """Keeps each block of the last two dimensions with the probability `density`."""
    counts = [-(-size // side) for size, side in zip(weights.shape, block, strict=True)]
    mask = np.kron(p.rng.random(counts) < density, np.ones(block, bool))
    return weights * mask[: weights.shape[0], : weights.shape[1]]


def matmul(p, x, w, dynamic=()):
    with np.errstate(invalid="ignore"):
        y = (x.data[..., None].astype(np.float64) * w).sum(-2).astype(np.float32)
    return p.op("matmul {0}, {1}", [x, p.constant(w)], y, dynamic)


def are_sparse(model):
    return ["sparse" in schedule for schedule in integers.schedules(model)]


@pytest.mark.parametrize("target", TARGETS)
def test_blocks_of_any_shape(tmp_path, target):
    p = Program()
    for block, (m, k, n) in [
        ((16, 16), (13, 403, 131)),
        ((1, 16), (1, 301, 64)),
        ((4, 32), (50, 256, 100)),
        ((32, 64), (7, 700, 257)),
    ]:
        w = prune(p, p.random(k, n), block, 0.2)
        p.output(relu(p, matmul(p, p.input(p.random(m, k)), w)), f"{block}")
    assert all(are_sparse(p.run(tmp_path, target=target)))


def test_only_what_pays_is_skipped(tmp_path):
    """Layers of one shape share a kernel, unless they differ in this."""
    p = Program()
    for block, density in [((16, 16), 0.2), ((16, 16), 1), ((16, 16), 0.1)]:
        w = prune(p, p.random(256, 128), block, density)
        p.output(matmul(p, p.input(p.random(9, 256)), w), f"{density}")
    scattered = prune(p, p.random(256, 64), (1, 1), 0.5)
    p.output(matmul(p, p.input(p.random(9, 256)), scattered), "scattered")
    assert are_sparse(p.run(tmp_path)) == [True, False, True, False]


def test_the_zeros_are_not_stored(tmp_path):
    p = Program()
    w = prune(p, p.random(512, 512), (16, 16), 0.2)
    p.output(matmul(p, p.input(p.random(4, 512)), w), "y")
    p.run(tmp_path).save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < 0.3 * w.nbytes


def any_rows(rows):
    p = Program()
    w = prune(p, p.random(200, 70), (8, 16), 0.2)
    w[:, 16:32] = 0
    p.output(matmul(p, p.input(p.random(rows, 200), {0}), w, {0}), "y")
    return p


def test_any_number_of_rows(tmp_path):
    model = any_rows(1).compile(tmp_path, threads=2)
    assert are_sparse(model) == [True]
    for rows in [*range(15), 700]:
        any_rows(rows).check(model)


@pytest.mark.parametrize("target", TARGETS)
def test_nan_and_infinity_act_as_with_dense_weights(tmp_path, target):
    p = Program()
    x, w = p.random(9, 250), prune(p, p.random(250, 70), (16, 32), 0.2)
    w[:16], w[32:48], w[48:64, :32], w[48:64, 32:] = 0, p.random(16, 70), 1, 0
    x[1, 3], x[2, 5], x[3, 40], x[4, 50], x[5, 40] = np.nan, np.inf, np.inf, -np.inf, np.nan
    x[6, [40, 41]], x[7, [40, 50]], x[8, 249] = np.inf, np.inf, np.inf
    y = matmul(p, p.input(x), w)
    assert np.isinf(y.data[3]).all()
    assert np.isinf(y.data[4]).sum() == 32
    p.output(y, "y")
    assert are_sparse(p.run(tmp_path, target=target)) == [True]


@pytest.mark.parametrize("kind", ["s8", "s4"])
def test_floats_by_integers(tmp_path, kind):
    p = Program()
    x, w = p.random(5, 515), prune(p, integers.draw(p, kind, 515, 70), (16, 32), 0.1)
    x[1, 0] = np.inf
    with np.errstate(invalid="ignore"):
        y = np.float32(np.einsum("mk,kn->mn", np.float64(x), w))
    p.output(p.op("quantized_matmul {0}, {1}", [p.input(x), p.constant(w)], y), kind)
    assert are_sparse(p.run(tmp_path)) == [True]


def test_convolution(tmp_path):
    p = Program()
    mask = prune(p, np.ones((64, 96), np.float32), (16, 8), 0.15)[..., None, None]
    for window, pad in [(1, 0), (3, 1)]:
        w = p.constant(p.random(64, 96, window, window) * mask)
        x = p.input(p.random(2, 96, 7, 9))
        p.output(conv(p, x, w, strides=[2, 1], pads=[pad] * 4), f"{window}")
    assert all(are_sparse(p.run(tmp_path)))


@pytest.mark.parametrize("lhs", ["u8", "s8", "s16"])
def test_integers(tmp_path, lhs):
    p = Program()
    w = prune(p, integers.draw(p, "s8", 515, 70), (16, 16), 0.15)
    p.output(integers.matmul(p, p.input(integers.draw(p, lhs, 11, 515)), p.constant(w)), lhs)
    assert are_sparse(p.run(tmp_path)) == [True]
