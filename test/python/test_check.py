"""`kiln check`. With no tolerance, an approximation or a legal reordering is a real mismatch."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from toys import kiln_cli

EXACTLY = ("--rtol", 0, "--atol", 0)

CHAIN = """
    chain (float[n, 64] x) => (float[n, 64] same, float[n, 64] y) {
        [negate] same = Neg(x)
        [square] squares = Mul(same, same)
        [rectify] positive = Relu(same)
        [squash] curve = Tanh(positive)
        [join] total = Add(curve, squares)
        y = Neg(total)
    }"""


@pytest.fixture(autouse=True)
def chain_in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toys.parse(CHAIN), "chain.onnx")


def save_chain_reference(*names, curve=np.tanh):
    x = np.random.default_rng(0).standard_normal((5, 64), np.float32)
    np.savez("in.npz", x=x)
    tensors = {"same": -x, "squares": x * x, "positive": np.maximum(-x, 0)}
    tensors["curve"] = curve(tensors["positive"])
    tensors["y"] = -(tensors["curve"] + tensors["squares"])
    np.savez("out.npz", **{name: tensors[name] for name in names})
    return "--input", "in.npz", "--expect", "out.npz"


def test_the_default_tolerance_allows_for_rounding():
    same, y = kiln_cli("check", "chain.onnx").stdout.splitlines()
    assert same == "same f32[1, 64] matches (off by at most 0)"
    assert y.startswith("y f32[1, 64] matches")


def test_names_the_first_node_that_differs():
    result = kiln_cli("check", "chain.onnx", "--shape", "x=9,64", *EXACTLY, status=1)
    assert "y f32[9, 64] differs in" in result.stdout
    assert "the first node that differs from -O0 is 'squash'\n  curve f32[9, 64]" in result.stderr


def test_a_difference_that_needs_two_nodes_to_merge_still_shows():
    """Whole numbers convolve exactly, until the batch norm is folded into the weights."""
    model = toys.parse("""
        net (float[1, 4, 6, 6] x) => (float[1, 4, 4, 4] y)
            <float[4] scale = {0.3, 0.7, 1.1, 1.3}, float[4] zero = {0, 0, 0, 0}> {
            [convolve] features = Conv(x, weights)
            [normalise] scaled = BatchNormalization(features, scale, zero, zero, scale)
            [rectify] y = Relu(scaled)
        }""")
    rng = np.random.default_rng(0)
    weights = rng.integers(-9, 9, (4, 4, 3, 3)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "weights"))
    onnx.save(model, "net.onnx")
    np.save("x.npy", rng.integers(-9, 9, (1, 4, 6, 6)).astype(np.float32))
    result = kiln_cli("check", "net.onnx", "--input", "x.npy", "--json", *EXACTLY, status=1)
    report = json.loads(result.stdout)
    assert report["first_node"] == "normalise"
    assert 0 < report["outputs"][0]["largest_error"] < 1e-3


CONTROL_FLOW = {
    "If": """[flow] inner = If(taken) <
        then_branch = a () => (float[] p) { [squash] p = Tanh(same) },
        else_branch = b () => (float[] p) { p = Abs(same) }>""",
    "Loop": """[flow] inner = Loop(trips, taken, same) <
        body = a (int64 i, bool go, float[] v) => (bool again, float[] w) {
            again = Identity(go)
            [squash] w = Tanh(v)
        }>""",
}


@pytest.mark.parametrize("op", CONTROL_FLOW)
def test_a_difference_in_a_body_is_put_down_to_its_node(op):
    text = f"""net (float[9, 64] x, bool taken) => (float[9, 64] y) <int64 trips = {{3}}> {{
        [negate] same = Neg(x)
        {CONTROL_FLOW[op]}
        [last] y = Neg(inner)
    }}"""
    onnx.save(toys.parse(text), "net.onnx")
    x = np.random.default_rng(0).standard_normal((9, 64), np.float32)
    np.savez("taken.npz", x=x, taken=True)
    np.savez("skipped.npz", x=x, taken=False)
    kiln_cli("check", "net.onnx", "--input", "taken.npz")
    kiln_cli("check", "net.onnx", "--input", "skipped.npz", *EXACTLY)
    result = kiln_cli("check", "net.onnx", "--input", "taken.npz", "--json", *EXACTLY, status=1)
    assert json.loads(result.stdout)["first_node"] == "flow"


def test_an_op_in_an_mlir_file_is_named_by_its_line():
    Path("net.mlir").write_text("""!t = tensor<999xf32>
        func.func @main(%x: !t) -> !t {
          %empty = tensor.empty() : !t
          %a = linalg.abs ins(%x : !t) outs(%empty : !t) -> !t
          %b = linalg.exp ins(%a : !t) outs(%empty : !t) -> !t
          return %b : !t
        }""")
    assert "'linalg.exp on line 5'" in kiln_cli("check", "net.mlir", *EXACTLY, status=1).stderr


@pytest.mark.parametrize("options", [[], ["-O0"]])
def test_expected_tensors_locate_the_node(options):
    kiln_cli("check", "chain.onnx", *save_chain_reference("same", "y"), *options)
    files = save_chain_reference("same", "y", "positive", "curve", "squares", curve=np.sin)
    result = kiln_cli("check", "chain.onnx", *files, *options, status=1)
    assert "the first node that differs from out.npz is 'squash'" in result.stderr


def test_expected_outputs_alone_cannot_locate_a_fault_that_both_builds_share():
    files = save_chain_reference("same", "y", curve=np.sin)
    assert "add intermediate tensors" in kiln_cli("check", "chain.onnx", *files, status=1).stderr
    kiln_cli("check", "chain.onnx", *files, "--atol", 2)


def test_an_artifact_needs_a_reference():
    kiln_cli("compile", "chain.onnx", "-o", "chain.kiln")
    assert "--expect" in kiln_cli("check", "chain.kiln", status=2).stderr
    kiln_cli("check", "chain.kiln", *save_chain_reference("same", "y"))
    kiln_cli("check", "chain.kiln", *save_chain_reference("same", "y", curve=np.sin), status=1)


@pytest.mark.parametrize(
    ("actual", "expected", "status"),
    [
        ([np.nan, np.inf, 1.0], [np.nan, np.inf, 1.0], 0),
        ([np.nan, 1.0], [0.0, 1.0], 1),
        ([1.0, 1.0], [np.inf, 1.0], 1),
        ([1.0, 1.0], [[1.0, 1.0]], 1),
        ([2**60], [2**60 + 1], 1),
    ],
)
def test_special_values_shapes_and_integers(actual, expected, status):
    onnx.save(toys.identity(np.array(actual)), "identity.onnx")
    np.save("x.npy", actual)
    np.savez("y.npz", y=expected)
    kiln_cli("check", "identity.onnx", "--input", "x.npy", "--expect", "y.npz", status=status)


def test_bad_references_and_tolerances():
    result = kiln_cli("check", "chain.onnx", *save_chain_reference("y"), status=1)
    assert result.stderr == "out.npz: error: there is no array for output 'same'\n"
    assert "gone.npz" in kiln_cli("check", "chain.onnx", "--expect", "gone.npz", status=1).stderr
    for tolerance in ("-1", "nan", "loose"):
        kiln_cli("check", "chain.onnx", "--rtol", tolerance, status=2)
