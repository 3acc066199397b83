"""Checks ONNX's sequences and optionals, inside a graph, against ONNX Runtime."""

import itertools

import numpy as np
import pytest
from onnx_support import OPT_LEVELS, floats, parse, run_reference

import kiln

NUMBERS = (
    "<int64 zero = {0}, int64 one = {1}, int64 two = {2}, int64 three = {3}, int64 last = {-1}"
)
LISTS = "int64[1] at0 = {0}, int64[1] at1 = {1}, int64[2] both = {0, 1}, bool yes = {1}>"


def graph(inputs, body, functions=""):
    return parse(f"g ({inputs}) => (float[] y) {NUMBERS}, {LISTS} {{ {body} }} {functions}")


def loop(step, count="n", start="empty"):
    """`all` is what `step` makes of `s`, as `next`, over `count` trips."""
    return f"""empty = SequenceEmpty()
        all = Loop({count}, yes, {start}) <body = b (int64 i, bool go, seq(float[]) s)
            => (bool on, seq(float[]) next) {{ on = Identity(go) {step} }}>"""


def branch(then, otherwise, kind="seq(float[])"):
    """`r` is `p` from one of the two, as `c` says."""
    return f"""r = If(c) <then_branch = a () => ({kind} p) {{ {then} }},
        else_branch = b () => ({kind} p) {{ {otherwise} }}>"""


def feeds(**choices):
    rows = itertools.product(*choices.values())
    return [dict(zip(choices, map(np.asarray, row), strict=True)) for row in rows]


def corner(axes):
    """`item` is the first i + 1 elements of `x` along `axes`."""
    count = 2 if axes == "both" else 1
    return f"""j = Add(i, one) size = Constant<value_ints = [{count}]>() ends = Expand(j, size)
        starts = Sub(ends, ends) item = Slice(x, starts, ends, {axes})"""


