"""Reductions, norms and data movement, fused with their neighbours, against NumPy."""

import itertools

import numpy as np
import pytest
from kernels import Program, runnable_targets

AXES = [[0], [1], [2], [0, 1], [0, 2], [1, 2], [0, 1, 2]]
SHAPES = [(1, 1, 1), (3, 1, 5), (2, 9, 1), (5, 7, 33), (2, 70, 3), (40, 3, 1000)]


def reductions(shape, dynamic):
    p = Program()
    a, b = (
        p.input(p.random(*shape), dynamic),
        p.input(p.random(*shape[1:]), {d - 1 for d in dynamic}),
    )
    for axes, kind in zip(AXES, itertools.cycle(["sum", "max", "mean", "min"])):
        scale = p.constant(np.float32([len(p.lines)]))
        x = p.op("mul {0}, {1}", [a, scale], a.data * scale.data, dynamic)
        x = p.op("add {0}, {1}", [x, b], x.data + b.data, dynamic)
        data = getattr(x.data.astype(np.float64), kind)(tuple(axes), keepdims=True)
        y = p.op(f"reduce {kind} {{0}} axes {axes}", [x], np.float32(data), {*dynamic} - {*axes})
        p.output(y, f"{kind} {axes} {shape}")
    for axes in AXES:
        x = a.data.astype(np.float64)
        for name, centred in [("rms", x), ("layer", x - x.mean(tuple(axes), keepdims=True))]:
            data = np.float32(
                centred / np.sqrt((centred**2).mean(tuple(axes), keepdims=True) + 0.01)
            )
            y = p.op(
                f"{name}_norm {{0}} axes {axes} epsilon 0.01", [a], data, dynamic, same_type=True
            )
            p.output(
                p.op("mul {0}, {1}", [y, b], y.data * b.data, dynamic), f"{name} {axes} {shape}"
            )
    for axis in range(3):
        data = np.exp(a.data) / np.exp(a.data).sum(axis, keepdims=True)
        y = p.op(f"softmax {{0}} axis {axis}", [a], data, dynamic, same_type=True)
        p.output(y, f"softmax {axis} {shape}")
    return p


@pytest.mark.parametrize("shape", SHAPES)
def test_static_reductions(tmp_path, shape):
    reductions(shape, ()).run(tmp_path)


@pytest.mark.parametrize("target", runnable_targets())
def test_dynamic_reductions(tmp_path, target):
    model = reductions((2, 2, 2), {0, 1, 2}).compile(tmp_path, target=target)
    for shape in [*SHAPES, *itertools.product([1, 4], [2, 8], range(1, 42, 3))]:
        reductions(shape, {0, 1, 2}).check(model)


def movements(shape, dynamic, dtype):
    p = Program()
    a, b = (p.input(p.random(*shape, dtype=dtype), dynamic) for _ in range(2))
    for order in itertools.permutations(range(3)):
        moved = {order.index(axis) for axis in dynamic}
        y = p.op(f"transpose {{0}} {list(order)}", [a], a.data.transpose(order), moved)
        p.output(p.op("add {0}, {1}", [y, y], y.data + y.data, moved), f"transpose {order}")
    for axis in range(3):
        data = np.concatenate([a.data, b.data, a.data], axis)
        p.output(
            p.op(f"concat {{0}}, {{1}}, {{2}} axis {axis}", [a, b, a], data, dynamic), "concat"
        )
        indices = p.input(p.rng.integers(-shape[axis], shape[axis], 11))
        data = np.take(a.data, indices.data, axis)
        y = p.op(f"gather {{0}}, {{1}} axis {axis}", [a, indices], data, {*dynamic} - {axis})
        p.output(y, f"gather {axis}")
    return p


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.int64])
def test_data_movement(tmp_path, dtype):
    movements((5, 7, 33), (), dtype).run(tmp_path, 0)
    model = movements((2, 2, 2), {0, 1, 2}, dtype).compile(tmp_path)
    for shape in SHAPES:
        movements(shape, {0, 1, 2}, dtype).check(model, 0)


