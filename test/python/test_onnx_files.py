"""Checks how ONNX files are read: their weights, their inputs, and what is wrong with them."""

import contextlib
import itertools
import random

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnx_support import Fed, floats, parse, single_node

import kiln
import kiln.backend

WEIGHT = floats(10, 20)


def compile_plainly(source, **options):
    return kiln.compile(source, opt_level=0, **options)


def compile_bytes(folder, contents):
    (folder / "m.onnx").write_bytes(contents)
    return compile_plainly(folder / "m.onnx")


def save_with_external_weight(folder, location, **extent):
    model, _ = single_node("Add", [Fed(WEIGHT), WEIGHT])
    weight = model.graph.initializer[0]
    weight.ClearField("raw_data")
    weight.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, **extent}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize(
    "name",
    "DOUBLE FLOAT FLOAT16 BFLOAT16 BOOL INT8 INT16 INT32 INT64 UINT8 UINT16 UINT32 UINT64".split(),  # noqa: SIM905
)
def test_weights_of_every_type(name, raw):
    code = getattr(TensorProto, name)
    values = np.arange(-3, 97).astype(helper.tensor_dtype_to_np_dtype(code))
    model, _ = single_node("Identity", [values])
    stored = values.tobytes() if raw else values
    model.graph.initializer[0].CopyFrom(helper.make_tensor("x0", code, [100], stored, raw=raw))
    np.testing.assert_array_equal(compile_plainly(model)(), values, strict=True)


def test_external_weight_at_an_odd_offset(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"abc" + WEIGHT.tobytes() + b"rest")
    path = save_with_external_weight(tmp_path, "w.bin", offset=3)
    np.testing.assert_array_equal(compile_plainly(path)(WEIGHT), 2 * WEIGHT)


def test_external_weight_in_a_hugging_face_cache(tmp_path):
    path = save_with_external_weight(tmp_path / "snapshots/main/onnx", "w.bin")
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs/weights").write_bytes(WEIGHT.tobytes())
    path.rename(tmp_path / "blobs/model")
    path.symlink_to("../../../blobs/model")
    path.with_name("w.bin").symlink_to("../../../blobs/weights")
    np.testing.assert_array_equal(compile_plainly(path)(WEIGHT), 2 * WEIGHT)


@pytest.mark.parametrize(
    ("location", "extent", "message"),
    [
        ("../outside.bin", {}, "outside the model's folder"),
        ("{folder}/outside.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("absent.bin", {}, "'absent.bin' cannot be read"),
        ("w.bin", {"offset": 1}, "'w.bin' is too short"),
        ("w.bin", {"offset": 2**64 - 1}, "'w.bin' is too short"),
        ("w.bin", {"length": 8}, "holds 8 bytes, but its shape needs 800"),
        ("w.bin", {"offset": -1}, "offset is not a number"),
    ],
)
def test_bad_external_weight(tmp_path, location, extent, message):
    path = save_with_external_weight(tmp_path / "model", location.format(folder=tmp_path), **extent)
    for file in ("outside.bin", "model/w.bin"):
        (tmp_path / file).write_bytes(WEIGHT.tobytes())
    path.with_name("link.bin").symlink_to("../outside.bin")
    with pytest.raises(kiln.Error, match=message):
        compile_plainly(path)


def test_external_weight_needs_a_folder(tmp_path):
    model = onnx.load(save_with_external_weight(tmp_path, "w.bin"), load_external_data=False)
    with pytest.raises(kiln.Error, match="not read from a folder"):
        compile_plainly(model)


def test_every_truncation_is_refused(tmp_path):
    contents = single_node("Add", [Fed(floats(3)), floats(3)])[0].SerializeToString()
    # The last entry, which the model can do without, is the version of com.microsoft.
    for length in range(contents.rindex(b"com.microsoft") - 4):
        with pytest.raises(kiln.Error, match=r"m\.onnx"):
            compile_bytes(tmp_path, contents[:length])


def test_damaged_bytes_never_crash(tmp_path):
    model, _ = single_node("ConvTranspose", [Fed(floats(1, 2, 3)), floats(2, 1, 2)], strides=[2])
    rng, refused = random.Random(0), 0
    for _ in range(100):
        contents = bytearray(model.SerializeToString())
        for _ in range(2):
            contents[rng.randrange(len(contents))] = rng.choice([0, 1, 3, 127, 255])
        refused += 1
        with contextlib.suppress(kiln.Error):
            compile_bytes(tmp_path, contents)
            refused -= 1
    assert refused > 50


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(nothing)", "no earlier node produces its input 'nothing'"),
        ("y = Relu(x) y = Neg(x)", "output 'y' is already defined"),
        ("z = Relu(x)", "no node produces this output"),
        ("y = Add(x)", "Add: input 2 is missing"),
        ("y = Relu(x, x)", "input 2 is not supported"),
        ("y, z = Relu(x)", "output 2 is not supported"),
        ("y = Relu<gain = 2>(x)", "attribute 'gain' is not supported"),
        ("y = Softmax<axis = 1.0>(x)", "attribute 'axis' must have the type int"),
        ("y = Softmax<axis = 2>(x)", "axis 2 is out of range for rank 2"),
        ("y = MatMul(x, x)", "has 3 columns but the right one has 2 rows"),
        ("y = Exp(i)", "input 1 must hold floats, not i64"),
        ("y = Cast<to = 8>(x)", "element type string is not supported"),
        ("y = Identity(i)", "output 'y' is declared as f32 but computed as i64"),
        ("y = Swish(x)", "Swish needs opset 24, but the model uses 21"),
        ("y = local.Again(x)", "the function calls itself"),
    ],
)
def test_nonsense_is_explained(body, message):
    model = parse(f"""g (float[2, 3] x, int64[1] i) => (float[2, 3] y) {{ {body} }}
        <domain: "local", opset_import: ["local": 1]> Again (a) => (b) {{ b = local.Again(a) }}""")
    with pytest.raises(kiln.Error, match=message):
        compile_plainly(model)


