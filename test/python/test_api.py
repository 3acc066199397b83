"""The `kiln` Python package."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
import toys
from checkout import shell_environment

import kiln


@pytest.fixture(scope="module")
def model():
    return kiln.compile(toys.dense())


def assert_runs_dense(model, batch=2, seed=0):
    inputs = toys.dense_inputs(batch, seed)
    toys.assert_dense_outputs(model.run(inputs), inputs)


def test_description(model):
    assert model.inputs == [("x", np.float32, ("batch", 3)), ("bias", np.float32, ("batch", 4))]
    assert [(output.name, output.shape[1]) for output in model.outputs] == [("y", 4), ("sum", 4)]
    assert any("project" in kernel.nodes for kernel in model.kernels)
    assert "x: float32['batch', 3]" in repr(model)


@pytest.mark.parametrize("batch", [0, 1, 7, 1000])
def test_one_compile_serves_every_size(model, batch):
    assert_runs_dense(model, batch)


@pytest.mark.parametrize("as_path", [str, Path])
@pytest.mark.parametrize("options", [{"opt_level": 0}, {"threads": 3, "device": "cpu"}])
def test_compile_from_a_path(tmp_path, as_path, options):
    onnx.save(toys.dense(), tmp_path / "dense.onnx")
    assert_runs_dense(kiln.compile(as_path(tmp_path / "dense.onnx"), **options))


def test_shapes():
    model = kiln.compile(toys.dense(), shapes={"x": (5, 3), "bias": [np.int64(5), 4]})
    assert model.outputs[0].shape == (5, 4)
    assert_runs_dense(model, batch=5)
    with pytest.raises(kiln.Error, match="'x'"):
        model.run(toys.dense_inputs(batch=2))


def test_call(model):
    x, bias = (inputs := toys.dense_inputs()).values()
    for y, total in (model(x, bias), model(x, bias=bias), model(bias=bias, x=x)):
        toys.assert_dense_outputs({"y": y, "sum": total}, inputs)
    with pytest.raises(kiln.Error, match="got 3 inputs"):
        model(x, bias, x)
    with pytest.raises(kiln.Error, match="'x' is given both"):
        model(x, x=x)


@pytest.mark.parametrize(
    "array",
    [*map(toys.extremes, toys.DTYPES), np.array([-3, 1e30], ml_dtypes.bfloat16), np.float32(2)],
    ids=lambda array: f"{array.dtype}-{array.ndim}d",
)
def test_every_element_type(array):
    result = kiln.compile(toys.identity(array))(array)
    assert (result.dtype, result.shape) == (array.dtype, array.shape)
    assert result.tobytes() == array.tobytes()


def test_elements_of_the_right_size_and_the_wrong_type_are_refused():
    dtypes = [*map(np.dtype, toys.DTYPES), np.dtype(ml_dtypes.bfloat16)]
    for dtype in dtypes:
        model = kiln.compile(toys.identity(np.zeros(1, dtype)))
        for other in (d for d in dtypes if d != dtype and d.itemsize == dtype.itemsize):
            with pytest.raises(kiln.Error, match="'x' has type"):
                model(np.zeros(3, other))


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "store",
    [
        np.asfortranarray,
        misaligned,
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda array: array[::-1].copy()[::-1],
        lambda array: array.astype(">f4"),
        lambda array: np.broadcast_to(array, array.shape),
    ],
    ids=["column-major", "misaligned", "strided", "reversed", "big-endian", "read-only"],
)
def test_any_memory_layout(model, store):
    inputs = toys.dense_inputs(batch=5)
    outputs = model.run({name: store(array) for name, array in inputs.items()})
    toys.assert_dense_outputs(outputs, inputs)


def test_outputs_outlive_later_runs_and_the_model():
    model = kiln.compile(toys.dense())
    inputs = toys.dense_inputs()
    outputs = model.run(inputs)
    model.run(toys.dense_inputs(seed=1))
    del model
    toys.assert_dense_outputs(outputs, inputs)
    assert outputs["y"].flags.writeable


def test_threads_share_a_model(model):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda n: assert_runs_dense(model, 1 + 37 * n % 500, n), range(200)))


def test_threads_compile_at_once():
    with ThreadPoolExecutor(3) as pool:
        for model in pool.map(kiln.compile, [toys.dense()] * 6):
            assert_runs_dense(model)


def test_save_and_load(model, tmp_path):
    path = tmp_path / "dense.kiln"
    model.save(path)
    loaded = kiln.load(str(path), threads=1)
    loaded.save(path)  # Over the file that it has mapped.
    assert_runs_dense(loaded)
    assert_runs_dense(kiln.load(path))
    assert list(tmp_path.iterdir()) == [path]


def test_running_a_saved_model_loads_no_llvm(model, tmp_path):
    model.save(tmp_path / "dense.kiln")
    script = (
        "import kiln, numpy, sys\n"
        "kiln.load(sys.argv[1])(numpy.ones((1, 3), 'f'), numpy.ones((1, 4), 'f'))\n"
        "print(open('/proc/self/maps').read())"
    )
    command = [sys.executable, "-c", script, tmp_path / "dense.kiln"]
    mapped = subprocess.check_output(command, env=shell_environment(), text=True)
    assert "kiln/_runtime" in mapped
    assert "libLLVM" not in mapped


def test_entry_points(tmp_path):
    (tmp_path / "two.mlir").write_text(toys.TWO_ENTRIES)
    x = np.float32([1.5, -2])
    twice = kiln.compile(tmp_path / "two.mlir", entry="twice")
    twice.save(tmp_path / "two.kiln")
    np.testing.assert_array_equal(twice(x), 2 * x)
    np.testing.assert_array_equal(kiln.load(tmp_path / "two.kiln", entry="same")(x), x)
    with pytest.raises(kiln.Error, match="thrice"):
        kiln.load(tmp_path / "two.kiln", entry="thrice")


@pytest.mark.parametrize("name", toys.BAD_SOURCES)
def test_bad_source(tmp_path, name):
    path, reason = toys.write_bad_source(tmp_path, name)
    with pytest.raises(kiln.Error) as raised:
        kiln.compile(path)
    assert str(raised.value).startswith(str(path))
    assert reason in str(raised.value).removeprefix(str(path))


@pytest.mark.parametrize(
    ("source", "expected"),
    [(42, "int"), (onnx.ModelProto(), "empty"), (toys.UNSUPPORTED, "mystery")],
    ids=["number", "empty", "unsupported"],
)
def test_bad_source_in_memory(source, expected):
    with pytest.raises(kiln.Error, match=expected):
        kiln.compile(source)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"target": "z80"}, "z80"),
        ({"target": None}, "target"),
        ({"device": "tpu"}, "tpu"),
        ({"threads": 0}, "threads"),
        ({"threads": "2"}, "threads"),
        ({"opt_level": 9}, "opt_level"),
        ({"entry": 0}, "entry"),
        ({"shapes": [(1, 3)]}, "shapes"),
        ({"shapes": {"typo": (1, 3)}}, "typo"),
        ({"shapes": {"bias": (4,)}}, "bias"),
        ({"shapes": {"bias": (1.5, 4)}}, "bias"),
    ],
)
def test_bad_option(options, expected):
    with pytest.raises(kiln.Error, match=expected):
        kiln.compile(toys.dense(), **options)


@pytest.mark.parametrize("damage", [*toys.DAMAGE, "missing", "folder"])
def test_bad_artifact(model, tmp_path, damage):
    path = tmp_path / "bad.kiln"
    if damage in toys.DAMAGE:
        model.save(path)
        path.write_bytes(toys.DAMAGE[damage](path.read_bytes()))
    elif damage == "folder":
        path.mkdir()
    with pytest.raises(kiln.Error, match=r"bad\.kiln: error: "):
        kiln.load(path)


@pytest.mark.parametrize("case", toys.BAD_INPUTS)
def test_bad_input_leaves_the_model_usable(model, case):
    inputs, culprit = toys.bad_inputs(case)
    with pytest.raises(kiln.Error, match=culprit):
        model.run(inputs)
    assert_runs_dense(model)


def test_inputs_that_are_no_arrays(model):
    with pytest.raises(kiln.Error, match="dict"):
        model.run(list(toys.dense_inputs().values()))
    with pytest.raises(kiln.Error, match="'x' is not an array"):
        model.run(toys.dense_inputs() | {"x": [[1], [2, 3]]})


@pytest.mark.parametrize("path", [3, "a\0.onnx"])
def test_what_is_no_path(model, path):
    for function in (kiln.compile, kiln.load, model.save):
        with pytest.raises(kiln.Error, match="a path"):
            function(path)


def test_failed_save_leaves_nothing_behind(model, tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "folder", tmp_path / "no/model.kiln"):
        with pytest.raises(kiln.Error, match=f"{path.name}: error: "):
            model.save(path)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        (["-X", "dev"], ""),
        (
            [],
            "threading.Thread(target=lambda _: time.sleep(99), args=[model], daemon=True).start()",
        ),
    ],
    ids=["nothing leaks", "a thread holds the model"],
)
def test_an_exit_prints_nothing(tmp_path, flags, ending):
    onnx.save(toys.dense(), tmp_path / "dense.onnx")
    script = f"""
import sys, threading, time, numpy
sys.path.insert(0, {str(Path(kiln.__file__).parents[1])!r})
import kiln
model = kiln.compile("dense.onnx")
outputs = model(numpy.ones((2, 3), "f"), numpy.ones((2, 4), "f"))
{ending}"""
    command = [sys.executable, *flags, "-c", script]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert not result.stderr
