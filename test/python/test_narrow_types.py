"""Floats of 8 bits or fewer and integers of 4 or 2 bits, against ml_dtypes and NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_support import Fed, floats, parse, single_node
from quantization_support import count_kernels, get_error
from toys import kiln_cli

import kiln

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
E2M1, INT4, UINT4 = ml_dtypes.float4_e2m1fn, ml_dtypes.int4, ml_dtypes.uint4
FLOAT8 = [E4M3, ml_dtypes.float8_e4m3fnuz, E5M2, ml_dtypes.float8_e5m2fnuz]
FLOATS = [*FLOAT8, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn, E2M1]
INTEGERS = [INT4, UINT4, ml_dtypes.int2, ml_dtypes.uint2]
f32 = np.float32
GPU = {"target": "sm_80", "device": "emulator"}
builds = pytest.mark.parametrize("build", [{"opt_level": 0}, {}, GPU], ids=["O0", "O2", "gpu"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every_value(dtype):
    limits = ml_dtypes.iinfo(dtype) if dtype in INTEGERS else ml_dtypes.finfo(dtype)
    return np.arange(2**limits.bits, dtype=np.uint8).view(dtype)


class Graph:
    """A model of many small cases, which share one compile."""

    def __init__(self):
        self.graph, self.feed, self.expected = onnx.GraphProto(name="g"), {}, {}

    def input(self, value, is_static=False):
        name = f"x{len(self.feed)}"
        self.feed[name] = value
        shape = [size if size <= 1 or is_static else None for size in value.shape]
        self.graph.input.append(helper.make_tensor_value_info(name, code_of(value.dtype), shape))
        return name

    def constant(self, value):
        name = f"w{len(self.graph.initializer)}"
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def node(self, op, *inputs, gives=None, **attributes):
        name = f"{op}{len(self.graph.node)}"
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.graph.node.append(helper.make_node(op, names, [name], **attributes))
        if gives is not None:
            self.expected[name] = np.asarray(gives)
            self.graph.output.append(helper.make_empty_tensor_value_info(name))
        return name

    def cast(self, x, expected, **attributes):
        return self.node("Cast", x, to=code_of(expected.dtype), gives=expected, **attributes)

    def compile(self, **build):
        source = helper.make_model(self.graph, opset_imports=[helper.make_opsetid("", 28)])
        return kiln.compile(source, threads=1, **build)

    def check(self, build):
        for name, actual in self.compile(**build).run(self.feed).items():
            assert_same(actual, self.expected[name], name)


def assert_same(actual, expected, name=""):
    """The bits must be equal, but for those of a NaN."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
    np.testing.assert_array_equal(np.float64(actual), np.float64(expected), name)
    is_number, bits = ~np.isnan(np.float64(expected)), f"u{actual.itemsize}"
    np.testing.assert_array_equal(
        actual.view(bits)[is_number], expected.view(bits)[is_number], name
    )


def around(points, dtype):
    """Each point and its neighbours in `dtype`, with both signs, and the special values."""
    points = np.concatenate([points, [0, 1e-44, 3e38, np.inf]]).astype(dtype)
    near = np.concatenate(
        [points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))]
    )
    return np.concatenate([near, -near, [dtype(np.nan)]])


@builds
def test_every_code_is_decoded(build):
    g = Graph()
    for dtype in [*FLOATS, E8M0, *INTEGERS]:
        values = every_value(dtype)
        x = g.input(values)
        g.cast(x, f32(values))
        g.cast(values, f32(values))
        g.node("Identity", x, gives=values)
        if dtype in FLOAT8:
            g.node("IsNaN", x, gives=np.isnan(f32(values)))
            g.node("IsInf", x, gives=np.isinf(f32(values)))
            g.node("BitCast", x, to=TensorProto.UINT8, gives=values.view(np.uint8))
    g.node("BitCast", g.input(every_value(INT4)), to=code_of(E2M1), gives=every_value(E2M1))
    g.check(build)