X = [floats(1, 6), floats(5, 6), floats(6, 6)]
SCALED = "f = Cast<to = 1>(i) item = Mul(x, f)"
APPEND = " next = SequenceInsert(s, item)"
CASES = {
    "list": (
        "float[n, 6] x",
        """a = Neg(x) b = ReduceSum<keepdims = 0>(x) c = Tanh(x) s = SequenceConstruct(x, b)
        t = SequenceInsert(s, a, last) u = SequenceInsert(t, c, zero) v = SequenceErase(u)
        w = Identity(v) z = SequenceErase(w, one)
        y = ConcatFromSequence<axis = -1, new_axis = 1>(z)""",
        feeds(x=[*X, floats(0, 6)]),
    ),
    "chunks": (
        "float[n, 6] x",
        """s = SplitToSequence<axis = 1>(x, three) a = SequenceAt(s, zero) b = SequenceAt(s, one)
        y = Mul(a, b)""",
        feeds(x=[*X, floats(0, 6)]),
    ),
    "list at any position": (
        "float[n, 6] x, int64 i",
        """k = Constant<value_ints = [1, 0, 3, 2]>() s = SplitToSequence<axis = 1>(x, k)
        y = SequenceAt(s, i)""",
        feeds(x=X[1:2], i=range(-4, 4)),
    ),
    "unbind": (
        "float[n, 6] x, int64 i",
        """s = SplitToSequence<keepdims = 0>(x, one) a = SequenceAt(s, i) k = SequenceLength(s)
        f = Cast<to = 1>(k) b = Mul(a, f) t = ConcatFromSequence<axis = 1, new_axis = 1>(s)
        c = Transpose(t) y = Add(c, b)""",
        feeds(x=X, i=[0, -1]),
    ),
    "split by a step from the caller": (
        "float[n, 6] x, int64 step",
        """s = SplitToSequence(x, step) a = SequenceAt(s, last) t = SequenceErase(s, zero)
        u = SequenceInsert(t, a) v = SequenceInsert(u, x, zero)
        y = ConcatFromSequence<axis = 0>(v)""",
        feeds(x=X, step=[1, 2, 4, 9]),
    ),
    "split by sizes from the caller": (
        "float[6, n] x, int64[k] sizes",
        "s0 = SplitToSequence(x, sizes) k = SequenceLength(s0) "
        + loop("a = SequenceAt(s0, i) item = Softmax<axis = 0>(a)" + APPEND, "k")
        + " y = ConcatFromSequence<axis = 0>(all)",
        feeds(x=X[2:], sizes=[[6], [1, 0, 3, 2]]),
    ),
    "repeat_interleave": (
        "float[n, 6] x, int64[n] counts",
        """shape = Shape(counts) ones = ConstantOfShape<value = int64[1] {1}>(shape)
        rows = SplitToSequence(x, ones) each = SplitToSequence(counts, ones) n = Size(counts) """
        + loop(
            """row = SequenceAt(rows, i) k = SequenceAt(each, i) to = Concat<axis = 0>(k, at1)
            item = Expand(row, to)"""
            + APPEND
        )
        + " y = ConcatFromSequence<axis = 0>(all)",
        feeds(x=X[1:2], counts=[[2, 0, 1, 3, 1]]),
    ),
    "even parts side by side": (
        "float[n, 6] x",
        "s = SplitToSequence(x) y = ConcatFromSequence<axis = 1>(s)",
        feeds(x=X),
    ),
    "long unbind": (
        "float[1500, 2] x",
        """s = SplitToSequence<keepdims = 0>(x) t = SequenceErase(s, two)
        y = ConcatFromSequence<axis = 0>(t)""",
        feeds(x=[floats(1500, 2)]),
    ),
    "append and stack": (
        "float[m, 6] x, int64 n",
        loop(SCALED + APPEND) + " y = ConcatFromSequence<axis = 1, new_axis = 1>(all)",
        feeds(x=[floats(5, 6), floats(0, 6)], n=[1, 70, 3]),
    ),
    "append rows of other sizes": (
        "float[m, 6] x, int64 n",
        "start = SequenceConstruct(x) "
        + loop(corner("at0") + APPEND, start="start")
        + " y = ConcatFromSequence<axis = 0>(all)",
        feeds(x=X[:2], n=[0, 1, 7]),
    ),
    "append columns of other sizes": (
        "float[m, 6] x, int64 n",
        loop(corner("at1") + APPEND) + " y = ConcatFromSequence<axis = 1>(all)",
        feeds(x=X[:2], n=[1, 4]),
    ),
    "items that differ in every size": (
        "float[m, 6] x, int64 n, int64 from, int64 to, int64 k",
        loop(corner("both") + APPEND)
        + """ a = SequenceAt(all, from) s1 = SequenceErase(all, from) s2 = SequenceInsert(s1, a, to)
        y = SequenceAt(s2, k)""",
        feeds(x=X[1:2], n=[4], **{"from": [0, 2, -1]}, to=[0, 1, 3], k=range(4)),
    ),
    "read the last item while appending": (
        "float[m, 6] x, int64 n",
        "start = SequenceConstruct(x) "
        + loop("a = SequenceAt(s, last) b = Add(a, x) item = Tanh(b)" + APPEND, start="start")
        + " y = ConcatFromSequence<axis = 0, new_axis = 1>(all)",
        feeds(x=X[:2], n=[0, 5]),
    ),
    "replace items in a loop": (
        "float[m, 6] x, int64 n",
        "start = SequenceConstruct(x, x, x) "
        + loop(SCALED + " t = SequenceErase(s, i) next = SequenceInsert(t, item, i)", start="start")
        + " y = ConcatFromSequence<axis = 1>(all)",
        feeds(x=X[1:2], n=[0, 2, 3]),
    ),
    "a list of states": (
        "float[m, 6] x, int64 n",
        "total = ReduceSum<keepdims = 0>(x) start = SequenceConstruct(x, total) "
        + loop(
            """a = SequenceAt(s, zero) b = SequenceAt(s, one) c = Add(a, b) d = Cos(b)
            next = SequenceConstruct(c, d)""",
            start="start",
        )
        + " y = SequenceAt(all, zero)",
        feeds(x=X[:2], n=[0, 3]),
    ),
    "append in some trips": (
        "float[m, 6] x, int64 n",
        loop(
            SCALED
            + " rest = Mod(i, three) c = Equal(rest, zero) "
            + branch("p = SequenceInsert(s, item)", "p = Identity(s)")
            + " next = Identity(r)"
        )
        + " y = ConcatFromSequence<axis = 0>(all)",
        feeds(x=X[1:2], n=[1, 8]),
    ),
    "branches with lists of one length": (
        "float[m, 6] x, bool c",
        branch("a = Neg(x) p = SequenceConstruct(a, x)", "p = SequenceConstruct(x, x)")
        + " y = ConcatFromSequence<axis = 1>(r)",
        feeds(x=X[:2], c=[True, False]),
    ),
    "branches with lists of other lengths": (
        "float[m, 6] x, bool c",
        branch("p = SplitToSequence(x, two)", "p = SequenceEmpty()")
        + " a = Neg(x) s = SequenceInsert(r, a) y = ConcatFromSequence<axis = 0>(s)",
        feeds(x=X[:2], c=[True, False]),
    ),
    "map over a list": (
        "float[m, 6] x",
        """row = ReduceMax<keepdims = 0>(x, at0) s = SequenceConstruct(x, row)
        t, u = SequenceMap(s, x) <body = f (float[] a, float[] b) => (float[] p, float[] q) {
            p = Mul(a, b) q = Neg(a) }>
        v = SequenceAt(t, one) w = SequenceAt(u, one) y = Add(v, w)""",
        feeds(x=X[:2]),
    ),
    "map over parts": (
        "float[m, 6] x",
        """s = SplitToSequence(x, two)
        t = SequenceMap(s, s) <body = f (float[] a, float[] b) => (float[] p) {
            c = Mul(a, b) p = Softmax<axis = 0>(c) }>
        y = ConcatFromSequence<axis = 0>(t)""",
        feeds(x=X),
    ),
    "optionals that are known": (
        "float[m, 6] x",
        """none = Optional<type = float[]>() some = Optional(x) c = OptionalHasElement(none)
        d = OptionalHasElement(some) e = Xor(c, d) a = OptionalGetElement(some) b = Neg(a)
        y = Where(e, a, b)""",
        feeds(x=X[:2]),
    ),
    "an optional from a branch": (
        "float[m, 6] x, bool c",
        branch("p = Optional<type = float[]>()", "a = Neg(x) p = Optional(a)", "optional(float[])")
        + """ has = OptionalHasElement(r)
        y = If(has) <then_branch = t () => (float[] q) { q = OptionalGetElement(r) },
            else_branch = e () => (float[] q) { q = Tanh(x) }>""",
        feeds(x=X[:2], c=[True, False]),
    ),
    "an optional sequence in a loop": (
        "float[m, 6] x, int64 n",
        """none = Optional<type = seq(float[])>()
        o = Loop(n, yes, none) <body = b (int64 i, bool go, optional(seq(float[])) s)
                => (bool on, optional(seq(float[])) next) {
            on = Identity(go) c = OptionalHasElement(s) """
        + branch("p = OptionalGetElement(s)", "p = SequenceConstruct(x)")
        + SCALED
        + """ more = SequenceInsert(r, item) next = Optional(more) }>
        all = OptionalGetElement(o) y = ConcatFromSequence<axis = 0>(all)""",
        feeds(x=X[1:2], n=[1, 3]),
    ),
}


