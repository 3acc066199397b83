"""Convolution and pooling, against NumPy."""

import itertools

import numpy as np
import pytest
from kernels import Program, runnable_targets

TARGETS = runnable_targets()
SMALL = range(1, 9)


def windows(x, window, strides, dilations, pads, value):
    """[N, C, position..., window...] of a padded image."""
    rank = len(window)
    x = np.pad(
        x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)], constant_values=value
    )
    spans = [(w - 1) * d + 1 for w, d in zip(window, dilations, strict=True)]
    view = np.lib.stride_tricks.sliding_window_view(x, spans, range(2, 2 + rank))
    return view[(..., *(slice(None, None, step) for step in [*strides, *dilations]))]


def geometry(rank, strides=None, dilations=None, pads=None):
    lists = [strides or [1] * rank, dilations or [1] * rank, pads or [0] * 2 * rank]
    strides, dilations, pads = ([int(v) for v in values] for values in lists)
    return (strides, dilations, pads), f"strides {strides} dilations {dilations} pads {pads}"


def conv(p, x, w, groups=1, dynamic=(), **options):
    rank = x.data.ndim - 2
    lists, text = geometry(rank, **options)
    view = windows(x.data.astype(np.float64), w.data.shape[2:], *lists, 0)
    axes = [1, *range(-rank, 0)]
    parts = zip(np.split(view, groups, 1), np.split(w.data, groups), strict=True)
    y = np.concatenate([np.tensordot(v, f, (axes, axes)) for v, f in parts], -1)
    y = np.moveaxis(y, -1, 1).astype(x.data.dtype)
    return p.op(f"conv {{0}}, {{1}} {text} groups {groups}", [x, w], y, dynamic)


def pool(p, kind, x, window, dynamic=(), **options):
    lists, text = geometry(len(window), **options)
    view = windows(x.data, window, *lists, -np.inf if kind == "max" else 0)
    y = getattr(view, kind)(tuple(range(-len(window), 0)))
    return p.op(f"pool {kind} {{0}} window {window} {text}", [x], y, dynamic)


def relu(p, x, dynamic=()):
    return p.op("relu {0}", [x], np.maximum(x.data, 0), dynamic, same_type=True)