@builds
@pytest.mark.parametrize("source", [np.float16, f32, np.float64])
def test_every_tie_rounds_once(source, build):
    g = Graph()
    for dtype in FLOATS:
        values = np.unique(np.abs(np.float64(every_value(dtype))))
        values = values[np.isfinite(values)]
        values = np.append(values, 2 * values[-1] - values[-2])
        points = around(np.concatenate([values, (values[1:] + values[:-1]) / 2]), source)
        points = points if dtype in FLOAT8 else points[:-1]
        x, wide = g.input(points), np.float64(points)
        saturated = np.clip(wide, -values[-2], values[-2]).astype(dtype)
        g.cast(x, saturated)
        g.cast(points, saturated)
        g.cast(x, wide.astype(dtype), saturate=0)
    g.check(build)


@builds
@pytest.mark.parametrize("source", [f32, np.float64])
def test_powers_of_two(source, build):
    powers = 2.0 ** np.arange(-129, 128)
    points = np.abs(around(np.concatenate([powers, 1.5 * powers]), source))
    g, wide = Graph(), np.float64(points)
    x, limited = g.input(points), np.clip(wide, 2.0**-127, 2.0**127)
    for mode in ("up", "down", "nearest"):
        expected = numpy_helper.to_float8e8m0(limited, round_mode=mode)
        g.cast(x, expected, round_mode=mode)
        strict = np.where(limited == wide, expected.view(np.uint8), np.uint8(255)).view(E8M0)
        g.cast(x, strict, round_mode=mode, saturate=0)
    g.check(build)


@builds
def test_casts_of_integers(build):
    g, reals, whole = Graph(), around(np.arange(0, 20, 0.5), f32), np.arange(-300, 300)
    x, n = g.input(reals), g.input(whole)
    for dtype in INTEGERS:
        g.cast(x, reals.astype(dtype))
        g.cast(g.cast(n, whole.astype(dtype)), whole.astype(dtype).astype(np.int64))
    g.cast(n, np.float64(whole).astype(E5M2))
    like = g.input(every_value(E4M3))
    g.node("CastLike", n, like, gives=np.float64(whole).astype(E4M3))
    g.cast(like, f32(every_value(E4M3)).astype(E5M2))
    g.check(build)


@builds
def test_16_bit_arithmetic_is_rounded_first(build):
    g, x = Graph(), np.float16([1.0625, 1.1875])
    total = g.node("Add", g.input(x), np.float16([2**-14, -(2**-14)]))
    g.cast(total, x.astype(E4M3))
    g.check(build)


@builds
@pytest.mark.parametrize("dtype", [E4M3, E2M1, INT4])
def test_elements_move(dtype, build):
    g, values = Graph(), every_value(dtype)[1:16].reshape(3, 5)
    x, fill = g.input(values), values[1, 4]
    padded = np.full((4, 7), fill)
    padded[1:, :5] = values
    g.node("Transpose", x, gives=values.T)
    g.node("Flatten", x, axis=0, gives=values.reshape(1, 15))
    g.node("Pad", x, [1, 0, 0, 2], fill, gives=padded)
    g.node("Concat", x, values, axis=1, gives=np.hstack([values, values]))
    g.node("Gather", x, [2, 0], gives=values[[2, 0]])
    g.node("Slice", x, [1], [4], [1], gives=values[:, 1:4])
    g.node("Shape", x, gives=[3, 5])
    g.node("Identity", g.input(values[:0]), gives=values[:0])
    g.node("Constant", value=numpy_helper.from_array(values), gives=values)
    one = numpy_helper.from_array(fill.reshape(1))
    g.node("ConstantOfShape", [2, 70], value=one, gives=np.full((2, 70), fill))
    g.check(build)


def test_tensors_in_lists():
    g = Graph()
    for dtype in [*FLOATS, *INTEGERS]:
        values = every_value(dtype)[:63]
        tensor = helper.make_tensor("", code_of(dtype), values.shape, values)
        assert not tensor.raw_data
        g.node("Constant", value=tensor, gives=values)
    g.check({})


@pytest.mark.parametrize(("name", "dtype"), [("int4", INT4), ("float8e4m3fn", E4M3)])
def test_types_cross_functions_and_subgraphs(name, dtype):
    source = parse(f"""g (bool c, int64 n, {name}[2, 2] x) => ({name}[2, 2] y, float[2, 2] z) {{
        chosen = If (c) <then_branch = t () => (a) {{ a = local.Flip (x) }},
                         else_branch = e () => (b) {{ b = Identity (x) }}>
        y = Loop (n, "", chosen) <body = l (int64 i, bool on, v) => (bool next, w) {{
            next = Identity (on)
            w = Transpose (v)
        }}>
        z = Cast <to = 1> (y)
    }}
    <domain: "local", opset_import: ["": 21]> Flip (a) => (b) {{ b = Transpose (a) }}""")
    x = f32([[1, -2], [3, -4]]).astype(dtype)
    y, z = kiln.compile(source)(True, 2, x)
    assert_same(y, x.T)
    assert_same(z, f32(x.T))


