"""A model whose weights pass the 2 GB that one protobuf can hold."""

import numpy as np
import onnx
from onnx import TensorProto, helper

import kiln

ROWS, COLUMNS = 1024, 600_000


def test_weights_over_two_gigabytes(tmp_path):
    rng = np.random.default_rng(0)
    weights = np.memmap(tmp_path / "weights.bin", np.float32, "w+", shape=(ROWS, COLUMNS))
    rows = [0, 500, ROWS - 1]
    weights[rows] = rng.standard_normal((3, COLUMNS))
    weights.flush()
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=weights.shape)
    tensor.data_location = TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="weights.bin")
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], ["y"])],
        "large",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, ROWS])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [2, COLUMNS])],
        [tensor],
    )
    onnx.save(helper.make_model(graph), tmp_path / "large.onnx")

    x = rng.standard_normal((2, ROWS), np.float32)
    result = kiln.compile(tmp_path / "large.onnx")(x)
    np.testing.assert_allclose(result, x[:, rows] @ weights[rows], 0, 1e-5)