@pytest.mark.parametrize("target", TARGETS[-2:])
def test_every_small_size(tmp_path, target):
    """Each of channels, filters, height, width and window meets each size of the others."""
    p = Program()
    for i, j in itertools.product(range(8), repeat=2):
        channels, filters, height = i + 1, j + 1, (i + j) % 8 + 1
        width, size = (i + 3 * j) % 8 + 1, (3 * i + j) % 8 + 1
        x = p.input(p.random(1 + i % 2, channels, height, width))
        w = p.constant(p.random(filters, channels, size, 9 - size))
        pads = [size // 2, 4 - size // 2] * 2
        p.output(conv(p, x, w, pads=pads), f"{x.type} {w.type}")
    for channels in SMALL:
        x, w = p.input(p.random(1, channels, channels, 9 - channels)), p.random(channels, 1, 3, 3)
        p.output(conv(p, x, p.constant(w), channels, pads=[1] * 4), f"depthwise {channels}")
    p.run(tmp_path, target=target)


@pytest.mark.parametrize(("target", "level"), [*((t, 2) for t in TARGETS), ("native", 0)])
def test_random_geometry(tmp_path, target, level):
    p = Program(seed=2)
    for index in range(24):
        rank = [2, 2, 1, 3][index % 4]
        groups, channels, filters = [
            (1, *p.rng.integers(1, 70, 2)),
            (p.rng.integers(2, 50), 1, 1),
            (p.rng.integers(2, 5), *p.rng.integers(1, 20, 2)),
        ][index % 3]
        window = p.rng.integers(1, 4, rank)
        x = p.input(p.random(2, groups * channels, *p.rng.integers(5, 30 // rank, rank)))
        make = p.input if index % 5 == 0 else p.constant
        w = make(p.random(groups * filters, channels, *window))
        options = {
            "strides": list(p.rng.integers(1, 4, rank)),
            "dilations": list(p.rng.integers(1, 3, rank)),
            "pads": list(p.rng.integers(0, 3, 2 * rank)),
        }
        y = conv(p, x, w, groups, **options)
        bias = p.constant(p.random(groups * filters, *[1] * rank))
        y = p.op("add {0}, {1}", [y, bias], y.data + bias.data)
        p.output(relu(p, y), f"{x.type} {w.type} {groups}")
    p.run(tmp_path, target=target, opt_level=level)


def network(batch, height, width, dynamic):
    """Layers that write into each other's padded buffers, one also read as a residual."""
    p = Program()
    shapes = [(20, 3, 3, 3), (20, 20, 3, 3), (20, 1, 3, 3), (9, 20, 1, 1)]
    first, dense, depthwise, pointwise = (p.constant(p.random(*s) / 4) for s in shapes)
    same = {"pads": [1] * 4, "dynamic": dynamic}
    x = p.input(p.random(batch, 3, height, width), dynamic)
    x = pool(p, "max", relu(p, conv(p, x, first, **same), dynamic), [3, 3], strides=[2, 2], **same)
    y = conv(p, conv(p, x, dense, **same), depthwise, 20, **same)
    y = p.op("add {0}, {1}", [x, y], x.data + y.data, dynamic)
    p.output(pool(p, "mean", conv(p, y, pointwise, dynamic=dynamic), [2, 3], **same), "y")
    return p


@pytest.mark.parametrize("target", TARGETS)
def test_one_build_serves_every_image_size(tmp_path, target):
    model = network(1, 1, 1, {0, 2, 3}).compile(tmp_path, target=target)
    for height, width in [*itertools.product(SMALL, repeat=2), (33, 47), (100, 9)]:
        network(1 + height % 3, height, width, {0, 2, 3}).check(model)


def test_static_network(tmp_path):
    network(2, 37, 50, ()).run(tmp_path)


def depthwise_layers(height, width, dynamic):
    p = Program()
    weights = [p.constant(p.random(c, 1, k, k) / k) for c, k in [(128, 7), (20, 5), (9, 3)]]
    for w, stride, dilation in zip(weights, [1, 2, 1], [1, 1, 2], strict=True):
        channels, _, size, _ = w.data.shape
        x = relu(p, p.input(p.random(2, channels, height, width), dynamic), dynamic)
        steps = {"strides": [stride] * 2, "dilations": [dilation] * 2}
        y = conv(p, x, w, channels, dynamic, pads=[size // 2 * dilation] * 4, **steps)
        p.output(p.op("tanh {0}", [y], np.tanh(y.data), dynamic, same_type=True), w.type)
    return p


def test_depthwise_windows_slide_along_lines_of_any_length(tmp_path):
    model = depthwise_layers(1, 1, {2, 3}).compile(tmp_path)
    for width in [*range(1, 26), 57]:
        depthwise_layers(1 + width % 5, width, {2, 3}).check(model)
    depthwise_layers(11, 23, ()).run(tmp_path)


def test_windows_that_barely_overlap_are_staged(tmp_path):
    p = Program()
    x, w = p.input(p.random(1, 512, 61)), p.constant(p.random(1030, 512, 3) / 30)
    p.output(conv(p, relu(p, x), w, strides=[2]), "y")
    assert any("stage = true" in k.schedule for k in p.run(tmp_path).kernels)


def test_deep_convolution_runs_in_slices(tmp_path):
    p = Program()
    x, w = p.input(p.random(1, 400, 7, 7)), p.constant(p.random(100, 400, 3, 3))
    p.output(conv(p, x, w, pads=[1] * 4), "y")
    p.run(tmp_path)


def winograd(batch, height, width, schedule, dynamic=()):
    p = Program()
    weight, bias = p.constant(p.random(37, 21, 3, 3)), p.constant(p.random(37))
    x = p.input(p.random(batch, height, width, 21), dynamic)
    view = windows(np.moveaxis(x.data, 3, 1).astype(np.float64), [3, 3], [1, 1], [1, 1], [1] * 4, 0)
    data = np.float32(np.tensordot(view, weight.data, ([1, 4, 5], [1, 2, 3])))
    text = "conv {0}, {1} strides [1, 1] dilations [1, 1] pads [1, 1, 1, 1] channels_last"
    text += " {{kiln.schedule = #kiln.schedule<" + schedule + ", pack = true, prefetch = true>}}"
    y = p.op(text, [x, weight], data, dynamic)
    y = p.op("add {0}, {1}", [y, bias], y.data + bias.data, dynamic)
    p.output(relu(p, y, dynamic), f"{batch}x{height}x{width}")
    return p


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("strategy", ["winograd2", "winograd4"])
def test_winograd_at_every_size(tmp_path, strategy, target):
    """The tolerance is the bound that docs/code-generation.md states."""
    schedule = f"{strategy}, tile = [2, 16], task = [6, 32], unroll = 2"
    model = winograd(1, 1, 1, schedule, {0, 1, 2}).compile(tmp_path, target=target)
    assert strategy in model.kernels[-1].schedule
    for height, width in [*itertools.product(range(1, 10), repeat=2), (33, 47)]:
        winograd(height % 3, height, width, schedule, {0, 1, 2}).check(model, 5e-6)
    for height, width in [(2, 3), (8, 13), (14, 7)]:
        winograd(2, height, width, schedule).run(tmp_path, 5e-6, target=target)


def test_winograd_is_chosen_only_where_it_pays_and_is_allowed(tmp_path):
    def uses_winograd(channels, strides, **options):
        p = Program()
        x, w = p.input(p.random(1, channels, 30, 30)), p.constant(p.random(64, channels, 3, 3))
        p.output(conv(p, x, w, strides=strides, pads=[1] * 4), "y")
        return any("winograd" in k.schedule for k in p.run(tmp_path, 5e-6, **options).kernels)

    assert uses_winograd(64, [1, 1])
    assert not uses_winograd(64, [1, 1], winograd=False)
    assert not uses_winograd(64, [2, 1])
    assert not uses_winograd(2, [1, 1])


@pytest.mark.parametrize("target", TARGETS)
def test_narrow_groups(tmp_path, target):
    p = Program()
    for (width, groups), window, options in zip(
        [(2, 11), (4, 16), (4, 3), (8, 5), (2, 2), (4, 9)],
        [(3, 3), (3, 3), (1, 1), (3, 2), (5,), (2, 11)],
        [{"pads": [1] * 4}, {"strides": [2, 2]}, {}, {"dilations": [1, 2]}, {}, {}],
        strict=True,
    ):
        for dynamic in [(), {0, 2, 3}]:
            x = p.random(2, width * groups, *(9, 13)[-len(window) :])
            x[0, width, 3] = np.nan
            w = p.constant(p.random(width * groups, width, *window))
            p.output(
                conv(p, p.input(x, dynamic), w, groups, dynamic, **options), f"{width} {window}"
            )
    p.run(tmp_path, target=target)


@pytest.mark.parametrize("kind", ["max", "sum", "mean"])
def test_windows_that_are_larger_than_the_image(tmp_path, kind):
    p = Program()
    for dynamic in [(), {2, 3}]:
        x = p.input(p.random(2, 3, 5, 7), dynamic)
        for window, options in [
            ([150, 150], {"strides": [150, 150], "pads": [0, 0, 145, 143]}),
            ([9, 12], {"strides": [2, 3], "pads": [8, 7, 2, 6]}),
            ([6, 4], {"dilations": [2, 3], "pads": [4, 0, 3, 4]}),
        ]:
            p.output(pool(p, kind, x, window, dynamic, **options), f"{window}")
    p.run(tmp_path)


@pytest.mark.parametrize("dynamic", [(), {2, 3}])
def test_a_window_of_any_size_takes_no_memory(tmp_path, dynamic):
    p = Program()
    x = p.input(p.random(1, 8, 7, 7), dynamic)
    text = "pool max {0} window [2000, 2000] strides [2000, 2000] dilations [1, 1]"
    y = x.data.max((2, 3), keepdims=True)
    p.output(p.op(text + " pads [0, 0, 1993, 1993]", [x], y, dynamic), "y")
    assert all("pad" not in kernel.name for kernel in p.run(tmp_path).kernels)