@pytest.mark.parametrize("opset", [6, onnx.defs.onnx_opset_version() + 1])
def test_unknown_opset(opset):
    with pytest.raises(kiln.Error, match=f"uses opset {opset}"):
        compile_plainly(parse("g (float x) => (float y) { y = Relu(x) }", opset))


def test_shapes_replace_the_declared_ones():
    model = parse("g (float[1, 3] x, float[] r) => (float[?, 3] y) { y = Add(x, r) }")
    compiled = compile_plainly(model, shapes={"x": ("n", 3), "r": (3,)})
    assert [info.shape for info in compiled.inputs] == [("n", 3), (3,)]
    for shapes, message in [
        ({}, "input 'r': the model does not give its rank"),
        ({"x": (3,), "r": (3,)}, "input 'x': it has 2 dimensions, but the given shape has 1"),
        ({"r": (-2,)}, "input 'r': its shape is negative"),
        ({"r": (3,), "z": (1,)}, "a shape is given for 'z', but the model's inputs are: x, r"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            compile_plainly(model, shapes=shapes)


def test_backend_follows_an_input_that_decides_an_axis():
    model, _ = single_node("ReduceSum", [Fed(WEIGHT), Fed([0])], keepdims=0)
    prepared = kiln.backend.prepare(model, opt_level=0)
    for axis in (0, 1, 0):
        outputs = prepared.run([WEIGHT, np.array([axis])])
        np.testing.assert_allclose(outputs["y0"], WEIGHT.sum(axis), atol=1e-5)


def test_an_input_that_decides_an_axis_is_fixed_at_first_use(tmp_path):
    text = """<ir_version: 10, opset_import: ["" : 21]>
        g (float[n, 3] x, int64[1] axis, int64[1] other) => (float[a, b, c] y) {
            grown = Unsqueeze(x, axis)
            y = ReduceSum(grown, other)
        }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "axes.onnx")
    model = kiln.compile(tmp_path / "axes.onnx")
    assert [info.name for info in model.inputs] == ["x", "axis", "other"]
    for rows, axis, other in itertools.product([1, 4], range(3), range(3)):
        x = np.arange(rows * 3, dtype=np.float32).reshape(rows, 3)
        expected = np.expand_dims(x, axis).sum(other, keepdims=True)
        np.testing.assert_array_equal(model(x, [axis], other=[other]), expected, strict=True)
    with pytest.raises(kiln.Error, match="input 'axis' is missing"):
        model.run({"x": x, "other": [0]})
    with pytest.raises(kiln.Error, match="input 'axis' must be int64, not float64"):
        model(x, [0.0], [0])
    with pytest.raises(kiln.Error, match="for each value of input 'axis'"):
        model.save(tmp_path / "axes.kiln")


def test_a_fed_size_may_stand_beside_a_size_of_zero():
    text = """<ir_version: 10, opset_import: ["" : 21]>
        g (float[0, n] x, int64[1] size) => (float[0, m] y) <int64[1] zero = {0}> {
            shape = Concat<axis = 0>(zero, size)
            y = Reshape<allowzero = 1>(x, shape)
        }"""
    model = kiln.compile(onnx.parser.parse_model(text))
    assert model(np.empty((0, 2), np.float32), [5]).shape == (0, 5)


def test_a_computed_zero_gives_no_other_shape_than_onnx():
    text = """g (float[a, b] x, float[c, d] like) => (float[?, ?] y) {
        shape = Shape (like)
        y = Reshape (x, shape)
    }"""
    model = kiln.compile(parse(text))
    for given, wanted in [((2, 3), (3, 2)), ((0, 3), (0, 5)), ((3, 0), (0, 3))]:
        assert model(floats(*given), floats(*wanted)).shape == wanted
    with pytest.raises(kiln.Error, match="set allowzero"):
        model(floats(3, 0), floats(0, 0))
