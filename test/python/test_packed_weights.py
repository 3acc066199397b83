"""Operators whose bytes hold several elements, against ONNX Runtime and ONNX's evaluator."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from onnx_support import Fed, floats, integers, run_reference, single_node
from quantization_support import count_kernels, get_error

import kiln

u8 = np.uint8
GPU = {"target": "sm_80", "device": "emulator"}
builds = pytest.mark.parametrize("build", [{"opt_level": 0}, {}, GPU], ids=["O0", "O2", "gpu"])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def bnb4(x, rows, depth, block, **attributes):
    count = rows * depth
    operands = [Fed(x), integers(0, 256, -(-count // 2), dtype=u8), floats(-(-count // block))]
    attributes |= {"N": rows, "K": depth, "block_size": block}
    return single_node("com.microsoft.MatMulBnb4", operands, dynamic=True, **attributes)


@builds
@pytest.mark.parametrize(
    ("kind", "rows", "depth", "block"),
    [(0, 70, 128, 64), (1, 70, 128, 32), (1, 9, 40, 16), (0, 99, 77, 16)],
)
def test_bnb4(kind, rows, depth, block, build):
    x = floats(2, 3, depth)
    source, feed = bnb4(x, rows, depth, block, quant_type=kind)
    model = kiln.compile(source, threads=1, **build)
    assert get_error(model(x), run_reference(source, feed)[0]) < 1e-6
    assert model(x[:0]).shape == (0, 3, rows)


@pytest.mark.parametrize("kind", [0, 1])
def test_bnb4_weights_are_exact_and_stay_in_4_bits(tmp_path, kind):
    source, feed = bnb4(np.eye(512, dtype=np.float32), 1024, 512, 64, quant_type=kind)
    model = kiln.compile(source, threads=1)
    np.testing.assert_array_equal(model(**feed), run_reference(source, feed)[0])
    model.save(tmp_path / "model.kiln")
    assert (tmp_path / "model.kiln").stat().st_size < 1024 * 512 * 6 / 8


@builds
@pytest.mark.parametrize(
    ("word", "packing"),
    [
        (TensorProto.UINT8, {"bits": 3}),
        (TensorProto.UINT32, {"bits": 5, "axis": 0}),
        (TensorProto.UINT8, {"radix": 3, "group_size": 5}),
        (TensorProto.UINT32, {"radix": 7, "group_size": 22}),
    ],
)
def test_pack_and_unpack(word, packing, build):
    radix, axis = packing.get("radix") or 2 ** packing["bits"], packing.get("axis", 1)
    layout = {"opset": 29, "dynamic": True, **packing}
    source, _ = single_node("Pack", [Fed(u8([[0]]))], output_type=word, **layout)
    words = np.zeros((1, 1), helper.tensor_dtype_to_np_dtype(word))
    pack = kiln.compile(source, **build)
    unpack = kiln.compile(single_node("Unpack", [Fed(words), Fed(0)], **layout)[0], **build)
    for shape in [(19, 47), (1, 1), (0, 3), (3, 0)]:
        codes = integers(0, radix, *shape, dtype=u8)
        (words,) = ReferenceEvaluator(source).run(None, {"x0": codes})
        np.testing.assert_array_equal(pack(codes), words, strict=True)
        np.testing.assert_array_equal(unpack(words, shape[axis]), codes, strict=True)
    with pytest.raises(kiln.Error, match="count"):
        unpack(words, 1000)


GGUF_BYTES = {
    "q1_0": 36, "q2_0": 72, "q4_0": 144, "q4_1": 160, "q5_0": 176, "q5_1": 192, "q8_0": 272,
    "q8_1": 288, "q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292,
    "iq4_nl": 144, "iq4_xs": 136, "tq1_0": 54, "tq2_0": 66, "mxfp4": 136, "nvfp4": 144,
}  # fmt: skip
"""For 256 elements."""


@pytest.mark.parametrize("name", GGUF_BYTES)
def test_gguf(name):
    payload = integers(0, 256, 128 * GGUF_BYTES[name], dtype=u8)
    layout = {"opset": 29, "format": f"gguf:{name}", "shape": [2, 32, 512]}
    source, feed = single_node("DequantizePacked", [Fed(payload)], **layout)
    (expected,) = ReferenceEvaluator(source).run(None, feed)
    constant, _ = single_node("DequantizePacked", [payload], **layout)
    for actual in (kiln.compile(source)(payload), kiln.compile(constant)()):
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("build", [{}, GPU], ids=["cpu", "gpu"])
def test_gguf_weights_reach_the_quantised_kernel(build):
    blocks = np.hstack([np.float16(floats(512, 1)).view(u8), integers(0, 256, 512, 16, dtype=u8)])
    layout = {"opset": 29, "format": "gguf:q4_0", "shape": [128, 128]}
    source, _ = single_node("DequantizePacked", [blocks.ravel()], **layout)
    source.graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, [3, 128]))
    source.graph.node.append(helper.make_node("Gemm", ["x", "y0"], ["y"], transB=1))
    source.graph.output[0].name = "y"
    model, x = kiln.compile(source, **build), floats(3, 128)
    assert get_error(model(x), ReferenceEvaluator(source).run(None, {"x": x})[0]) < 1e-6
    assert count_kernels(model, "grouped_matmul") == 1


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("Pack", [], {"bits": 9}, "bits must be 1 to 8"),
        ("Pack", [], {"radix": 2, "group_size": 2**40}, "fewer than 2\\^63 values"),
        ("Unpack", [3], {"bits": 4}, "has 18 words, but count needs 2"),
        ("DequantizePacked", [], {"format": "gguf:q4_0", "shape": [64]}, "the shape needs 36"),
        ("DequantizePacked", [], {"format": "gguf:q4_0", "shape": [2, 16]}, "multiple of 32"),
        ("DequantizePacked", [], {"format": "gguf:iq1_s", "shape": [256]}, "is not supported"),
    ],
)
def test_errors(op, operands, attributes, message):
    source, _ = single_node(op, [Fed(np.zeros(18, u8)), *operands], opset=29, **attributes)
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(source)
