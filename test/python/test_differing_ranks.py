"""An If whose branches differ in rank, as exporters write for `squeeze`, against ONNX Runtime."""

import pytest
from onnx_support import OPT_LEVELS, assert_matches_reference, floats, parse

import kiln


def squeeze(result, source, axis):
    """What PyTorch exports for `source.squeeze(axis)` where that size is dynamic."""
    return f"""
        {result}_axis = Constant<value = int64[1] {{{axis}}}>()
        {result}_shape = Shape({source})
        {result}_size = Gather({result}_shape, {result}_axis)
        {result}_one = Constant<value = int64[1] {{1}}>()
        {result}_is_one = Equal({result}_size, {result}_one)
        [{result}_if] {result} = If({result}_is_one) <
            then_branch = a () => (float[] p) {{ p = Squeeze({source}, {result}_axis) }},
            else_branch = b () => (float[] q) {{ q = Identity({source}) }}>
    """


def graph(body, outputs="float[] y"):
    return parse(f"g (float[n, m, 3] x) => ({outputs}) {{ {body} }}")


def feeds(*sizes):
    return [{"x": floats(n, m, 3)} for n, m in sizes or [(1, 1), (1, 4), (2, 1), (3, 5)]]


REJOINING = {
    "reduction": squeeze("s", "x", 0) + "t = Softmax<axis = 0>(s) y = ReduceL2<keepdims = 0>(t)",
    "broadcast": squeeze("s", "x", 1) + "t = Tanh(s) u = Exp(x) y = Add(t, u)",
    "twice": squeeze("s", "x", 0) + squeeze("t", "s", -2) + "y = Flatten<axis = 1>(t)",
    "same condition": squeeze("s", "x", 0) + squeeze("t", "x", 0) + "u = Mul(s, t) y = Flatten(u)",
    "sizes": squeeze("s", "x", 0)
    + "z = Shape(s) f = Flatten(s) e = Exp(f) r = Reshape(e, z) y = Flatten<axis = -1>(r)",
    "later constants": squeeze("s", "x", 0)
    + """axes = Constant<value = int64[1] {0}>() t = Neg(s) u = Flatten(t)
         y = Unsqueeze(u, axes)""",
    "read in a branch": squeeze("s", "x", 1)
    + """total = ReduceSum<keepdims = 0>(x) zero = Sub(total, total) c = Less(total, zero)
         y = If(c) <then_branch = a () => (float[] p) { p = Flatten(s) },
                    else_branch = b () => (float[] q) { q = Flatten(x) }>""",
    # As around an LSTM, which takes inputs with or without a batch.
    "test of the rank": squeeze("s", "x", 0)
    + """z = Shape(s) rank = Size(z) two = Constant<value = int64 {2}>() c = Equal(rank, two)
         y = If(c) <then_branch = a () => (float[] p) { p = Unsqueeze(s, s_axis) },
                    else_branch = b () => (float[] q) { q = Neg(s) }>""",
}


@pytest.mark.parametrize("body", REJOINING.values(), ids=REJOINING)
def test_both_ranks_work(body, tmp_path):
    assert_matches_reference(graph(body), feeds(), opt_level=2)
    kiln.compile(graph(body)).save(tmp_path / "one-build.kiln")


def test_on_the_plain_path_and_a_gpu(request):
    assert_matches_reference(graph(REJOINING["twice"]), feeds(), opt_level=0)
    request.getfixturevalue("on_gpu")
    assert_matches_reference(graph(REJOINING["twice"]), feeds(), opt_level=2)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
@pytest.mark.parametrize(
    ("permutation", "works", "fails"), [("1, 0", (4, 1), (4, 2)), ("2, 0, 1", (4, 2), (4, 1))]
)
def test_only_one_rank_suits_a_later_node(permutation, works, fails, opt_level):
    model = graph(squeeze("s", "x", 1) + f"t = Exp(s) y = Transpose<perm = [{permutation}]>(t)")
    assert_matches_reference(model, feeds(works), opt_level)
    with pytest.raises(kiln.Error, match=r"s_if.*gives a rank that node 'y' cannot take"):
        kiln.compile(model, opt_level=opt_level).run(*feeds(fails))


@pytest.mark.parametrize(
    ("declared", "works", "fails"), [("m, 3", (1, 2), (2, 2)), ("n, m, 3", (2, 2), (1, 2))]
)
def test_an_output_declares_its_rank(declared, works, fails):
    model = graph(squeeze("s", "x", 0) + "y = Relu(s)", f"float[{declared}] y")
    assert_matches_reference(model, feeds(works), opt_level=2)
    with pytest.raises(kiln.Error, match="a rank that the outputs do not declare"):
        kiln.compile(model).run(*feeds(fails))


def test_an_output_of_any_rank(tmp_path):
    model = graph(squeeze("s", "x", 0) + "y = Relu(s)")
    assert_matches_reference(model, feeds(), opt_level=2)
    with pytest.raises(kiln.Error, match="anew for each shape of its inputs; give fixed shapes"):
        kiln.compile(model).save(tmp_path / "any.kiln")
    kiln.compile(model, shapes={"x": (1, "m", 3)}).save(tmp_path / "fixed.kiln")


def test_only_the_node_at_fault_is_blamed():
    with pytest.raises(kiln.Error, match=r"1 of \d+ nodes cannot be compiled\n  y  Unknown is not"):
        kiln.compile(graph(squeeze("s", "x", 0) + "t = Neg(s) y = Unknown(t)"))


def test_many_in_a_row():
    layers = "".join(
        squeeze(f"s{i}", f"x{i or ''}", i % 2) + f"t{i} = Sin(s{i}) x{i + 1} = Reshape(t{i}, z)"
        for i in range(12)
    )
    assert_matches_reference(graph(f"z = Shape(x) {layers} y = Neg(x12)"), feeds(), opt_level=0)
