"""Each spelling of attention, GELU and the norms is recognised and matches ONNX Runtime."""

import math
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import kiln

KILN = Path(__file__).resolve().parents[2] / "build/bin/kiln"
LAYERS = r"kiln\.(?:attention|softmax|gelu|layer_norm|rms_norm) .*"

CONSTANTS = {
    "zero": 0.0,
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "seven": 7.0,
    "minus_half": -0.5,
    "eps": 1e-3,
    "root2": math.sqrt(2),
    "inverse_root2": math.sqrt(0.5),
    "rough_root2": 1.41,
    "slope": math.sqrt(2 / math.pi),
    "cubic": 0.044715,
    "hidden": -np.inf,
    "lowest": np.finfo(np.float32).min,
    "mild": -3.0,
    "w": np.linspace(-1, 2, 7),
    "future": np.triu(np.full((5, 5), -np.inf), 1),
    "lowest_future": np.triu(np.full((5, 5), np.finfo(np.float32).min), 1),
}


def build(inputs, body):
    """A model from ONNX's text format, with the `CONSTANTS` that `body` names."""
    text = f'<ir_version: 8, opset_import: ["" : 17]> net ({inputs}) => (float y) {{ {body} }}'
    model = onnx.parser.parse_model(text)
    used = {name for node in model.graph.node for name in node.input}
    for name in sorted(used & CONSTANTS.keys()):
        value = np.asarray(CONSTANTS[name], np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    model.graph.output[0].type.tensor_type.ClearField("shape")
    return model


def random_feed(model, sizes):
    """Boolean inputs hide the whole of their first row."""
    rng = np.random.default_rng(0)
    feed = {}
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim]
        feed[value.name] = array = rng.standard_normal(shape).astype(np.float32)
        if tensor.elem_type == onnx.TensorProto.BOOL:
            array.reshape(-1, shape[-1])[0] = -1
            feed[value.name] = array > -0.5
    return feed


def check(folder, model, expected, spoil=None):
    """`expected` matches the one layer that the graph stage leaves, or is None for no layer."""
    source, graph = folder / "model.onnx", folder / "graph.mlir"
    onnx.save(model, source)
    command = [KILN, "compile", source, "--stop-after", "graph", "--emit", "mlir", "-o", graph]
    subprocess.run(command, check=True)
    layers = re.findall(LAYERS, graph.read_text())
    assert len(layers) == (expected is not None), layers
    assert expected is None or re.search(expected, layers[0]), layers

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    reference = onnxruntime.InferenceSession(source, options)
    compiled = kiln.compile(graph)
    for sizes in ({"b": 2, "n": 9, "d": 5}, {"b": 1, "n": 1, "d": 1}):
        feed = random_feed(model, sizes)
        if spoil:
            spoil(feed)
        (wanted,) = reference.run(None, feed)
        actual = compiled.run(feed)["y"]
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, strict=True)


ERF = "e = Erf(a) s = Add(e, one) p = Mul(x, s) y = Mul(p, half)"
CENTERED = "m = ReduceMean<axes=[-1]>(x) c = Sub(x, m)"
EXP = "m = ReduceMax<axes=[1]>(x) c = Sub(x, m) e = Exp(c)"
AXIS_1 = "axes = Constant<value_ints=[1]>()"