@pytest.mark.parametrize(
    "options",
    [*({"opt_level": level} for level in OPT_LEVELS), {"target": "sm_80", "device": "emulator"}],
    ids=["plain", "optimised", "emulator"],
)
@pytest.mark.parametrize("name", CASES)
def test_matches_onnx_runtime(name, options):
    inputs, body, rows = CASES[name]
    model = graph(inputs, body)
    compiled = kiln.compile(model, threads=1, **options)
    for feed in rows:
        (expected,) = run_reference(model, feed)
        np.testing.assert_allclose(compiled.run(feed)["y"], expected, 1e-4, 2e-5, strict=True)


def test_functions_take_and_give_sequences():
    function = """<domain: "local", opset_import: ["": 21]>
        Repeat (s) => (t) { k = Constant<value_int = 0>() a = SequenceAt(s, k)
            t = SequenceInsert(s, a) }"""
    body = "s = SplitToSequence(x, two) t = local.Repeat(s) y = ConcatFromSequence<axis = 0>(t)"
    x = floats(5, 6)
    y = kiln.compile(graph("float[n, 6] x", body, function)).run({"x": x})["y"]
    np.testing.assert_array_equal(y, np.concatenate([x, x[:2]]))


def test_a_known_length_costs_nothing():
    compiled = kiln.compile(graph(*CASES["chunks"][:2]))
    assert len(compiled.kernels) == 1


