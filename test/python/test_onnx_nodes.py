"""Runs the node tests of the onnx package through `kiln.backend`.

Each must pass unless the table in docs/onnx.md gives a reason, and then it must be refused. A run
takes every few tests; KILN_ALL_NODE_TESTS=1 takes them all.
"""

import os
import re
import warnings
from collections import Counter
from fnmatch import fnmatch

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.reference import ReferenceEvaluator
from onnx_support import OPT_LEVELS, run_reference
from toys import ROOT

import kiln.backend

# The outputs stored with these tests are not what their graphs compute, so another implementation
# supplies them.
RECOMPUTED = {
    # Divides by the overhang of ceil_mode too, which is not padding.
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": run_reference,
    # Rounds to 16 bits within the softmax.
    "test_attention_4d_causal_fp16_expanded": run_reference,
    # Keeps the rounding of NumPy's transform in f32, where the result is 0.
    "test_dft_inverse*": lambda model, feed: [
        ReferenceEvaluator(model).run(None, feed | {"x": feed["x"].astype(float)})[0].astype("f")
    ],
    # Expects log1p's accuracy from a graph that takes the log of a sum.
    "test_logsoftmax_small_log_probability_float[36]*_expanded*": (
        lambda model, feed: ReferenceEvaluator(model).run(None, feed)
    ),
}


def read_refusals():
    """For each row of the manual's table, the operators or kinds of value, and how many tests."""
    table = (ROOT / "docs/onnx.md").read_text().partition("| Refused | Tests |")[2]
    rows = re.findall(r"^\| (.*) \| (\d+) \|", table.partition("\n\n")[0], re.MULTILINE)
    return {frozenset(re.findall(r"`(\w+)`", names)): int(count) for names, count in rows}


REFUSALS = read_refusals()


def find_refusal(case):
    graph = case.model.graph
    names = {node.op_type for node in graph.node}
    for value in [*graph.input, *graph.output]:
        names.add(value.type.WhichOneof("value").removesuffix("_type"))
        names.add(TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower())
    return next((row for row in REFUSALS if row & names), None)


def to_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def recompute_draws(case, feed, results):
    """Random tests store one draw of NumPy's. This gives what the draw in `results` implies."""
    is_kept = results[0] != 0
    if "bernoulli" in case.name:
        return [is_kept.astype(to_array(case.data_sets[0][1][0]).dtype)]
    x, ratio, _ = feed.values()
    return [x * (is_kept | (ratio == 0)) / (1 - ratio), is_kept][: len(results)]


def check(case, opt_level):
    prepared = kiln.backend.prepare(case.model, opt_level=opt_level, threads=1)
    for inputs, outputs in case.data_sets:
        feed = {x.name: to_array(y) for x, y in zip(case.model.graph.input, inputs, strict=True)}
        for pattern, run in RECOMPUTED.items():
            if fnmatch(case.name, pattern):
                outputs = run(case.model, feed)
        results = prepared.run(feed)
        if case.name.startswith(("test_bernoulli", "test_training_dropout")):
            outputs = recompute_draws(case, feed, results)
        for actual, expected in zip(results, map(to_array, outputs), strict=True):
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
            if actual.dtype.kind in "biu":
                np.testing.assert_array_equal(actual, expected)
                continue
            # ONNX's own runner allows bfloat16 two units in the last place.
            rtol = max(case.rtol, 2**-6) if actual.dtype.name == "bfloat16" else case.rtol
            np.testing.assert_allclose(
                actual.astype(float), expected.astype(float), rtol, case.atol
            )


def find_fault(case, opt_level):
    try:
        check(case, opt_level)
    except kiln.Error as error:
        is_clear = "not supported" in str(error) or "are supported" in str(error)
        return None if is_clear and find_refusal(case) else str(error)
    except AssertionError as error:
        return f"wrong result: {error}"
    return "passes, but the table lists it" if find_refusal(case) else None


def test_nodes():
    # Making the cases takes long, so this is one test and only one worker does it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    assert len(cases) > 2000
    assert Counter(filter(None, map(find_refusal, cases))) == REFUSALS
    stride = 1 if os.environ.get("KILN_ALL_NODE_TESTS") else 4
    faults = [
        f"{case.name} at -O{opt_level}: {fault}"
        for first, opt_level in enumerate(OPT_LEVELS)
        for case in cases[first % stride :: stride]
        if (fault := find_fault(case, opt_level))
    ]
    assert not faults, "\n".join(faults)
