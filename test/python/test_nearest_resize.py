"""Nearest resizing picks the pixel that ONNX Runtime picks, also at the edge between two."""

import itertools

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto, helper

import kiln


@pytest.mark.parametrize("rounding", ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"])
def test_symmetric_coordinates(rounding):
    node = helper.make_node(
        "Resize",
        ["x", "", "", "size"],
        ["y"],
        nearest_mode=rounding,
        coordinate_transformation_mode="half_pixel_symmetric",
    )
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, [f"{n}_size"]) for n in "xy")
    size = helper.make_tensor_value_info("size", TensorProto.INT64, [1])
    graph = helper.make_graph([node], "resize", [x, size], [y])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    compiled, peer = kiln.compile(model), onnxruntime.InferenceSession(model.SerializeToString())
    for before, after in itertools.product(range(1, 56), repeat=2):
        feed = {"x": np.arange(before, dtype=np.float32), "size": np.array([after])}
        np.testing.assert_array_equal(compiled.run(feed)["y"], peer.run(None, feed)[0])
