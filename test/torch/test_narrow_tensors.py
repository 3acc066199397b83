"""PyTorch's 8-bit floats as the inputs and outputs of an ONNX model."""

import numpy as np
import onnx
import pytest
import torch

import kiln


def compile_cast(source, target):
    code = onnx.TensorProto.DataType.Value(target.upper())
    text = f"""<ir_version: 10, opset_import: ["": 21]>
        g ({source}[3] x) => ({target}[3] y) {{ y = Cast <to = {code}> (x) }}"""
    return kiln.compile(onnx.parser.parse_model(text))


def test_8_bit_floats_cross_as_tensors_and_by_dlpack():
    model = compile_cast("float8e4m3fn", "float8e5m2")
    x = torch.tensor([1.125, -448, 0.3]).to(torch.float8_e4m3fn)
    array = x.view(torch.uint8).numpy().view(model.inputs[0].dtype)
    for y in (model(x), torch.from_dlpack(model(array))):
        assert y.dtype == torch.float8_e5m2
        np.testing.assert_array_equal(y.float(), x.to(torch.float8_e5m2).float())


def test_pytorch_has_no_4_bit_tensors():
    with pytest.raises(kiln.Error, match="no tensors of i4; call this model with NumPy arrays"):
        compile_cast("float", "int4")(torch.ones(3))
