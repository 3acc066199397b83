"""Python's lists, models beyond protobuf's limit, and shapes that inputs share."""

import numpy as np
import onnx
import pytest
import toys
from toys import kiln_cli

import kiln
from kiln import _protobuf


@pytest.mark.parametrize("dtype", toys.DTYPES)
def test_a_list_takes_the_type_of_its_input(dtype):
    array = toys.extremes(dtype)
    model = kiln.compile(toys.identity(array), opt_level=0)
    np.testing.assert_array_equal(model(array.tolist()), array, strict=True)
    np.testing.assert_array_equal(model.run({"x": (1, 0)})["y"], array.dtype.type([1, 0]))
    np.testing.assert_array_equal(model(x=[]), array[:0], strict=True)


def test_nested_lists_beside_arrays():
    inputs = toys.dense_inputs()
    outputs = kiln.compile(toys.dense()).run(inputs | {"x": inputs["x"].tolist()})
    toys.assert_dense_outputs(outputs, inputs)


def test_a_number_is_a_scalar_but_one_of_numpy_keeps_its_type():
    model = kiln.compile(toys.identity(np.float32(0)), opt_level=0)
    np.testing.assert_array_equal(model(0.1), np.float32(0.1), strict=True)
    assert model(float("inf")) == np.inf
    with pytest.raises(kiln.Error, match="f64"):
        model(np.float64(0.1))


def test_floats_are_not_taken_for_integers():
    with pytest.raises(kiln.Error, match="input 'x' must be int64, not float64"):
        kiln.compile(toys.identity(np.int64([0])), opt_level=0)([1, 1.5])


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", 2**63), ("uint8", 256), ("uint64", -1), ("bool", 2), ("float16", 1e5)],
)
def test_a_value_that_does_not_fit_is_an_error(dtype, value):
    model = kiln.compile(toys.identity(np.zeros(2, dtype)), opt_level=0)
    with pytest.raises(kiln.Error, match=f"input 'x' has the type {dtype}, which cannot hold"):
        model([1, value])


def test_a_model_in_pieces_is_the_same_model():
    model = toys.dense()
    model.graph.initializer.append(onnx.helper.make_tensor("list", 1, [300], range(300)))
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("body", toys.dense().graph))
    assert onnx.load_from_string(b"".join(_protobuf._encode(model))) == model


def test_a_loaded_model_over_two_gigabytes(monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", "0")
    model = toys.parse("g (uint8[3] x) => (uint8[3] y) { y = Add(x, last) }")
    # The table is parsed but not used, and puts the weight that is beyond 2 GB.
    table = model.graph.initializer.add(name="table", data_type=2, dims=[2**31])
    table.raw_data = bytes(2**31)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.uint8([1, 2, 3]), "last"))
    assert kiln.compile(model)(np.uint8([10, 20, 30])).tolist() == [11, 22, 33]


@pytest.fixture(params=["net.onnx", "net.mlir"])
def source(request, tmp_path):
    graph = """g (float[b, s] ids, float[b, s] mask, float[b, t] other) => (y, z) {
        y = Add(ids, mask)
        z = Relu(other)
    }"""
    onnx.save(toys.parse(graph), tmp_path / "net.onnx")
    kiln_cli("compile", tmp_path / "net.onnx", "--stop-after=import", "-o", tmp_path / "net.mlir")
    return tmp_path / request.param


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ({"ids": (2, 5)}, [(2, 5), (2, 5), (2, "t")]),
        ({"mask": ("rows", 5)}, [("rows", 5), ("rows", 5), ("rows", "t")]),
        ({"ids": ("s", "b")}, [("s", "b"), ("s", "b"), ("s", "t")]),
        ({"ids": (2, "s"), "other": (3, "t")}, [(2, "s"), ("b", "s"), (3, "t")]),
    ],
)
def test_a_shape_reaches_the_inputs_that_share_its_names(source, shapes, expected):
    model = kiln.compile(source, shapes=shapes)
    assert [info.shape for info in model.inputs] == expected
    sizes = [[2 if isinstance(dim, str) else dim for dim in shape] for shape in expected]
    ids, mask, other = (np.full(shape, 3, np.float32) for shape in sizes)
    np.testing.assert_array_equal(model(ids, mask, other)[0], ids + mask, strict=True)


def test_random_inputs_follow_a_shape(source):
    assert "mask f32[4, 7]" in kiln_cli("run", source, "--shape", "ids=4,7").stderr