@pytest.mark.parametrize("level", [0, 2])
@pytest.mark.parametrize("dynamic", [(), {0, 1, 2}])
def test_long_sums_do_not_drift(tmp_path, dynamic, level):
    """Added in order in f32, these would be off by more than 1e-4."""
    p = Program()
    for shape, axes in [
        ((500, 401, 9), [0, 1]),
        ((2, 1000, 4001), [1, 2]),
        ((900, 3, 700), [0, 2]),
    ]:
        x = p.input(np.full(shape, 0.1, np.float32), dynamic)
        data = np.float32(x.data.sum(tuple(axes), np.float64, keepdims=True))
        p.output(p.op(f"reduce sum {{0}} axes {axes}", [x], data, {*dynamic} - {*axes}), x.type)
    p.run(tmp_path, 4e-6, opt_level=level)


@pytest.mark.parametrize("widths", [(16, 32, 64), (16, 5, 19, 8), (8, 8, 3)])
def test_concatenation_with_seams_between_and_within_vectors(tmp_path, widths):
    p = Program()
    parts = [p.input(p.random(5, width)) for width in widths]
    names = ", ".join(f"{{{i}}}" for i in range(len(parts)))
    p.output(p.op(f"concat {names} axis 1", parts, np.hstack([x.data for x in parts])), "y")
    p.run(tmp_path)


@pytest.mark.parametrize("dynamic", [(), {0, 1, 2}])
def test_rows_walked_in_strips(tmp_path, dynamic):
    p = Program()
    x = p.input(p.random(3, 11, 5, 9), dynamic)
    schedule = "{{kiln.schedule = #kiln.schedule<map, tile = [1, 4], task = [7, 8], depth = 4>}}"
    y = p.op("transpose {0} [0, 2, 1, 3] " + schedule, [x], x.data.swapaxes(1, 2), dynamic)
    p.output(y, "y")
    assert "depth = 4" in p.run(tmp_path).kernels[0].schedule


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("target", runnable_targets())
def test_transposes_by_squares(tmp_path, target, dtype):
    def transposes(shape, dynamic):
        p = Program()
        x, y = (p.input(p.random(*s, dtype=dtype), dynamic) for s in (shape, shape[::-1]))
        turned = p.op("transpose {0} [2, 1, 0]", [x], x.data.T, dynamic)
        p.output(p.op("max {0}, {1}", [turned, y], np.maximum(x.data.T, y.data), dynamic), "y")
        return p

    model = transposes((149, 2, 70), ()).run(tmp_path, 0, target=target)
    assert "tile = [64," in model.kernels[0].schedule
    model = transposes((2, 2, 2), {0, 1, 2}).compile(tmp_path, target=target)
    for shape in [(1, 1, 1), (3, 2, 64), (16, 1, 5), (131, 3, 197)]:
        transposes(shape, {0, 1, 2}).check(model, 0)


@pytest.mark.parametrize("target", runnable_targets())
def test_a_maximum_keeps_a_nan_from_any_place(tmp_path, target):
    p = Program()
    x = p.input(np.where(np.eye(45, 43), np.nan, p.random(45, 43)))
    y = p.input(p.random(45, 43))
    for kind, pick in [("max", np.maximum), ("min", np.minimum)]:
        for a, b in [(x, y), (y, x)]:
            p.output(p.op(f"{kind} {{0}}, {{1}}", [a, b], pick(a.data, b.data)), kind)
        rows = pick.reduce(x.data, 1, keepdims=True)
        p.output(p.op(f"reduce {kind} {{0}} axes [1]", [x], rows), f"{kind} of rows")
    p.run(tmp_path, 0, target=target)


@pytest.mark.parametrize(("offset", "step"), [(1, 2), (0, 2), (63, -1)])
def test_strided_slices_end_with_their_tensor(tmp_path, offset, step):
    p = Program()
    x = p.input(p.random(3, 64))
    data = x.data[:, offset::step]
    layout = f"offsets [0, {offset}] sizes {list(data.shape)} strides [1, {step}]"
    y = p.op(f"slice {{0}} {layout}", [x], data)
    p.lines[-1] = p.lines[-1].replace(f"({x.type})", x.type)
    p.output(y, "y")
    p.run(tmp_path, 0)


def test_a_softmax_too_long_for_scratch(tmp_path):
    def softmax(length):
        p = Program()
        x = p.input(p.random(2, length), {1})
        exps = np.exp(np.float64(x.data))
        shares = np.float32(exps / exps.sum(1, keepdims=True))
        p.output(p.op("softmax {0} axis 1", [x], shares, {1}, same_type=True), "y")
        return p

    model = softmax(1).compile(tmp_path)
    for p in map(softmax, (2**20 - 1, 2**20 + 5)):
        np.testing.assert_allclose(model(p.inputs[0].data), p.outputs[0][0].data, rtol=1e-5)
