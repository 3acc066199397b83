"""Executes models on which the graph passes fire, and compares them with ONNX Runtime."""

import collections
import re
import subprocess

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import kiln
from scripts.shell import BUILD

f32, i64 = np.float32, np.int64


class Graph:
    """Builds an ONNX model: `g.Add(x, array)` adds a node, and an initializer for the array."""

    def __init__(self, folder, dynamic):
        self.folder, self.dynamic, self.rng = folder, dynamic, np.random.default_rng(0)
        self.nodes, self.inputs, self.weights, self.feed = [], [], [], {}

    def random(self, *shape):
        return self.rng.standard_normal(shape).astype(f32)

    def input(self, value, symbols=("batch",)):
        name, shape = f"x{len(self.inputs)}", list(value.shape)
        if self.dynamic:
            shape[: len(symbols)] = symbols
        element = helper.np_dtype_to_tensor_dtype(value.dtype)
        self.inputs.append(helper.make_tensor_value_info(name, element, shape))
        self.feed[name] = value
        return name

    def constant(self, value):
        self.weights.append(numpy_helper.from_array(np.asarray(value), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def __getattr__(self, kind):
        def add(*operands, **attributes):
            names = [x if isinstance(x, str) else self.constant(x) for x in operands]
            self.nodes.append(helper.make_node(kind, names, [f"y{len(self.nodes)}"], **attributes))
            return self.nodes[-1].output[0]

        return add

    def batch_norm(self, x, channels):
        scale, bias, mean, variance = self.random(4, channels)
        return self.BatchNormalization(x, scale, bias, mean, abs(variance), epsilon=0.1)

    def save(self, *outputs, opset):
        results = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", self.inputs, results, self.weights)
        path = self.folder / "model.onnx"
        onnx.save(
            helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10),
            path,
        )
        return path

    def check(self, *outputs, opset=17):
        """Compares the results, and counts the ops that the graph stage ends with."""
        path = self.save(*outputs, opset=opset)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        expected = onnxruntime.InferenceSession(path, options).run(None, self.feed)
        for got, want in zip(kiln.compile(path).run(self.feed).values(), expected, strict=True):
            scale = np.abs(want[np.isfinite(want)]).max(initial=0) if want.dtype == f32 else 0
            np.testing.assert_allclose(got, want, 1e-5, 1e-5 * scale, strict=True)

        return collections.Counter(re.findall(r"= kiln\.(\w+) ", self.stop_after("graph")))

    def stop_after(self, stage):
        path, text = self.folder / "model.onnx", self.folder / "stage.mlir"
        command = ["compile", path, "--stop-after", stage, "--emit", "mlir", "-o", text]
        subprocess.run([BUILD / "bin/kiln", *command], check=True)
        return text.read_text()

    def get_launches(self):
        """The kernels that the model last checked runs, without the numbers in their names."""
        return re.findall(r"launch @kernels::@([a-z_]*[a-z])", self.stop_after("fusion"))


@pytest.fixture(params=["static", "dynamic"])
def g(request, tmp_path):
    return Graph(tmp_path, dynamic=request.param == "dynamic")


def test_identities_keep_nan_and_infinity(g):
    x = g.input(f32([np.nan, np.inf, -np.inf, 0, -0.0, 1.5, -2, 7]))
    same = g.Div(g.Mul(f32(1), g.Sub(g.Add(x, f32(0)), f32(0))), f32(1))
    powers = [g.Pow(x, f32(exponent)) for exponent in (2, 3, 4, 0.5, -0.5, -1)]
    ops = g.check(g.Neg(same), g.Mul(x, f32(0)), g.Sub(x, x), g.Div(x, f32(4)), *powers)
    assert (ops["add"], ops["pow"]) == (0, 0)


def test_batch_norms_with_shared_weights(g):
    weight, bias = g.constant(g.random(6, 2, 3, 3)), g.constant(g.random(6))
    padded = [
        g.Pad(g.input(g.random(2, 4, n, n)), i64([0, 0, 1, 0, 0, 0, 2, 1])) for n in (5, 4, 3)
    ]
    a, b, c = (g.Conv(x, weight, bias, group=2, pads=[0, 1, 0, 0]) for x in padded)
    ops = g.check(g.batch_norm(a, 6), g.batch_norm(b, 6), c)
    assert (ops["batch_norm"], ops["mul"], ops["pad"], ops["add"]) == (0, 0, 0, 3)


def test_constants_after_a_transposed_weight(g):
    y = g.Gemm(g.input(g.random(3, 70)), g.random(80, 70), g.random(80), transB=1, alpha=0.3)
    y = g.Sub(g.Mul(g.random(80), g.batch_norm(y, 80)), g.random(80))
    ops = g.check(y)
    assert (ops["mul"], ops["sub"], ops["add"]) == (0, 0, 1)


def test_layout_follows_convolutions(g):
    x = g.Conv(g.input(g.random(2, 3, 9, 8)), g.random(4, 3, 3, 3), pads=[1, 1, 1, 1])
    gate = g.Sigmoid(g.Conv(g.GlobalAveragePool(x), g.random(4, 4, 1, 1)))
    x = g.Concat(g.Mul(x, gate), g.Softmax(x, axis=1), axis=1)
    x = g.Pad(
        g.Slice(x, i64([7, 1]), i64([0, 7]), i64([1, 3]), i64([-2, 1])),
        i64([0, 1, 0, 0, 0, 0, 1, 0]),
        f32(2),
    )
    x = g.Add(g.Gather(x, i64([3, 0, 1, 9, 2]), axis=2), g.random(5, 1, 6))
    x = g.MaxPool(g.batch_norm(x, 5), kernel_shape=[2, 2])
    ops = g.check(g.Flatten(g.GlobalAveragePool(g.Conv(x, g.random(7, 5, 2, 2)))))
    assert ops["transpose"] == 1


def test_patch_embedding(g):
    x = g.Conv(g.input(g.random(2, 3, 8, 12)), g.random(5, 3, 4, 4), g.random(5), strides=[4, 4])
    ops = g.check(g.Transpose(g.Reshape(x, i64([0, 5, -1])), perm=[0, 2, 1]))
    assert ops["transpose"] == 1


IMAGE = ("batch", None, "height", "width", "depth")


def add_image(g, *shape):
    return g.input(g.random(*shape), [s or n for s, n in zip(IMAGE, shape, strict=False)])


def add_group_norm(g, x, form, channels, groups, rank):
    if form == "instance":
        return g.InstanceNormalization(x, *g.random(2, channels))
    if form != "exported":
        parameters = g.random(2, groups if form == 18 else channels)
        return g.GroupNormalization(x, *parameters, num_groups=groups)
    grouped = g.Reshape(x, i64([0, groups, -1]))
    y = g.InstanceNormalization(grouped, np.ones(groups, f32), np.zeros(groups, f32))
    scale, bias = g.random(2, channels, *[1] * rank)
    return g.Add(g.Mul(g.Reshape(y, g.Shape(x)), scale), bias)


@pytest.mark.parametrize(
    ("form", "groups", "pixels"),
    [
        ("exported", 3, (5, 7)),
        ("exported", 1, (9,)),
        ("instance", 12, (3, 4, 5)),
        (18, 4, (5, 7)),
        (21, 2, (6, 3)),
    ],
)
def test_image_norms_keep_channels_last(g, form, groups, pixels):
    window = [1] * len(pixels)
    x = g.Conv(add_image(g, 2, 3, *pixels), g.random(12, 3, *window), g.random(12))
    y = g.Relu(add_group_norm(g, x, form, 12, groups, len(pixels)))
    y = g.Conv(y, g.random(5, 12, *window))
    ops = g.check(y, opset=form if isinstance(form, int) else 17)
    assert (ops["transpose"], ops["layer_norm"]) == (2, 0)


def test_group_norm_far_from_zero(g):
    x = add_image(g, 2, 4, 40, 30)
    g.feed[x] = g.feed[x].round(1) + f32(3000)
    g.feed[x][1, 2, 0, 0] = np.inf
    y = g.Conv(x, np.ones((4, 1, 1, 1), f32), group=4)
    y = g.GroupNormalization(y, np.ones(4, f32), np.zeros(4, f32), num_groups=2)
    grouped = g.feed[x].astype(np.float64).reshape(2, 2, -1)
    with np.errstate(invalid="ignore"):
        centred = grouped - grouped.mean(2, keepdims=True)
        expected = centred / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
    (got,) = kiln.compile(g.save(y, opset=21)).run(g.feed).values()
    # The mean is a few roundings of 3000 off; a variance from raw squares would be wholly wrong.
    np.testing.assert_allclose(got.reshape(2, 2, -1), expected, atol=2e-3)
    assert "kiln.layer_norm" not in g.stop_after("graph")


@pytest.mark.parametrize(("window", "pad"), [(2, 0), (4, 1), (3, 1)])
def test_transposed_convolution_copies_whole_pixels(g, window, pad):
    x = g.Conv(add_image(g, 2, 3, 4, 5), g.random(6, 3, 1, 1))
    weight = g.random(6, 9, window, window)
    x = g.ConvTranspose(x, weight, g.random(9), strides=[2, 2], pads=[pad] * 4)
    x = g.Relu(add_group_norm(g, x, "exported", 9, 3, 2))
    ops = g.check(g.Conv(x, g.random(4, 9, 3, 3)))
    assert ops["transpose"] == 3
    assert re.search(r"transpose %\w+ \[0, 1, 3, 2, 4, 5\]", g.stop_after("graph"))


@pytest.mark.parametrize("mode", ["CRD", "DCR"])
def test_pixel_shuffle_after_an_epilogue(g, mode):
    x = g.Conv(add_image(g, 2, 3, 4, 5), g.random(45, 3, 1, 1), g.random(45))
    x = g.DepthToSpace(g.Mul(g.Relu(x), g.random(45, 1, 1)), blocksize=3, mode=mode)
    ops = g.check(g.Conv(x, g.random(4, 5, 2, 2)))
    assert ops["transpose"] == 3
    assert re.search(r"transpose %\w+ \[0, 1, 3, 2, 4, 5\]", g.stop_after("graph"))


def test_gate_moves_into_weights(g):
    x = g.Relu(g.Conv(add_image(g, 2, 3, 7, 6), g.random(20, 3, 1, 1)))
    gate = g.Sigmoid(g.Conv(g.GlobalAveragePool(x), g.random(20, 20, 1, 1)))
    y = g.Conv(g.Mul(x, gate), g.random(9, 20, 1, 1), g.random(9))
    assert g.check(g.Conv(y, g.random(4, 9, 3, 3), pads=[1, 1, 1, 1]))["matmul"] == 1


def attend(g, query, key, value):
    scores = g.Mul(g.MatMul(query, g.Transpose(key, perm=[0, 1, 3, 2])), f32(0.01))
    return g.MatMul(g.Softmax(scores, axis=-1), value)


def split_heads(g, x):
    return g.Transpose(g.Reshape(x, i64([0, 0, 3, 24])), perm=[0, 2, 1, 3])


@pytest.mark.parametrize("form", ["apart", "transposed", "split", "stacked"])
def test_attention_reads_one_projection_in_place(g, form):
    x = g.input(g.random(2, 5, 64), ("batch", "seq"))
    if form in ("apart", "transposed"):
        weights = [
            g.random(64, 72) if form == "apart" else g.Transpose(g.random(72, 64)) for _ in "qkv"
        ]
        q, k, v = (g.MatMul(x, weight) for weight in weights)
        parts = [split_heads(g, y) for y in (g.Add(g.random(72), q), k, g.Add(v, g.random(72)))]
    else:
        y = g.Add(g.MatMul(x, g.random(64, 216)), g.random(216))
    if form == "split":
        parts = [
            split_heads(g, g.Slice(y, i64([n]), i64([n + 72]), i64([2]))) for n in (0, 72, 144)
        ]
    if form == "stacked":
        y = g.Transpose(g.Reshape(y, i64([0, 0, 3, 3, 24])), perm=[2, 0, 3, 1, 4])
        parts = [g.Gather(y, i64(index)) for index in range(3)]
    g.check(attend(g, *parts))
    assert g.get_launches() == ["matmul_add", "attention"]


def test_attention_reads_a_convolution_in_place(g):
    y = g.Conv(add_image(g, 1, 5, 3, 4), g.random(48, 5, 1, 1), g.random(48))
    parts = [g.Slice(y, i64([n]), i64([n + 16]), i64([1])) for n in (0, 16, 32)]
    heads = [g.Transpose(g.Reshape(x, i64([0, 2, 8, -1])), perm=[0, 1, 3, 2]) for x in parts]
    g.check(attend(g, *heads))
    assert g.get_launches() == ["conv_add", "attention"]


@pytest.mark.parametrize("kind", ["resize", "mirror"])
def test_two_axes_are_gathered_at_once(g, kind):
    x = g.Conv(add_image(g, 2, 3, 4, 5), g.random(11, 3, 1, 1))
    if kind == "resize":
        x = g.Resize(x, "", f32([1, 1, 2, 3]))
    else:
        x = g.Pad(x, i64([0, 0, 2, 1, 0, 0, 1, 3]), mode="reflect")
    g.check(g.Conv(x, g.random(4, 11, 3, 3)))
    assert g.get_launches().count("gather") == 1


def test_gathers_of_positions(g):
    x = g.input(g.random(3, 5), ("batch", "seq"))
    batch, seq = (g.Gather(g.Shape(x), i64(axis)) for axis in (0, 1))
    rows, columns = (g.Range(i64(0), size, i64(1)) for size in (batch, seq))
    flat = g.Add(g.Mul(g.Unsqueeze(rows, i64([1, 2])), seq), columns)
    picked = g.Gather(g.Reshape(x, i64([-1])), flat)
    positions = g.Gather(
        g.random(20, 4), g.Unsqueeze(g.Add(g.Mul(columns, i64(3)), i64(2)), i64([0]))
    )
    backwards = g.Gather(x, g.Sub(i64(-1), columns), axis=1)
    visible = g.Where(g.GreaterOrEqual(columns, i64(0)), picked, f32(-1))
    ops = g.check(visible, positions, backwards, g.Gather(x, i64(-2), axis=1))
    assert (ops["gather"], ops["compare"], ops["reduce"]) == (0, 0, 0)


def test_slice_of_positions_is_still_checked(tmp_path):
    g = Graph(tmp_path, dynamic=True)
    length = g.Gather(g.Shape(g.input(g.random(4))), i64(0))
    g.check(g.Gather(g.random(4, 2), g.Range(i64(0), length, i64(1))))
    with pytest.raises(kiln.Error, match="index 4 is out of range"):
        kiln.compile(tmp_path / "model.onnx").run({"x0": g.random(5)})


def add_random_op(g, x, value):
    """Applies an op that suits the shape of `value`, which stands in for the tensor `x`."""
    shape, rng = value.shape, g.rng
    match rng.integers(9):
        case 0 | 1:
            order = rng.permutation(value.ndim).tolist()
            return g.Transpose(x, perm=order), value.transpose(order)
        case 2:
            sizes, left = [], value.size
            for _ in range(rng.integers(1, 4)):
                sizes.append(rng.choice([n for n in range(1, 7) if left % n == 0]))
                left //= sizes[-1]
            sizes.insert(rng.integers(len(sizes) + 1), -1)
            return g.Reshape(x, i64(sizes)), value.reshape(sizes)
        case 3:
            partial = [size if rng.integers(2) else 1 for size in shape[rng.integers(value.ndim) :]]
            return (g.Add, g.Mul, g.Sub)[rng.integers(3)](x, g.random(*partial)), value
        case 4 if 1 in shape:
            wider = [2 if size == 1 else size for size in shape]
            return g.Expand(x, i64(wider)), np.broadcast_to(value, wider)
        case 5 if value.ndim in (3, 4) and shape[1] < 20:
            return g.Conv(x, g.random(shape[1], shape[1], *[1] * (value.ndim - 2))), value
        case 6 if shape[-1] < 20:
            return g.MatMul(x, g.random(shape[-1], shape[-1])), value
        case 7 | 8 if value.ndim > 1:
            axis = int(rng.integers(1, value.ndim))
            start = int(rng.integers(shape[axis]))
            if rng.integers(2):
                return g.Gather(x, i64(start), axis=axis), value.take(start, axis)
            part = value.take(range(start, shape[axis]), axis)
            return g.Slice(x, i64([start]), i64([shape[axis]]), i64([axis])), part
    return g.Abs(x), value


@pytest.mark.parametrize("seed", range(4))
def test_random_chains(g, seed):
    g.rng, outputs = np.random.default_rng(seed), []
    for _ in range(4):
        value = g.random(2, 6, 1, 4)
        x = g.input(value)
        for _ in range(8):
            x, value = add_random_op(g, x, value)
        outputs.append(x)
    g.check(*outputs)
