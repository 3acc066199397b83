"""`kiln check`. With no tolerance, an approximation or a legal reordering is a real mismatch."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from quantization_support import convolutional, transformer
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


def check_against(graph, x, y, *flags, status):
    onnx.save(toys.parse(graph), "net.onnx")
    np.savez("in.npz", x=x)
    np.savez("out.npz", y=np.float32(y))
    files = "--input", "in.npz", "--expect", "out.npz"
    return kiln_cli("check", "net.onnx", *files, *flags, status=status).stdout


@pytest.mark.parametrize("kind", ["float", "int32"])
def test_a_large_value_excuses_no_other(kind):
    graph = f"g ({kind}[n] x) => (float[n] y) {{ f = Cast <to = 1> (x)  y = Exp (f) }}"
    x = np.array([1, 20, 88], {"float": "f4", "int32": "i4"}[kind])
    check_against(graph, x, np.exp([1, 20, 88]), status=0)
    assert "2 of 3" in check_against(graph, x, [-5, -1e30, np.exp(88)], status=1)
    assert "1 of 3" in check_against(graph, x, np.exp([1.01, 20, 88]), status=1)


@pytest.mark.parametrize("kind", ["float", "int32"])
def test_large_values_do_not_excuse_one_that_no_nudge_moves(kind):
    graph = f"g ({kind}[n] x) => (float[n] y) {{ f = Cast <to = 1> (x)  y = Exp (f) }}"
    x = np.array([0, 70, 75, 80, 88], {"float": "f4", "int32": "i4"}[kind])
    for wrong in (-1e25, 2):
        assert "1 of 5" in check_against(graph, x, [wrong, *np.exp(np.float64(x[1:]))], status=1)


@pytest.mark.parametrize("others", [np.linspace(2, 80, 999), np.full(999, 80)], ids=["any", "all"])
def test_many_large_values_excuse_no_other(others):
    graph, x = "g (float[n] x) => (float[n] y) { y = Exp (x) }", np.float32([1, *others])
    check_against(graph, x, np.exp(np.float64(x)), status=0)
    assert "at [0]" in check_against(graph, x, np.exp([1.01, *np.float64(x[1:])]), status=1)


def test_sums_that_cancel_are_held_to_the_scale_of_their_own_row():
    rng = np.random.default_rng(0)
    x = np.float32(rng.standard_normal((6, 256)) * 1e3 ** np.arange(6)[:, None])
    w = rng.standard_normal((256, 2000), np.float32)
    model = toys.parse("g (float[6, 256] x) => (float[6, 2000] y) { y = MatMul (x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(w, "w"))
    onnx.save(model, "net.onnx")
    np.savez("in.npz", x=x)
    command = "check", "net.onnx", "--input", "in.npz"
    for flags in ([], ["--precision=bf16"], ["--quantize=w8"], ["--quantize=int8"]):
        kiln_cli(*command, *flags)

    y = np.float64(x) @ w
    y[0, 7] += 1
    np.savez("out.npz", y=np.float32(y))
    result = kiln_cli(*command, "--expect", "out.npz", status=1)
    assert "differs in 1 of 12000 values; at [0, 7]" in result.stdout


def test_a_result_in_which_nearly_all_sums_cancel_passes():
    rng = np.random.default_rng(0)
    x = np.float32(1000 + rng.standard_normal((500, 4)) / 1000)
    x[0, 0] = 0
    graph = """g (float[n, 4] x) => (float[n] y) <float[4] w = {0.1, 0.2, 0.4, -0.7}> {
        y = MatMul (x, w)
    }"""
    y = np.float64(x) @ np.float32([0.1, 0.2, 0.4, -0.7])
    check_against(graph, x, y, "--atol=0", status=1)
    check_against(graph, x, y, status=0)


@pytest.mark.parametrize("flags", [["--precision=f16"], ["--precision=bf16"], ["--quantize=w8"]])
@pytest.mark.parametrize("network", [convolutional, transformer])
def test_narrow_networks_pass(network, flags):
    model, inputs = network()
    onnx.save(model, "net.onnx")
    np.savez("in.npz", **inputs)
    kiln_cli("check", "net.onnx", "--input", "in.npz", *flags)


def test_the_tails_of_a_function_that_saturates_pass():
    x = np.float32(np.linspace(-30, 5, 500))
    y = (1 + np.tanh(x / 2)) / 2
    check_against("g (float[n] x) => (float[n] y) { y = Sigmoid (x) }", x, y, status=0)


def test_bad_references_and_tolerances():
    result = kiln_cli("check", "chain.onnx", *save_chain_reference("y"), status=1)
    assert result.stderr == "out.npz: error: there is no array for output 'same'\n"
    assert "gone.npz" in kiln_cli("check", "chain.onnx", "--expect", "gone.npz", status=1).stderr
    for tolerance in ("-1", "nan", "loose"):
        kiln_cli("check", "chain.onnx", "--rtol", tolerance, status=2)
