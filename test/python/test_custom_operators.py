"""Checks the operators that a user defines for an ONNX model, against NumPy."""

import subprocess

import numpy as np
import onnx
import pytest
from checkout import ROOT, shell_environment
from onnx import numpy_helper
from onnx_support import floats

import kiln

HEADER = '<ir_version: 10, opset_import: ["": 21, "acme": 1]>'
BUILDS = {
    "optimised": {},
    "plain": {"opt_level": 0},
    "gpu": {"target": "sm_80", "device": "emulator"},
}
MISH = ROOT / "examples/operators/mish.mlir"
MISH_NODES = "s = Softplus(x) t = Tanh(s) y = Mul(x, t)"
OPS = """
#each = affine_map<(i, j) -> (i, j)>
!m = tensor<?x?xf32>

func.func @square(%x: !m) -> !m {
  %y = linalg.generic {indexing_maps = [#each, #each], iterator_types = ["parallel", "parallel"]}
      ins(%x : !m) outs(%x : !m) {
  ^bb0(%a: f32, %unused: f32):
    %zero = arith.constant 0.0 : f32
    %minus = arith.negf %a : f32
    %is_low = arith.cmpf olt, %a, %zero : f32
    %size = arith.select %is_low, %minus, %a : f32
    %b = arith.mulf %size, %size : f32
    linalg.yield %b : f32
  } -> !m
  return %y : !m
}

func.func @moments(%x: !m {kiln.dims = ["n", ""]}, %w: tensor<?x1xf32> {kiln.dims = ["n", ""]},
                   %shift: tensor<f32> {kiln.name = "shift"}) -> (tensor<?x1xf32>, !m)
    attributes {expects = {mode = "rows"}} {
  %weighted = kiln.mul %x, %w : (!m, tensor<?x1xf32>) -> !m
  %sum = kiln.reduce sum %weighted axes [1] : (!m) -> tensor<?x1xf32>
  %shifted = kiln.add %sum, %shift : (tensor<?x1xf32>, tensor<f32>) -> tensor<?x1xf32>
  %scan = composite.log_cum_sum_exp %x {axis = 1} : (!m) -> !m
  return %shifted, %scan : tensor<?x1xf32>, !m
}
"""


def mish(x):
    return x * np.tanh(np.logaddexp(x, 0))


def graph(signature, nodes):
    return onnx.parser.parse_model(f"{HEADER} g {signature} {{ {nodes} }}")


def one_node(node="y = acme.Op(x)"):
    return graph("(float[n, 4] x) => (float[] y)", node)


def function(text):
    return onnx.parser.parse_function(f'<domain: "mine", opset_import: ["": 21]> {text}')


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)


@pytest.fixture
def ops(tmp_path):
    (tmp_path / "ops.mlir").write_text(OPS)
    return tmp_path / "ops.mlir"


@pytest.fixture(params=["mlir", "function", "function in a file", "model", "model in a file"])
def mish_definition(request, tmp_path):
    model = graph("(float[a, b] x) => (float[a, b] y)", MISH_NODES)
    model.functions.append(function(f"Mish (x) => (y) {{ {MISH_NODES} }}"))
    onnx.save(model, path := tmp_path / "mish.onnx")
    return {
        "mlir": MISH,
        "function": model.functions[0],
        "function in a file": f"{path}:Mish",
        "model": model,
        "model in a file": path,
    }[request.param]


@pytest.mark.parametrize("build", BUILDS)
def test_one_definition_serves_several_nodes_and_sizes(mish_definition, build):
    model = graph(
        "(float[n, 4] x, float[3, 5] z) => (float[] y, float[] w)",
        "a = acme.Mish(x) b = Transpose(a) y = acme.Mish(b) w = acme.Mish(z)",
    )
    compiled = kiln.compile(model, operators={"acme.Mish": mish_definition}, **BUILDS[build])
    assert [info.shape for info in compiled.outputs] == [(4, "n"), (3, 5)]
    for rows in (0, 1, 37):
        y, w = compiled(x := floats(rows, 4), z := floats(3, 5))
        assert_close(y, mish(mish(x).T))
        assert_close(w, mish(z))


def test_it_fuses_with_its_neighbours(mish_definition):
    model = graph("(float[n, 16] x) => (float[] y)", "a = MatMul(x, w) b = acme.Mish(a) y = Neg(b)")
    model.graph.initializer.append(numpy_helper.from_array(floats(16, 32), "w"))
    kernels = kiln.compile(model, operators={"acme.Mish": mish_definition}).kernels
    assert len([kernel for kernel in kernels if "_rows" not in kernel.name]) == 1


@pytest.mark.parametrize("build", BUILDS)
def test_linalg_fuses_too(ops, build):
    model = one_node("a = Tanh(x) b = acme.Op(a) y = Add(b, x)")
    compiled = kiln.compile(model, operators={"acme.Op": f"{ops}:square"}, **BUILDS[build])
    assert_close(compiled(x := floats(7, 4)), np.tanh(x) ** 2 + x)
    assert build == "plain" or len(compiled.kernels) == 1


def test_other_linalg_is_a_kernel_of_its_own(ops):
    ops.write_text(OPS.replace("arith.mulf %size, %size", "math.round %size"))
    compiled = kiln.compile(one_node(), operators={"acme.Op": ops})
    assert compiled(np.float32([[0.5, -2.5, 1.2, 0]])).tolist() == [[1, 3, 1, 0]]


def test_an_elementwise_function_takes_any_rank_and_replaces_a_known_operator():
    model = graph(
        "(float[2, n, 3] x, float s) => (float[] y, float[] t)", "y = Relu(x) t = Relu(s)"
    )
    y, t = kiln.compile(model, operators={"Relu": MISH})(x := floats(2, 5, 3), np.float32(-1))
    assert_close(y, mish(x))
    assert_close(t, np.float32(mish(-1.0)))


