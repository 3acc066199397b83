"""Checks the operators that a user defines, by both routes against eager PyTorch."""

import onnx
import pytest
import torch
from checkout import ROOT
from torch import Tensor
from torch_support import BUILDS, ROUTES, Function, assert_same

import kiln

MISH = ROOT / "examples/operators/mish.mlir"
OPS = """
!m = tensor<?x?xf32>
func.func @stats(%x: !m, %scale: tensor<f32>, %shift: tensor<1xf32> {kiln.name = "shift"})
    -> (tensor<?x1xf32>, !m) attributes {expects = {mode = "rows"}} {
  %sum = kiln.reduce sum %x axes [1] : (!m) -> tensor<?x1xf32>
  %scaled = kiln.mul %x, %scale : (!m, tensor<f32>) -> !m
  %shifted = kiln.add %scaled, %shift : (!m, tensor<1xf32>) -> !m
  return %sum, %shifted : tensor<?x1xf32>, !m
}
func.func @flip(%x: !m) -> !m {
  %y = kiln.transpose %x [1, 0] : (!m) -> !m
  return %y : !m
}
"""


def mish(x):
    return x * torch.nn.functional.softplus(x).tanh()


def stats(x, scale=2.0, mode="rows", *, shift):
    return x.sum(1, keepdim=True), (x * scale).add_(shift[0])


@torch.library.custom_op("acme::mish", mutates_args=())
def mish_op(x: Tensor) -> Tensor:
    return mish(x)


@torch.library.custom_op("acme::stats", mutates_args=())
def stats_op(
    x: Tensor, scale: float = 2.0, mode: str = "rows", *, shift: list[float]
) -> tuple[Tensor, Tensor]:
    return stats(x, scale, mode, shift=shift)


@torch.library.custom_op("acme::double_", mutates_args=["x"])
def double_op(x: Tensor) -> None:
    x.mul_(2)


mish_op.register_fake(torch.empty_like)
stats_op.register_fake(lambda x, *_, **__: (x.new_empty(x.shape[0], 1), torch.empty_like(x)))


@pytest.fixture
def ops(tmp_path):
    (tmp_path / "ops.mlir").write_text(OPS)
    return tmp_path / "ops.mlir"


def build(route, function, x, operators, **options):
    """Both sizes of `x` are dynamic."""
    if route == "kiln.compile":
        shapes = {"x0": ("n", "k")}
        return kiln.compile(Function(function), (x,), shapes=shapes, operators=operators, **options)
    options |= {"strict": True, "operators": operators}
    return torch.no_grad()(torch.compile(function, backend="kiln", options=options, dynamic=True))


def check(route, function, operators, expected=None, **options):
    compiled = build(route, function, torch.randn(3, 4), operators, **options)
    for x in (torch.randn(3, 4), torch.randn(7, 19)):
        assert_same(compiled(x), (expected or function)(x))
    return compiled


def onnx_model(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "acme": 1]> {text}')


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["python", "mlir", "onnx"])
def test_it_fuses_at_several_nodes(route, kind):
    model = onnx_model("g (float[a, b] x) => (float[a, b] y) { y = Mish(x) }")
    definition = {"python": mish, "mlir": MISH, "onnx": model}[kind]
    compiled = check(route, lambda x: mish_op(mish_op(x + 1) * 2) - x, {"acme::mish": definition})
    assert route == "torch.compile" or len(compiled.kernels) == 1


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("kind", ["python", "mlir"])
def test_arguments_and_several_results(route, kind, ops):
    def function(x):
        total, y = stats_op(x, shift=[0.5])
        return stats_op(y - total, 3.0, shift=[-1.0])

    check(route, function, {stats_op: stats if kind == "python" else ops})


@pytest.mark.parametrize("name", ["plain", "gpu"])
def test_other_builds(name, ops):
    operators = {torch.ops.acme.stats: ops, "acme::mish": mish}
    check("kiln.compile", lambda x: stats_op(mish_op(x), shift=[1.0]), operators, **BUILDS[name])


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("definition", [mish, MISH], ids=["python", "mlir"])
def test_pytorchs_own_operators_can_be_replaced(route, definition):
    """Kiln lowers the first, and PyTorch decomposes the others: by a table, and as a kernel."""
    operators = dict.fromkeys([torch.ops.aten.sin.default, "aten.silu", "aten::square"], definition)
    check(
        route,
        lambda x: torch.nn.functional.silu(x.sin()).square(),
        operators,
        lambda x: mish(mish(mish(x))),
    )


