"""Tiny models and a runner for the tests of the command line and the Python package."""

import io
import pickle
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx

ROOT = Path(__file__).resolve().parents[2]

WEIGHTS = np.arange(12, dtype=np.float32).reshape(3, 4) - 5

TWO_ENTRIES = """
func.func @same(%x: tensor<2xf32> {kiln.name = "x"}) -> (tensor<2xf32> {kiln.name = "y"}) {
  return %x : tensor<2xf32>
}
func.func @twice(%x: tensor<2xf32> {kiln.name = "x"}) -> (tensor<2xf32> {kiln.name = "y"}) {
  %empty = tensor.empty() : tensor<2xf32>
  %y = linalg.add ins(%x, %x : tensor<2xf32>, tensor<2xf32>)
                  outs(%empty : tensor<2xf32>) -> tensor<2xf32>
  return %y : tensor<2xf32>
}
"""


def parse(graph):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {graph}')


def dense():
    """Two inputs that share a dynamic dimension, and two outputs in no alphabetical order."""
    model = parse("""
        net (float[batch, 3] x, float[batch, 4] bias) => (float[batch, 4] y, float[batch, 4] sum) {
            [project] product = MatMul(x, weights)
            [shift] sum = Add(product, bias)
            [rectify] y = Relu(sum)
        }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(WEIGHTS, "weights"))
    return model


def dense_inputs(batch=2, seed=0):
    """Small whole numbers, so that every order of summation gives the same bits."""
    rng = np.random.default_rng(seed)
    sizes = {"x": 3, "bias": 4}
    return {name: rng.integers(-9, 9, (batch, n)).astype(np.float32) for name, n in sizes.items()}


def assert_dense_outputs(outputs, inputs):
    total = inputs["x"] @ WEIGHTS + inputs["bias"]
    assert list(outputs) == ["y", "sum"]
    np.testing.assert_array_equal(outputs["y"], np.maximum(total, 0), strict=True)
    np.testing.assert_array_equal(outputs["sum"], total, strict=True)


def identity(array):
    """Copies an array of this type and rank from `x` to `y`."""
    element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    dims = [f"d{axis}" for axis in range(array.ndim)]
    model = parse("identity (float x) => (float y) { y = Identity(x) }")
    model.graph.input[0].CopyFrom(onnx.helper.make_tensor_value_info("x", element, dims))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info("y", element, dims))
    return model


def extremes(dtype):
    """Values that a wrong width or signedness would change."""
    if dtype == "bool":
        return np.array([True, False, True])
    limits = np.finfo(dtype) if dtype.startswith("float") else np.iinfo(dtype)
    return np.array([limits.min, 1, limits.max], dtype)


DTYPES = ["bool", "float16", "float32", "float64"] + [
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
]

UNSUPPORTED = parse("""
    odd (float[2] x) => (float[2] y) { [mystery] y = com.example.Frobnicate(x) }""")


def checkpoint():
    """The start of what `torch.save` writes."""
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("weights/data.pkl", pickle.dumps({}))
    return file.getvalue()


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"

# File name: its contents (None if it is missing), and what the error must say besides the name.
BAD_SOURCES = {
    "missing.onnx": (None, "No such file"),
    "missing.mlir": (None, "No such file"),
    "empty.onnx": (b"", "empty"),
    "pointer.onnx": (LFS_POINTER, "Git LFS"),
    "pointer.mlir": (LFS_POINTER, "Git LFS"),
    "weights.pt": (checkpoint(), "PyTorch checkpoint"),
    "renamed.onnx": (checkpoint(), "PyTorch checkpoint"),
    "old.pth": (pickle.dumps(0x1950A86A20F9469CFC6C, protocol=2), "PyTorch checkpoint"),
    "model.safetensors": (b'\x20\0\0\0\0\0\0\0{"w": {}}', "safetensors"),
    "wide.mlir": ("module {}".encode("utf-16"), "save it as UTF-8"),
    "nested.mlir": (b"module attributes {a = " + b"[" * 100_000, "nest more than"),
    "signs.mlir": (b"#m = affine_map<(i) -> (" + b"- " * 100_000 + b"i)>", "nest more than"),
    "rank.mlir": (
        b"func.func @main(%x: T) -> T { return %x : T }".replace(
            b"T", b"tensor<" + b"1x" * 65 + b"f32>"
        ),
        "rank is above 64",
    ),
    "empty.mlir": (b"", "no public function"),
    "noise.onnx": (np.random.default_rng(0).bytes(500), "ONNX"),
    "cut.onnx": (dense().SerializeToString()[:100], "ONNX"),
    "unsupported.onnx": (UNSUPPORTED.SerializeToString(), "Frobnicate"),
    "syntax.mlir": (b"func.func @main(\n%x: tensor<2xf32>) { oops }", ":2:"),
    "invalid.mlir": (
        b"func.func @main(%x: tensor<2xf32>) -> tensor<3xf32> { return %x : tensor<2xf32> }",
        "result type",
    ),
}

# How to spoil an artifact's bytes.
DAMAGE = {
    "empty": lambda data: b"",
    "foreign": lambda data: dense().SerializeToString(),
    "header-cut": lambda data: data[:20],
    "half": lambda data: data[: len(data) // 2],
    "flipped": lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:],
}

# Changes to `dense_inputs()`, where None removes an input, and the name that the error must give.
BAD_INPUTS = {
    "unknown-name": ({"x": None, "typo": np.zeros((2, 3), np.float32)}, "typo"),
    "extra": ({"extra": np.zeros(1, np.float32)}, "extra"),
    "missing": ({"bias": None}, "bias"),
    "type": ({"bias": np.zeros((2, 4))}, "bias"),
    "unsupported-type": ({"bias": np.zeros((2, 4), np.complex64)}, "bias"),
    "text": ({"bias": np.array(["a", "b"])}, "bias"),
    "rank": ({"bias": np.zeros(4, np.float32)}, "bias"),
    "size": ({"bias": np.zeros((2, 5), np.float32)}, "bias"),
    "unequal-symbol": ({"bias": np.zeros((3, 4), np.float32)}, "batch"),
}


def bad_inputs(case):
    changes, culprit = BAD_INPUTS[case]
    inputs = dense_inputs() | changes
    return {name: value for name, value in inputs.items() if value is not None}, culprit


def write_bad_source(folder, name):
    contents, reason = BAD_SOURCES[name]
    if contents is not None:
        (folder / name).write_bytes(contents)
    return folder / name, reason


def kiln_cli(*arguments, status=0):
    """Runs `kiln` and checks its exit status."""
    command = [ROOT / "build/bin/kiln", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == status, result.stderr
    return result