def test_a_type_leaves_branches_of_different_ranks():
    source = parse("""g (bool c, int4[n, 1] x) => (int4[m] y) <int64[1] flat = {-1}> {
        z = If (c) <then_branch = t () => (a) { a = Reshape (x, flat) },
                    else_branch = e () => (b) { b = Identity (x) }>
        y = Reshape (z, flat)
    }""")
    model = kiln.compile(source)
    for condition in (True, False):
        assert_same(model(condition, [[-3], [7]]), np.array([-3, 7], INT4))


@pytest.mark.parametrize(
    ("node", "message"),
    [
        ("Add (x, x)", "input 'x' holds i4, which is not supported here; cast or dequantise"),
        ("Concat <axis = 0> (x, bytes)", "the inputs hold both i4 and i8"),
        ("BitCast <to = 3> (x)", "the types differ in width"),
        ("DequantizeLinear (bytes, scale, x)", "the zero point must have the type of the data"),
        (
            "QuantizeLinear <axis = 0, output_dtype = 3> (bytes, scale, x)",
            "the type of the zero point",
        ),
        ("Identity (x)", "declared as i8 but computed as i4"),
    ],
)
def test_errors(node, message):
    text = f"g (int4[2] x, int8[2] bytes, float scale) => (int8[2] y) {{ y = {node} }}"
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(parse(text, 26))


def test_inputs_in_python():
    text = "g (int4[2] n, float4e2m1[2] x) => (float[2] a, float[2] b)"
    model = kiln.compile(parse(text + "{ a = Cast <to = 1> (n)  b = Cast <to = 1> (x) }", 23))
    assert [info.dtype for info in model.inputs] == [INT4, E2M1]
    np.testing.assert_array_equal(model([-8, 7], [0.4, -6]), [[-8, 7], [0.5, -6]])
    dirty = np.uint8([0xF1, 0x1F])
    np.testing.assert_array_equal(model(dirty.view(INT4), dirty.view(E2M1)), [[1, -1], [0.5, -6]])
    for n, x, message in [
        ([8, 0], [0, 0], "cannot hold 8"),
        ([0, 0], [7, 0], "cannot hold 7"),
        ([0, 0], [np.nan, 0], "cannot hold nan"),
        (np.int8([0, 0]), [0, 0], "has type i8, but the model takes i4"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            model(n, x)


def test_a_narrow_type_must_fit_its_tensor(tmp_path):
    (tmp_path / "model.mlir").write_text("""
        func.func @main(%x: tensor<2xi8> {composite.narrow = f64}) -> tensor<2xi8> {
          return %x : tensor<2xi8>
        }""")
    with pytest.raises(kiln.Error, match="must be i4 or i2 on a tensor of i8"):
        kiln.compile(tmp_path / "model.mlir")


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E8M0, INT4])
def test_the_command_line(tmp_path, monkeypatch, dtype):
    monkeypatch.chdir(tmp_path)
    x = every_value(dtype)[1:16].reshape(3, 5)
    onnx.save(single_node("Transpose", [Fed(x)], opset=24)[0], "model.onnx")
    np.save("x.npy", x)
    onnx.save_tensor(numpy_helper.from_array(x), "x.pb")
    kiln_cli("compile", "model.onnx", "-o", "model.kiln")
    for file in ("x.npy", "x.pb"):
        kiln_cli("run", "model.kiln", "--input", file, "--output", "y.npz")
        assert_same(np.load("y.npz")["y0"].view(dtype), x.T)
    kiln_cli("check", "model.kiln", "--input", "x.npy", "--expect", "y.npz")
    kiln_cli("run", "model.kiln")