@pytest.mark.parametrize("build", BUILDS)
def test_attributes_and_several_results_from_the_function_that_fits(ops, build):
    model = graph(
        "(float[n, k] x, float[m, 1] w) => (float[] y, float[] z)",
        'y, z = acme.Op<shift = 3, mode = "rows">(x, w)',
    )
    compiled = kiln.compile(model, operators={"acme.Op": ops}, **BUILDS[build])
    y, z = compiled(x := floats(5, 9), w := floats(5, 1))
    assert_close(y, (x * w).sum(1, keepdims=True) + 3)
    assert_close(z, np.logaddexp.accumulate(x, 1))
    with pytest.raises(kiln.Error, match="an argument has size 4 where its function takes 5"):
        compiled(x, floats(4, 1))


def test_tensors_are_read_from_the_file_that_holds_them():
    """Both hold raw data, which the importer knows by its place in a file."""
    given = function("""Op <scale> (x) => (y) {
        s = Constant<value: tensor = @scale>() b = Constant() p = Mul(x, s) y = Add(p, b) }""")
    scale, bias = floats(4), floats(1, 4)
    given.node[1].attribute.append(
        onnx.helper.make_attribute("value", numpy_helper.from_array(bias))
    )
    model = one_node()
    model.graph.node[0].attribute.append(
        onnx.helper.make_attribute("scale", numpy_helper.from_array(scale))
    )
    compiled = kiln.compile(model, operators={"acme.Op": given})
    assert_close(compiled(x := floats(3, 4)), x * scale + bias)


def test_in_a_loop():
    model = graph(
        "(float[n, 4] x, int64 count) => (float[] y)",
        """y = Loop(count, "", x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] z) {
            on = Identity(go) z = acme.Mish(h) }>""",
    )
    compiled = kiln.compile(model, operators={"acme.Mish": MISH})
    assert_close(compiled(x := floats(3, 4), np.int64(2)), mish(mish(x)))


def test_the_cache_sees_a_changed_file(tmp_path):
    path, x = tmp_path / "op.mlir", floats(2, 4)
    for op, expected in [("neg", -x), ("abs", abs(x))]:
        path.write_text(f"""func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {{
            %y = kiln.{op} %x : tensor<?xf32>
            return %y : tensor<?xf32> }}""")
        assert_close(kiln.compile(one_node(), operators={"acme.Op": path})(x), expected)


def test_command_line(ops, tmp_path):
    def run(*words):
        command = [ROOT / "build/bin/kiln", *words, "--operator", "acme.Op=ops.mlir:square"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, text=True, env=shell_environment()
        )

    onnx.save(one_node(), tmp_path / "net.onnx")
    assert run("check", "net.onnx").returncode == 0
    assert run("compile", "net.onnx", "-o", "net.kiln").returncode == 0
    assert_close(kiln.load(tmp_path / "net.kiln")(x := floats(3, 4)), x * x)
    assert "already compiled" in run("run", "net.kiln").stderr
    assert run("compile", "net.onnx", "-o", "ops.mlir").returncode != 0
    assert ops.read_text() == OPS


@pytest.mark.parametrize(
    ("node", "definition", "message"),
    [
        ("y = acme.Other(x)", "{ops}", "given for 'acme.Op', but .* operators are: acme.Other"),
        ("y = acme.Op(x)", "missing.mlir", "operator 'acme.Op': missing.mlir: cannot read"),
        ("y = acme.Op(x)", "missing.onnx:F", "operator 'acme.Op': missing.onnx: cannot read"),
        ("y = acme.Op(x)", "{ops}:cube", "no public function @cube; it has @square, @moments"),
        ("y = acme.Op(x)", 3, "operator 'acme.Op' cannot be defined by 3"),
        ("y = acme.Op(x, x)", "{ops}:square", "@square in .* has no parameter for 'input1'"),
        ("y = acme.Op<k = 2>(x)", "{ops}:square", "has no parameter for 'k'"),
        ("y = acme.Op(x)", "{ops}:moments", "is given nothing for its parameter 2"),
        (
            'y = acme.Op<mode = "a">(x)',
            "{ops}:square",
            r'`attributes \{expects = \{mode = "a"\}\}`',
        ),
        ('y = acme.Op<mode = "a">(x)', "{ops}:moments", 'expects mode to be "rows", not "a"'),
        ("y, z = acme.Op(x)", "{ops}:square", "the node has 2 outputs, but its function gives 1"),
        (
            "h = Cast<to = 10>(x) y = acme.Op(h)",
            "{ops}:square",
            r"takes tensor<\?x\?xf32> for 'input0', which is tensor<\?x4xf16>",
        ),
        ("y = acme.Op<k = 2>(x)", function("F (x) => (y) { y = Neg(x) }"), "no attribute 'k'"),
        ("y = acme.Op(x)", function("F (x) => (y) { y = Gone(x) }"), "y/y  Gone is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_errors(ops, node, definition, message):
    definition = definition.format(ops=ops) if isinstance(definition, str) else definition
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(one_node(node), operators={"acme.Op": definition})


def test_a_mistake_in_the_file_is_reported_with_its_line(tmp_path):
    (path := tmp_path / "bad.mlir").write_text("func.func @f() {\n  kiln.nonsense\n}")
    with pytest.raises(kiln.Error, match=r"operator 'acme.Op': .*bad.mlir:2:3: "):
        kiln.compile(one_node(), operators={"acme.Op": path})


def test_a_refusal_names_the_way_out():
    with pytest.raises(kiln.Error, match=r"acme\.Op is not supported; define it with --operator"):
        kiln.compile(one_node())
