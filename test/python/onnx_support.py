"""Builds small ONNX models, and checks Kiln's results for them against ONNX Runtime's."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import kiln

OPT_LEVELS = [0, 2]


class Fed:
    """An input of the model. Any other operand of a node is an initializer."""

    def __init__(self, value):
        self.value = np.asarray(value)


def floats(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def case(op, *operands, **attributes):
    """The parameters of a test that calls `single_node`."""
    return pytest.param(op, operands, attributes, id=op)


def single_node(op, operands, *, opset=21, outputs=1, dynamic=False, **attributes):
    """A model and its feed. With `dynamic`, inputs of rank 2 and more have only unknown sizes."""
    domain, _, op = op.rpartition(".")
    names = ["" if x is None else f"x{i}" for i, x in enumerate(operands)]
    inputs, weights, feed = [], [], {}
    for name, x in zip(names, operands, strict=True):
        if isinstance(x, Fed):
            feed[name] = x.value
            shape = [None] * x.value.ndim if dynamic and x.value.ndim > 1 else x.value.shape
            element = helper.np_dtype_to_tensor_dtype(x.value.dtype)
            inputs.append(helper.make_tensor_value_info(name, element, shape))
        elif name:
            weights.append(numpy_helper.from_array(np.asarray(x), name))
    results = [f"y{i}" for i in range(outputs)] if isinstance(outputs, int) else outputs
    node = helper.make_node(op, names, results, domain=domain, **attributes)
    declared = [helper.make_empty_tensor_value_info(name) for name in results if name]
    graph = helper.make_graph([node], op, inputs, declared, weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def parse(text, opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    return onnx.parser.parse_model(header + text)


def run_reference(model, feed):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_matches_reference(model, feeds, opt_level):
    compiled = kiln.compile(model, opt_level=opt_level, threads=1)
    for feed in feeds:
        results = compiled.run(feed).values()
        for actual, expected in zip(results, run_reference(model, feed), strict=True):
            if expected.dtype.kind == "f":
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=2e-5, strict=True)
            else:
                np.testing.assert_array_equal(actual, expected, strict=True)