@builds
@pytest.mark.parametrize("dtype", [E4M3, E5M2, E2M1, ml_dtypes.int2])
def test_quantisation(dtype, build):
    g, x = Graph(), 300 * floats(6, 10) ** 3
    low, high = (
        np.nanmin(finite := np.nan_to_num(f32(every_value(dtype)), 0, 0, 0, 0)),
        finite.max(),
    )
    for shape, layout in [((), {}), ((6,), {"axis": 0}), ((6, 3), {"block_size": 4})]:
        scale = f32(2 ** np.round(3 * floats(*shape)))
        wide = scale.repeat(4, 1)[:, :10] if len(shape) == 2 else scale.reshape(-1, 1)
        given = scale.astype(E8M0) if len(shape) == 2 else scale
        for zero in (0, 1):
            real = np.rint(x / wide) if dtype in INTEGERS else x / wide
            levels = np.clip(real + zero, low, high).astype(dtype)
            parameters = given, np.full(shape, zero, dtype)
            q = g.node("QuantizeLinear", g.input(x), *parameters, gives=levels, **layout)
            real = (f32(levels) - zero) * wide
            g.node("DequantizeLinear", q, *parameters, output_dtype=1, gives=real, **layout)
    for name, actual in g.compile(**build).run(g.feed).items():
        np.testing.assert_array_equal(f32(actual), f32(g.expected[name]), name)


def test_a_quantised_product_of_8_bit_floats():
    zero, scale = np.zeros((), E4M3), f32(0.5)
    a, b = np.round(4 * floats(3, 8)).astype(E4M3), np.round(4 * floats(8, 5)).astype(E5M2)
    operands = [Fed(a), scale, zero, b, scale, zero.astype(E5M2), scale, zero]
    source, feed = single_node("QLinearMatMul", operands)
    assert_same(kiln.compile(source)(**feed), (f32(a) @ f32(b) / 2).astype(E4M3))


@pytest.mark.parametrize("build", [{}, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize(
    ("dtype", "scales", "kernel", "bits"),
    [
        (E4M3, "channels", "quantized_matmul", 8),
        (E4M3, "blocks", "matmul", 8),
        (E5M2, "channels", "matmul", 8),
        (E2M1, "powers", "grouped_matmul", 8),
        (E2M1, "nested", "grouped_matmul", 8),
        (ml_dtypes.int2, "blocks", "grouped_matmul", 2),
    ],
)
def test_weights_stay_narrow(tmp_path, dtype, scales, kernel, bits, build):
    g, x, levels = Graph(), floats(3, 512), np.clip(floats(512, 512), -2, 1).astype(dtype)
    scale = np.abs(floats(512) if scales == "channels" else floats(16, 512))
    given = scale.astype({"powers": E8M0, "nested": E4M3}.get(scales, f32))
    scale, block = f32(given), 0 if scales == "channels" else 32
    if scales == "nested":
        given, scale = g.node("DequantizeLinear", given, f32(0.3)), scale * f32(0.3)
    layout = {"axis": 0, "block_size": block} if block else {}
    w = g.node("DequantizeLinear", levels, given, output_dtype=1, **layout)
    expected = x @ (np.float64(levels) * (scale.repeat(block, 0) if block else scale))
    g.node("MatMul", g.input(x, is_static=True), w, gives=expected)
    model = g.compile(**build)
    assert get_error(model(x), expected) < 1e-6
    assert count_kernels(model, "matmul" if build and dtype == E4M3 else kernel) == 1
    model.save(tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < levels.size * (bits + 4) / 8


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
@pytest.mark.parametrize("target", ["native", "sm_80", "sm_89"])
def test_files_that_round_both_operands_to_8_bit_floats(target, op):
    x, w = (
        (floats(5, 64), floats(64, 24))
        if op == "MatMul"
        else (floats(1, 32, 5, 5), floats(16, 32, 3, 3))
    )
    g, parameters = Graph(), (f32(0.01), np.zeros((), E4M3))
    operands = [
        g.node("DequantizeLinear", g.node("QuantizeLinear", value, *parameters), *parameters)
        for value in (g.input(x, is_static=True), w)
    ]
    g.node(op, *operands, gives=())
    model = g.compile(target=target, device="cpu" if target == "native" else "emulator")
    (expected,) = ReferenceEvaluator(g.graph, opsets={"": 25}).run(None, g.feed)
    assert get_error(model(x), expected) < 1e-6
    is_narrow = target == "sm_89" or (target, op) == ("native", "MatMul")
    assert count_kernels(model, f"quantized_{op.lower()}") == is_narrow