FORMULAS = {
    "gelu": (f"a = Div(x, root2) {ERF}", r"gelu %\w+ :"),
    "gelu-distributed": (
        "a = Mul(inverse_root2, x) e = Erf(a) h = Mul(half, x) p = Mul(e, h) y = Add(h, p)",
        r"gelu %\w+ :",
    ),
    "gelu-tanh": (
        """h = Mul(half, x) c = Pow(x, three) a = Mul(cubic, c) i = Add(x, a) u = Mul(slope, i)
           t = Tanh(u) s = Add(one, t) y = Mul(h, s)""",
        "gelu.*approximate",
    ),
    "gelu-tanh-factored": (
        """a = Mul(x, cubic) c = Mul(a, x) f = Add(one, c) g = Mul(x, slope) u = Mul(g, f)
           t = Tanh(u) s = Add(t, one) cdf = Div(s, two) y = Mul(x, cdf)""",
        "gelu.*approximate",
    ),
    "not-gelu": (f"a = Div(x, rough_root2) {ERF}", None),
    "layer-norm": (
        f"""{CENTERED} sq = Pow(c, two) var = ReduceMean<axes=[-1]>(sq) s = Add(var, eps)
            r = Sqrt(s) u = Div(c, r) y = Mul(u, w)""",
        r"layer_norm.*axes \[2\]",
    ),
    "layer-norm-sums": (
        f"""{AXIS_1} t = ReduceSum(x, axes) m = Div(t, three) c = Sub(x, m) sq = Mul(c, c)
            u = ReduceSum(sq, axes) var = Div(u, three) s = Add(eps, var) r = Pow(s, minus_half)
            y = Mul(r, c)""",
        r"layer_norm.*axes \[1\]",
    ),
    "rms-norm": (
        """sq = Pow(x, two) m = ReduceMean<axes=[1, 2]>(sq) s = Add(m, eps) r = Sqrt(s)
           i = Reciprocal(r) g = Mul(w, i) y = Mul(g, x)""",
        r"rms_norm.*axes \[1, 2\]",
    ),
    "not-a-mean": (
        f"""{AXIS_1} sq = Mul(x, x) t = ReduceSum(sq, axes) m = Div(t, seven) r = Sqrt(m)
            y = Div(x, r)""",
        None,
    ),
    "softmax": (f"{AXIS_1} {EXP} s = ReduceSum(e, axes) y = Div(e, s)", "softmax.*axis 1"),
    "softmax-reciprocal": (
        f"{AXIS_1} {EXP} s = ReduceSum(e, axes) i = Reciprocal(s) y = Mul(i, e)",
        "softmax.*axis 1",
    ),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(tmp_path, name):
    body, expected = FORMULAS[name]
    check(tmp_path, build("float[b, 3, 7] x", body), expected)


def operands(q="b, 4, n, 7", k="b, 4, n, 7", v="b, 4, n, 3"):
    return f"float[{q}] q, float[{k}] k, float[{v}] v"


def reshape(source, result, *shape, op="Reshape"):
    target = f"{result}_shape"
    return f"{target} = Constant<value_ints={list(shape)}>() {result} = {op}({source}, {target})"


def repeat_heads(name, *position):
    """Repeats two heads twice, along the axis in which `position` has a 1."""
    return " ".join(
        [
            reshape(name, f"{name}1", 2, *position, 5, 7),
            reshape(f"{name}1", f"{name}2", 2, 2, 2, 5, 7, op="Expand"),
            reshape(f"{name}2", f"{name}3", 2, 4, 5, 7),
        ]
    )


DYNAMIC = operands()
STATIC = operands("2, 4, 5, 7", "2, 4, 5, 7", "2, 4, 5, 3")
TWO_HEADS = operands("2, 4, 5, 7", "2, 2, 5, 7", "2, 2, 5, 7")
KT = "kt = Transpose<perm=[0, 1, 3, 2]>(k)"
SCORES = f"{KT} s = MatMul(q, kt)"
MIX = "p = Softmax(t) y = MatMul(p, v)"
GUARDED_MIX = "p = Softmax(t) bad = IsNaN(p) safe = Where(bad, zero, p) y = MatMul(safe, v)"
REPEATED_MIX = (
    "kt = Transpose<perm=[0, 1, 3, 2]>(k3) t = MatMul(q, kt) p = Softmax(t) y = MatMul(p, v3)"
)
LENGTH = "dims = Shape(q) axis = Constant<value_int=2>() length = Gather(dims, axis)"
FEATURES = "features = Shape<start=3>(q) size = Cast<to=1>(features) root = Sqrt(size)"
CAUSAL = r"attention %\w+, %\w+, %\w+ scale \S+ causal"
MASKED = r"attention.* mask %\w+ scale \S+ :"

ATTENTION = {
    "eager": (
        f"{DYNAMIC}, float[b, 1, 1, n] m",
        f"{SCORES} r = Div(s, two) t = Add(r, m) {MIX}",
        r"mask %\w+ scale 5.0+e-01",
    ),
    "exported-sdpa": (
        f"{DYNAMIC}, bool[b, 1, n, n] see",
        f"""{FEATURES} scale = Div(one, root) each = Sqrt(scale) {KT} a = Mul(q, each)
            c = Mul(kt, each) s = MatMul(a, c) m = Where(see, zero, hidden) t = Add(s, m)
            {GUARDED_MIX}""",
        r"scale 0\.37796\d+ zero_rows nan",
    ),
    "scale-at-run-time": (
        operands("b, 4, n, d", "b, 4, n, d"),
        f"{FEATURES} {SCORES} t = Div(s, root) {MIX}",
        "attention",
    ),
    "several-masks": (
        f"{DYNAMIC}, float[4, n, n] bias, float[b, 1, 1, n] m",
        f"{SCORES} a = Add(bias, s) r = Mul(a, half) t = Sub(r, m) {MIX}",
        MASKED,
    ),
    "key-through-reshapes": (
        STATIC,
        f"""{reshape("k", "flat", -1, 5, 7)} swapped = Transpose<perm=[0, 2, 1]>(flat)
            {reshape("swapped", "kt", 2, 4, 7, 5)} t = MatMul(q, kt) {MIX}""",
        "attention %arg0, %arg1, %arg2",
    ),
    "select-infinity": (
        f"{DYNAMIC}, bool[b, 1, n, n] see",
        f"{SCORES} t = Where(see, s, hidden) {MIX}",
        MASKED,
    ),
    "select-lowest": (
        f"{DYNAMIC}, bool[b, 1, n, n] see",
        f"{SCORES} hide = Not(see) t = Where(hide, lowest, s) {MIX}",
        MASKED,
    ),
    "select-mild": (
        f"{DYNAMIC}, bool[n, n] see",
        f"{SCORES} t = Where(see, s, mild) {MIX}",
        "softmax",
    ),
    "causal-constant": (STATIC, f"{SCORES} t = Add(s, lowest_future) {MIX}", CAUSAL),
    "causal-range": (
        DYNAMIC,
        f"""{LENGTH} start = Constant<value_int=0>() step = Constant<value_int=1>()
            j = Range(start, length, step) {AXIS_1} i = Unsqueeze(j, axes) see = LessOrEqual(j, i)
            {SCORES} t = Where(see, s, lowest) {MIX}""",
        CAUSAL,
    ),
    "causal-trilu": (
        DYNAMIC,
        f"""n = Shape<start=2, end=3>(q) square = Concat<axis=0>(n, n) ones = Expand(one, square)
            lower = Trilu<upper=0>(ones) hide = Equal(lower, zero) m = Where(hide, hidden, zero)
            {SCORES} t = Add(s, m) {MIX}""",
        CAUSAL,
    ),
    "causal-and-padding": (
        f"{STATIC}, bool[2, 1, 1, 5] see",
        f"{SCORES} m = Where(see, zero, lowest) a = Add(s, future) t = Add(a, m) {MIX}",
        r"mask %\w+ scale \S+ causal",
    ),
    "finite-causal-and-padding": (
        f"{STATIC}, bool[2, 1, 1, 5] see",
        f"{SCORES} m = Where(see, zero, lowest) a = Add(s, lowest_future) t = Add(a, m) {MIX}",
        MASKED,
    ),
    "flat-heads": (
        operands("8, 5, 7", "8, 6, 7", "8, 6, 3") + ", float[2, 1, 5, 6] m",
        f"""kt = Transpose<perm=[0, 2, 1]>(k) s = MatMul(q, kt) {reshape("s", "r", 2, 4, 5, 6)}
            a = Add(r, m) {reshape("a", "t", 8, 5, 6)} {MIX}""",
        MASKED,
    ),
    "rank-2": (operands("n, 7", "7, 6", "6, 3"), f"t = MatMul(q, k) {MIX}", "attention"),
    "rank-5": (
        operands("b, 2, 3, n, 7", "b, 2, 1, 7, n", "b, 2, 1, n, 3") + ", float[3, 1, n] m",
        f"s = MatMul(q, k) t = Add(s, m) {MIX}",
        r"attention.*tensor<\?x6x\?x7xf32>, tensor<\?x2x\?x7xf32>",
    ),
    "broadcast-batch": (
        operands("4, n, 7", "b, 1, n, 7", "n, 3"),
        f"{SCORES} t = Mul(s, half) {MIX}",
        "attention",
    ),
    "repeated-heads": (
        TWO_HEADS,
        f"{repeat_heads('k', 2, 1)} {repeat_heads('v', 2, 1)} {REPEATED_MIX}",
        "attention %arg0, %arg1, %arg2",
    ),
    "tiled-heads": (
        TWO_HEADS,
        f"{repeat_heads('k', 1, 2)} {repeat_heads('v', 1, 2)} {REPEATED_MIX}",
        r"attention.*\(tensor<2x4x5x7xf32>, tensor<2x4x5x7xf32>",
    ),
    "spelled-softmax": (
        DYNAMIC,
        f"""{SCORES} m = ReduceMax<axes=[3]>(s) c = Sub(s, m) e = Exp(c)
            axes = Constant<value_ints=[3]>() t = ReduceSum(e, axes) p = Div(e, t)
            y = MatMul(p, v)""",
        "attention",
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention(tmp_path, name):
    inputs, body, expected = ATTENTION[name]
    check(tmp_path, build(inputs, body), expected)


@pytest.mark.parametrize("name", ["select-infinity", "select-lowest", "exported-sdpa"])
def test_nan_in_a_key(tmp_path, name):
    """A select discards the NaN where the key is hidden; an added mask does not."""

    def spoil(feed):
        feed["k"][:, 0, 0] = np.nan

    inputs, body, expected = ATTENTION[name]
    check(tmp_path, build(inputs, body), expected, spoil)