def test_a_fixed_trip_count_gives_a_fixed_shape():
    body = loop(SCALED + APPEND, "three") + " y = ConcatFromSequence<axis = 1>(all)"
    assert kiln.compile(graph("float[5, 6] x", body)).outputs[0].shape == (5, 18)


@pytest.mark.parametrize(
    ("body", "feed", "message"),
    [
        ("s = SplitToSequence(x) y = SequenceAt(s, n)", 5, "position 5 is beyond .* last, 4"),
        ("s = SequenceConstruct(x, x) y = SequenceAt(s, n)", -3, "-3 is before .* first, -2"),
        ("s = SplitToSequence(x, n) y = SequenceAt(s, zero)", 0, "split is 0"),
        (loop(SCALED + APPEND) + " y = ConcatFromSequence<axis = 0>(all)", 0, "sequence is empty"),
        (
            loop(corner("both") + APPEND) + " y = ConcatFromSequence<axis = 0>(all)",
            3,
            "have sizes 1 and 3 where they must agree",
        ),
        (
            "c = Equal(n, one) "
            + branch("p = Optional(x)", "p = Optional<type = float[]>()", "optional(float[])")
            + " y = OptionalGetElement(r)",
            0,
            "the optional has no element",
        ),
    ],
    ids=["beyond", "before", "step", "empty", "ragged", "optional"],
)
def test_bad_runs(body, feed, message):
    compiled = kiln.compile(graph("float[m, 6] x, int64 n", body))
    with pytest.raises(kiln.Error, match=message):
        compiled.run({"x": floats(5, 6), "n": np.array(feed)})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = SequenceConstruct(x)", "output 'y': only tensors are supported"),
        ("s = SequenceConstruct(x) y = Neg(s)", "input 1 must be a tensor, not a sequence"),
        ("y = SequenceAt(x, zero)", "input 1 must be a sequence"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, one)", "position 1 is beyond"),
        ("s = SequenceEmpty() y = ConcatFromSequence<axis = 0>(s)", "the sequence is empty"),
        ("s = SequenceConstruct(x) y = ConcatFromSequence<axis = 2>(s)", "axis 2 is out of range"),
        (
            "a = ReduceSum<keepdims = 0>(x) s = SequenceConstruct(x, a) y = SequenceAt(s, n)",
            "holds both f32 of rank 2 and f32 of rank 0",
        ),
        (
            "c = Equal(n, one) "
            + branch("p = SequenceConstruct(x)", "p = Neg(x)")
            + " y = SequenceAt(r, zero)",
            "a tensor on one path and a sequence on another",
        ),
        ("o = Optional<type = float[]>() y = OptionalGetElement(o)", "has no element"),
    ],
    ids=["output", "tensor", "sequence", "position", "empty", "axis", "ranks", "kinds", "optional"],
)
def test_refusals(body, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(graph("float[m, 6] x, int64 n", body))
