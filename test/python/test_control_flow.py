"""Checks branches, loops and recurrent layers against ONNX Runtime."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx_support import (
    OPT_LEVELS,
    Fed,
    assert_matches_reference,
    floats,
    parse,
    run_reference,
    single_node,
)

import kiln

f32, i32, i64 = np.float32, np.int32, np.int64

pytestmark = pytest.mark.parametrize("opt_level", OPT_LEVELS)


def with_weights(model, **weights):
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    return model


def feeds(names, *rows):
    return [dict(zip(names.split(), map(np.asarray, row), strict=True)) for row in rows]


def test_branches_differ_in_size(opt_level):
    model = parse("""g (bool c, float[n, 4] x) => (float[m, 4] y, float[n, 4] z) {
        t = Tanh(x)
        y, u = If(c) <
            then_branch = a () => (float[] p, float[] q) { p = Concat<axis = 0>(x, t) q = Neg(t) },
            else_branch = b () => (float[] p, float[] q) { p = Identity(t) q = Identity(x) }>
        z = Add(u, t)
    }""")
    rows = [(c, floats(n, 4)) for n in (3, 700, 0) for c in (True, False)]
    assert_matches_reference(model, feeds("c x", *rows), opt_level)


def test_checks_stay_in_their_branch(opt_level):
    model = parse("""g (bool c, float[n] x, int64 i) => (float[] y) {
        y = If(c) <
            then_branch = a () => (float[] p) <int64[2] s = {2, 3}> {
                r = Reshape(x, s)
                p = Gather(r, i)
            },
            else_branch = b () => (float[] p) { p = Neg(x) }>
    }""")
    rows = [(False, floats(5), 9), (True, floats(6), 1)]
    assert_matches_reference(model, feeds("c x i", *rows), opt_level)
    compiled = kiln.compile(model, opt_level=opt_level)
    for size, index, message in [(5, 0, "cannot reshape 5 elements"), (6, 2, "index 2 is out")]:
        with pytest.raises(kiln.Error, match=message):
            compiled.run(feeds("c x i", (True, floats(size), index))[0])


def test_only_the_node_at_fault_is_blamed(opt_level):
    model = parse("""g (bool c, float[3, 3] x) => (float[] y) {
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                   else_branch = b () => (float[] q) { q = Unknown(x) }>
    }""")
    with pytest.raises(kiln.Error, match=r"1 of 3 nodes cannot be compiled\n  q  Unknown is not"):
        kiln.compile(model, opt_level=opt_level)


def test_layers_in_a_branch(opt_level):
    model = parse("""g (bool c, float[n, 8, 9, 9] x) => (float[n, 8, 9, 9] y) {
        t = Conv<pads = [1, 1, 1, 1]>(x, w)
        r = Relu(t)
        u = If(c) <
            then_branch = a () => (float[] p) {
                v = Conv<pads = [1, 1, 1, 1]>(r, w)
                p = Add(v, r)
            },
            else_branch = b () => (float[] p) {
                p = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)
            }>
        y = Conv<pads = [1, 1, 1, 1]>(u, w)
    }""")
    rows = [(c, floats(2, 8, 9, 9)) for c in (True, False)]
    model = with_weights(model, w=floats(8, 8, 3, 3) / 8)
    assert_matches_reference(model, feeds("c x", *rows), opt_level)


GROWING = """g (int64 m, bool c, float[n] x, float limit)
    => (float[] y, float[] sums, int64[] steps) {
    y, sums, steps = Loop(m, c, x) <
        body = b (int64 i, bool ci, float[] s) => (bool co, float[] so, float[] sum, int64 step) {
            a = Abs(x)
            so = Concat<axis = 0>(s, a)
            sum = ReduceSum<keepdims = 0>(so)
            co = Less(sum, limit)
            step = Identity(i)
        }>
}"""
GROWING_FEEDS = feeds(
    "m c x limit",
    (5, True, floats(3), f32(1e9)),
    (2**62, True, f32([1, 2]), f32(4000)),
    (1, True, floats(2), f32(0)),
    (3, True, floats(0), f32(1)),
    (0, True, floats(3), f32(1e9)),
    (-2, True, floats(3), f32(1e9)),
    (5, False, floats(3), f32(1e9)),
)


def test_loop_grows_its_state_and_exits_early(opt_level):
    assert_matches_reference(parse(GROWING), GROWING_FEEDS, opt_level)


def test_loop_runs_from_a_saved_artifact(tmp_path, opt_level):
    model = parse(GROWING)
    kiln.compile(model, opt_level=opt_level).save(tmp_path / "loop.kiln")
    loaded = kiln.load(tmp_path / "loop.kiln")
    for feed in GROWING_FEEDS:
        results = loaded.run(feed).values()
        for actual, expected in zip(results, run_reference(model, feed), strict=True):
            np.testing.assert_allclose(actual, expected, rtol=1e-5, strict=True)


def test_states_trade_places(opt_level):
    model = parse("""g (int64 m, float[n] x, float[2] w)
        => (float[] p, float[] q, float[] r, float[] z) {
        outside = Exp(x)
        p, q, r, z = Loop(m, "", x, w, x, x) <
            body = b (int64 i, bool ci, float[] a, float[] b, float[] c, float[] d)
                => (bool co, float[] a2, float[] b2, float[] c2, float[] d2) {
                co = Identity(ci)
                a2 = Identity(b)
                b2 = Identity(a)
                c2 = Identity(c)
                e = Add(d, outside)
                f = Softmax(e)
                d2 = Softmax(f)
            }>
    }""")
    rows = [(m, floats(n), floats(2)) for m, n in [(1, 3), (2, 5000), (7, 40)]]
    assert_matches_reference(model, feeds("m x w", *rows), opt_level)


def test_nested_control_flow_with_weights(opt_level):
    model = parse("""g (int64 m, float[n, 48] x) => (float[n, 48] y, float[] all)
        <int64 two = {2}> {
        t = Transpose(w)
        y, all = Loop(m, "", x) <
            body = outer (int64 i, bool ci, float[] h) => (bool co, float[] ho, float[] rows) {
                co = Identity(ci)
                ho, rows = Loop(two, "", h) <
                    body = inner (int64 j, bool cj, float[] g)
                        => (bool cp, float[] go, float[] row) {
                        cp = Identity(cj)
                        early = Less(j, i)
                        u = If(early) <then_branch = a () => (float[] p) { p = MatMul(g, t) },
                                       else_branch = b () => (float[] p) { p = Add(g, h) }>
                        go = Tanh(u)
                        row = Neg(go)
                    }>
            }>
    }""")
    rows = [(4, floats(3, 48)), (1, floats(50, 48))]
    model = with_weights(model, w=floats(48, 48) / 8)
    assert_matches_reference(model, feeds("m x", *rows), opt_level)


def test_outputs_of_a_loop_must_keep_their_shape(opt_level):
    model = parse("""g (int64 m) => (int64[] y) <int64 zero = {0}, int64 one = {1}> {
        y = Loop(m, "") <body = b (int64 i, bool ci) => (bool co, int64[] item) {
            co = Identity(ci)
            n = Add(i, one)
            item = Range(zero, n, one)
        }>
    }""")
    compiled = kiln.compile(model, opt_level=opt_level)
    assert compiled(np.array(1)).tolist() == [[0]]
    with pytest.raises(kiln.Error, match="differ in shape"):
        compiled(np.array(2))


def test_scan_along_any_axis_in_any_direction(opt_level):
    model = parse("""g (float[b] s, float[b, t] x, float[t, b] w)
        => (float[b] e, float[] y, float[] z) {
        e, y, z = Scan(s, x, w) <
            num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [1, 0],
            body = b (float[] h, float[] p, float[] q) => (float[] ho, float[] u, float[] v) {
                u = Mul(p, q)
                ho = Add(h, u)
                v = Identity(ho)
            }>
    }""")
    rows = [(floats(b), floats(b, t), floats(t, b)) for b, t in [(3, 1), (17, 90)]]
    assert_matches_reference(model, feeds("s x w", *rows), opt_level)


def recurrent(op, *, steps=5, extras="", dynamic=False, **attributes):
    """`extras` picks the optional inputs: bias, lengths, initial states and peepholes."""
    gates, batch, hidden = {"RNN": 1, "GRU": 3, "LSTM": 4}[op], 3, 18
    d = 2 if attributes.get("direction") == "bidirectional" else 1
    optional = [
        ("b", floats(d, 2 * gates * hidden) / 4),
        ("l", Fed(i32([steps, 0, min(steps, 2)]))),
        ("s", Fed(floats(d, batch, hidden))),
        ("s", Fed(floats(d, batch, hidden)[..., ::-1].copy())),
        ("p", floats(d, 3 * hidden)),
    ][: 5 if op == "LSTM" else 3]
    operands = [Fed(floats(steps, batch, 7)), floats(d, gates * hidden, 7) / 3]
    operands += [floats(d, gates * hidden, hidden) / 5]
    operands += [x if key in extras else None for key, x in optional]
    outputs = 3 if op == "LSTM" else 2
    return single_node(
        op, operands, outputs=outputs, dynamic=dynamic, hidden_size=hidden, **attributes
    )


def layer(op, **options):
    return pytest.param(op, options, id=op)


BOTH_WAYS = {"extras": "blsp", "direction": "bidirectional"}
LAYERS = [
    layer("RNN"),
    layer("RNN", **BOTH_WAYS, activations=["Softsign", "LeakyRelu"], activation_alpha=[0.3]),
    layer("GRU", extras="bs", direction="reverse", clip=0.7),
    layer("GRU", **BOTH_WAYS, linear_before_reset=1, dynamic=True),
    layer("GRU", steps=1, linear_before_reset=1),
    layer("LSTM", **BOTH_WAYS, clip=0.9, dynamic=True),
    layer("LSTM", extras="b", steps=3000, input_forget=1),
    layer(
        "LSTM",
        activations=["HardSigmoid", "ScaledTanh", "Elu"],
        activation_alpha=[0.3, 0.5, 0.8],
        activation_beta=[0.4, 2.0],
    ),
]


@pytest.mark.parametrize(("op", "options"), LAYERS)
def test_recurrent_layers(op, options, opt_level):
    model, feed = recurrent(op, **options)
    assert_matches_reference(model, [feed], opt_level)


def test_batch_first_layout(opt_level):
    """ONNX Runtime has no such layout, so it gets the same model with time first."""
    options = {"extras": "bls", "direction": "bidirectional", "dynamic": True}
    model, feed = recurrent("LSTM", **options)
    y, h, c = run_reference(model, feed)
    compiled = kiln.compile(recurrent("LSTM", layout=1, **options)[0], opt_level=opt_level)
    results = compiled.run({n: x.swapaxes(0, 1) if x.ndim > 1 else x for n, x in feed.items()})
    expected = [np.moveaxis(y, 2, 0), h.swapaxes(0, 1), c.swapaxes(0, 1)]
    for actual, reference in zip(results.values(), expected, strict=True):
        np.testing.assert_allclose(actual, reference, atol=2e-5, strict=True)


def test_recurrence_of_any_length(opt_level):
    model, _ = recurrent("GRU", extras="b", direction="bidirectional", dynamic=True)
    assert_matches_reference(model, [{"x0": floats(t, t % 5, 7)} for t in (1, 64, 2)], opt_level)
    y, h = kiln.compile(model, opt_level=opt_level)(floats(0, 2, 7))
    assert y.shape == (0, 2, 2, 18)
    np.testing.assert_array_equal(h, np.zeros((2, 2, 18), f32), strict=True)


def test_sequence_too_long(opt_level):
    model, feed = recurrent("RNN", extras="l")
    with pytest.raises(kiln.Error, match="sequence_lens holds 6, but there are only 5 steps"):
        kiln.compile(model, opt_level=opt_level).run(feed | {"x4": i32([1, 6, 2])})


@pytest.mark.parametrize(
    ("dtype", "per_unit", "options"),
    [
        (np.int8, False, {"extras": "b", "direction": "bidirectional", "dynamic": True}),
        (np.int8, True, BOTH_WAYS),
        (np.uint8, False, {"extras": "s", "direction": "reverse", "clip": 0.9}),
    ],
)
def test_quantised_lstm(dtype, per_unit, options, opt_level):
    model, feed = recurrent("LSTM", **options)
    node = model.graph.node[0]
    node.op_type, node.domain = "DynamicQuantizeLSTM", "com.microsoft"
    for stored in model.graph.initializer[:2]:
        # With 7 bits, ONNX Runtime's sums cannot saturate.
        real = numpy_helper.to_array(stored).swapaxes(1, 2)
        scale = np.abs(real).max(1 if per_unit else (1, 2)) / f32(63)
        zero = np.full(scale.shape, 70 if dtype == np.uint8 else 0, dtype)
        levels = np.round(real / scale.reshape(len(real), 1, -1)) + zero.flat[0]
        stored.CopyFrom(numpy_helper.from_array(levels.astype(dtype), stored.name))
        parameters = {f"{stored.name}_scale": scale, f"{stored.name}_zero": zero}
        node.input.extend(parameters)
        with_weights(model, **parameters)
    if "x4" in feed:
        feed["x4"] = i32([4, 0, 2])
        feed["x0"][4] = 100
    assert_matches_reference(model, [feed], opt_level)
