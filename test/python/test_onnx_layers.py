"""Experts, variants of attention and determinants, at dynamic sizes, against ONNX's evaluator."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx_support import Fed, floats, integers, single_node
from quantization_support import count_kernels

import kiln

GPU = {"target": "sm_80", "device": "emulator"}
builds = pytest.mark.parametrize("build", [{"opt_level": 0}, {}, GPU], ids=["O0", "O2", "gpu"])


def check(source, feeds, build):
    model = kiln.compile(source, threads=1, **build)
    for feed in feeds:
        named = dict(zip((info.name for info in model.inputs), feed, strict=True))
        expected = ReferenceEvaluator(source).run(None, named)
        for actual, wanted in zip(model.run(named).values(), expected, strict=True):
            np.testing.assert_allclose(actual, wanted, rtol=1e-4, atol=2e-5, strict=True)
    return model


@builds
@pytest.mark.parametrize("is_constant", [True, False])
def test_grouped_matmul(is_constant, build):
    weights, sizes = floats(5, 7, 9), [(11, 2), (1, 1), (0, 2), (3, 0)]
    feeds = [
        [floats(rows, 9), *([] if is_constant else [weights]), integers(0, 5, rows, choices)]
        for rows, choices in sizes
    ]
    operands = [Fed(feeds[0][0]), weights if is_constant else Fed(weights), Fed(feeds[0][-1])]
    source, _ = single_node(
        "GroupedMatMul", [*operands, floats(5, 7)], opset=29, dynamic=True, transB=1
    )
    model = check(source, feeds, build)
    with pytest.raises(kiln.Error, match="only 0 of the 22 group indices are in range"):
        model(*feeds[0][:-1], feeds[0][-1] - 5)


def test_quantised_experts_stay_narrow():
    feed = [floats(6, 64), integers(0, 3, 6, 2)]
    operands = [Fed(feed[0]), integers(-8, 8, 3, 64, 16, dtype=np.int8), Fed(feed[1])]
    source, _ = single_node("GroupedMatMul", operands, opset=29)
    source.graph.initializer.append(numpy_helper.from_array(floats(3, 2, 16) / 8, "scale"))
    source.graph.node[0].input[1] = "w"
    source.graph.node.insert(
        0, helper.make_node("DequantizeLinear", ["x1", "scale"], ["w"], block_size=32)
    )
    assert count_kernels(check(source, [feed], {}), "grouped_matmul") == 3


@builds
@pytest.mark.parametrize(("queries", "values", "decays"), [(4, 0, 2), (2, 6, 18)])
def test_linear_attention(queries, values, decays, build):
    heads = values or 2

    def make_feed(batch, length):
        widths = [queries * 3, 2 * 3, heads * 5, decays, heads]
        query, key, value, decay, beta = (floats(batch, length, width) / 2 for width in widths)
        return [query, key, value, floats(batch, heads, 3, 5), -np.abs(decay), np.abs(beta)]

    feeds = [make_feed(2, 9), make_feed(1, 1), make_feed(2, 0)]
    layout = {"q_num_heads": queries, "kv_num_heads": 2, "v_num_heads": values}
    operands = list(map(Fed, feeds[0]))
    source, _ = single_node(
        "LinearAttention", operands, opset=29, outputs=3, dynamic=True, **layout
    )
    check(source, feeds, build)


@builds
def test_flex_attention(build):
    graphs = {
        "score_mod": onnx.parser.parse_graph("s (a) => (b) { b = Tanh (a) }"),
        "prob_mod": onnx.parser.parse_graph("p (c) => (d) { d = Mul (c, c) }"),
    }
    feeds = [[floats(2, 4, n, 8), floats(2, 2, 7, 8), floats(2, 2, 7, 3)] for n in (5, 1)]
    operands = list(map(Fed, feeds[0]))
    source, _ = single_node("ai.onnx.preview.FlexAttention", operands, dynamic=True, **graphs)
    source.opset_import.append(helper.make_opsetid("ai.onnx.preview", 1))
    check(source, feeds, build)


@builds
def test_det(build):
    swapped, singular = np.eye(3)[[1, 0, 2]], [[0, 1, 2], [0, 3, 4], [0, 5, 6]]
    special = np.float32([swapped, singular, np.diag([1e30, 1e30, 1e-30])])
    feeds = [
        [special],
        [floats(4, 17, 17)],
        [floats(1, 1, 1)],
        [floats(0, 2, 2)],
        [floats(2, 0, 0)],
    ]
    check(single_node("Det", [Fed(special)], dynamic=True)[0], feeds, build)


@builds
def test_log_cum_sum_exp(build):
    feeds = [[100 * floats(3, 37)], [floats(1, 1)], [floats(2, 0)]]
    source, _ = single_node("LogCumSumExp", [Fed(feeds[0][0])], opset=29, dynamic=True, axis=-1)
    check(source, feeds, build)