@pytest.mark.parametrize("route", ROUTES)
def test_a_definition_may_use_the_original_and_work_in_place(route):
    operators = {"aten::sin": lambda x: x.sin().mul_(2)}
    check(route, lambda x: (x + 1).sin_(), operators, lambda x: (x + 1).sin() * 2)


@pytest.mark.parametrize("route", ROUTES)
def test_a_definition_may_hold_weights(route):
    weights = torch.randn(1)
    operators = {"acme::mish": lambda x: x * weights + torch.tensor([2.0])}
    check(route, lambda x: mish_op(x), operators, lambda x: x * weights + 2)


@pytest.mark.parametrize("route", ROUTES)
def test_an_operator_that_changes_its_argument(route):
    def function(x):
        double_op(y := x + 1)
        return y

    def double(x):
        x.mul_(2)

    check(route, function, {double_op: double})


def test_python_functions_for_onnx_nodes():
    model = onnx_model("""g (float[n, 4] x) => (float[] y, float[] z) {
        a = acme.Affine<gain = 0.1, axes = [1], mode = "sum">(x, "", x)
        b, c = acme.Halves(a)
        y = acme.Affine<gain = inf, axes = [0, 1], mode = "none">(b, c)
        z = acme.Halves(c) }""")
    weights = torch.randn(4)

    def affine(x, scale=None, bias=None, *, gain, axes, mode):
        y = (x if scale is None else x * scale).clamp(max=gain) * weights[: x.shape[1]]
        return y + bias.sum(axes, keepdim=True) if mode == "sum" else y

    operators = {"acme.Affine": affine, "acme.Halves": lambda x: x.chunk(2, 1)}
    compiled = kiln.compile(model, operators=operators)
    for rows in (0, 1, 9):
        x = torch.randn(rows, 4)
        b, c = affine(x, None, x, gain=0.1, axes=[1], mode="sum").chunk(2, 1)
        expected = affine(b, c, gain=float("inf"), axes=[0, 1], mode="none"), c[:, :1]
        assert_same(tuple(map(torch.from_numpy, compiled(x.numpy()))), expected)
    with pytest.raises(kiln.Error, match=r"'acme.Affine': .* cannot take 3 inputs and the attrib"):
        kiln.compile(model, operators=operators | {"acme.Affine": mish})


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("operators", "message"),
    [
        ({}, r"acme.mish: this operator is not supported\n.*operators="),
        ({"acme::mush": mish}, "PyTorch has no operator 'acme::mush'"),
        ({"acme::mish": "missing.mlir"}, "operator 'acme::mish': missing.mlir: cannot read"),
        ({"acme::mish": lambda x, y: x}, r"takes \(x, y\) cannot stand for acme::mish\(Tensor x\)"),
        ({"acme::mish": lambda x: (x, x)}, r"returns \(.*, .*\) cannot stand for acme::mish"),
        ({"acme::mish": mish_op}, "uses that operator itself"),
        ({"acme::mish": "{ops}:stats"}, "acme::mish: @stats in .* is given nothing"),
        ({"acme::mish": "{ops}:flip"}, "gives size 4 where PyTorch expects 3"),
        ({"acme::double_": MISH}, "only a Python function can define it"),
    ],
    ids=["none", "name", "file", "takes", "returns", "itself", "signature", "size", "changes"],
)
def test_errors(route, operators, message, ops):
    operators = {k: v.format(ops=ops) if isinstance(v, str) else v for k, v in operators.items()}
    x = torch.randn(3, 4)
    with pytest.raises(kiln.Error, match=message):
        build(route, lambda x: mish_op(x), x, operators)(x)


def test_a_definition_that_is_never_used():
    with pytest.raises(kiln.Error, match="given for 'acme::mish', which the model never calls"):
        build("kiln.compile", torch.sin, torch.randn(3, 4), {"acme::mish": mish})
