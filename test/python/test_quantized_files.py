"""Models that were quantised elsewhere, against ONNX Runtime and NumPy."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper
from onnx_support import (
    OPT_LEVELS,
    Fed,
    case,
    floats,
    integers,
    run_reference,
    single_node,
)
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType
from quantization_support import (
    convolutional,
    count_kernels,
    get_error,
    transformer,
    with_weights,
)

import kiln

f32, i8, u8, i32 = np.float32, np.int8, np.uint8, np.int32


class Reader(quantization.CalibrationDataReader):
    def __init__(self, feed):
        self.feeds = iter([feed])

    def get_next(self):
        return next(self.feeds, None)


def full_range(dtype, *shape):
    return integers(np.iinfo(dtype).min, np.iinfo(dtype).max + 1, *shape, dtype=dtype)


@pytest.mark.parametrize(
    ("layout", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QUInt8, True),
        (QuantFormat.QDQ, QuantType.QInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
    ],
)
def test_static_files_stay_in_integers(tmp_path, layout, activations, per_channel):
    source, feed = convolutional()
    path = tmp_path / "static.onnx"
    # Without VNNI, ONNX Runtime's own products saturate on weights of the full range.
    quantization.quantize_static(
        source,
        path,
        Reader(feed),
        quant_format=layout,
        activation_type=activations,
        per_channel=per_channel,
        reduce_range=layout == QuantFormat.QOperator,
    )
    model = kiln.compile(path, threads=1)
    (expected,) = run_reference(onnx.load(path), feed)
    step = np.ptp(expected) / 100
    np.testing.assert_allclose(model(**feed), expected, atol=step, rtol=0)
    assert count_kernels(model, "quantized_conv") == 5
    assert count_kernels(model, "quantized_matmul") == 1
    assert count_kernels(model, "conv", "matmul") == 0
    (residual,) = [kernel for kernel in model.kernels if {"sum", "sum_quant"} & {*kernel.nodes}]
    assert residual.name.startswith("quantized_conv")


@pytest.mark.parametrize("layout", [QuantFormat.QDQ, QuantFormat.QOperator])
def test_static_transformers(tmp_path, layout):
    source, feed = transformer()
    path = tmp_path / "static.onnx"
    options = {"quant_format": layout, "activation_type": QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(source, path, Reader(feed), **options)
    model = kiln.compile(path, threads=1)
    assert get_error(model(**feed), run_reference(onnx.load(path), feed)[0]) < 0.005
    # Only the operators ask for exact sums in attention's two products as well.
    assert count_kernels(model, "quantized_matmul") == (5 if layout == QuantFormat.QDQ else 7)


@pytest.mark.parametrize(
    ("weights", "per_channel"), [(QuantType.QInt8, False), (QuantType.QUInt8, True)]
)
def test_dynamic_files_keep_their_layers(tmp_path, weights, per_channel):
    source, feed = transformer()
    path = tmp_path / "dynamic.onnx"
    quantization.quantize_dynamic(
        source,
        path,
        weight_type=weights,
        per_channel=per_channel,
        reduce_range=weights == QuantType.QInt8,
    )
    model = kiln.compile(path, threads=1)
    assert get_error(model(**feed), run_reference(onnx.load(path), feed)[0]) < 1e-3
    assert count_kernels(model, "attention") == 1
    assert count_kernels(model, "quantized_matmul") == 3  # Query, key and value are one.
    assert count_kernels(model, "matmul") == 0


@pytest.mark.parametrize(
    ("lhs", "rhs", "per_row"), [(u8, i8, False), (i8, i8, True), (u8, u8, False), (i8, u8, True)]
)
def test_integer_products_are_exact(lhs, rhs, per_row):
    x, w = full_range(lhs, 7, 67), full_range(rhs, 67, 19)
    x_zero, w_zero = full_range(lhs, 7 if per_row else 1), full_range(rhs, 19)
    source, feed = single_node("MatMulInteger", [Fed(x), w, Fed(x_zero), w_zero])
    model = kiln.compile(source, threads=1)
    expected = (x.astype(i32) - x_zero[:, None]) @ (w.astype(i32) - w_zero)
    np.testing.assert_array_equal(model(**feed), expected, strict=True)
    assert count_kernels(model, "quantized_matmul") == 1


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("left", "right", "per_line"),
    [((19, 72), (72, 21), True), ((2, 1, 17, 8), (3, 8, 5), False), ((9,), (9, 4), False)],
)
def test_integer_products_of_two_inputs(left, right, per_line, dynamic):
    x, w = full_range(u8, *left), full_range(i8, *right)
    x_zero = full_range(u8, left[0]) if per_line else np.array([200], u8)
    w_zero = full_range(i8, right[-1]) if per_line else np.array([-7], i8)
    operands = [Fed(x), Fed(w), Fed(x_zero), w_zero]
    source, feed = single_node("MatMulInteger", operands, dynamic=dynamic)
    rows = x.astype(i32) - (x_zero[:, None] if per_line else x_zero)
    expected = rows @ (w.astype(i32) - w_zero)
    np.testing.assert_array_equal(kiln.compile(source)(**feed), expected, strict=True)


@pytest.mark.parametrize("zero", [u8(131), Fed(u8(131))], ids=["constant", "input"])
@pytest.mark.parametrize("groups", [1, 6])
def test_integer_convolutions_pad_with_the_zero_point(zero, groups):
    operands = [
        Fed(full_range(u8, 2, 6, 7, 5)),
        full_range(u8, 12, 6 // groups, 3, 3),
        zero,
        u8(99),
    ]
    source, feed = single_node("ConvInteger", operands, pads=[1, 2, 0, 1], group=groups)
    model = kiln.compile(source, threads=1)
    np.testing.assert_array_equal(model(**feed), run_reference(source, feed)[0], strict=True)
    assert count_kernels(model, "quantized_conv") == 1


@pytest.mark.parametrize(
    ("bits", "depth", "block", "has_zeros", "level"),
    [(4, 100, 32, False, 0), (4, 70, 16, True, 4), (8, 300, 256, True, 0), (2, 24, 32, False, 0)],
)
def test_matmul_nbits(bits, depth, block, has_zeros, level):
    blocks = -(-depth // block)
    operands = [
        Fed(floats(2, 3, depth)),
        full_range(u8, 11, blocks, block * bits // 8),
        floats(11 * blocks),
        full_range(u8, 11 * -(-blocks * bits // 8)) if has_zeros else None,
    ]
    layout = {"K": depth, "N": 11, "bits": bits, "block_size": block}
    exact, feed = single_node("com.microsoft.MatMulNBits", operands, **layout)
    source, _ = single_node("com.microsoft.MatMulNBits", operands, accuracy_level=level, **layout)
    model = kiln.compile(source, threads=1)
    (expected,) = run_reference(exact, feed)
    assert get_error(model(**feed), expected) < (1e-2 if level else 1e-6)
    assert get_error(kiln.compile(source, opt_level=0)(**feed), expected) < 1e-6
    assert count_kernels(model, "grouped_matmul") == 1


@pytest.mark.parametrize(
    ("dtype", "block", "kernel"),
    [
        (ml_dtypes.int4, 16, "grouped_matmul"),
        (ml_dtypes.uint4, 0, "quantized_matmul"),
        (i8, 512, "grouped_matmul"),
        (i8, 5, "matmul"),
    ],
)
def test_weight_only_files(dtype, block, kernel):
    limits, depth = ml_dtypes.iinfo(dtype), 601
    shape = (9, -(-depth // block)) if block else (9,)
    weights = {
        "levels": integers(limits.min, limits.max + 1, 9, depth, dtype=dtype),
        "scale": floats(*shape),
        "zero": integers(0, 5, *shape, dtype=dtype),
    }
    text = f"""g (float[rows, {depth}] x) => (float[rows, 9] y) {{
        w = DequantizeLinear <axis = {min(block, 1)}, block_size = {block}> (levels, scale, zero)
        y = Gemm <transB = 1> (x, w)
    }}"""
    source, feed = with_weights(text, weights), {"x": floats(3, depth)}
    model = kiln.compile(source, threads=1)
    assert get_error(model(**feed), run_reference(source, feed)[0]) < 1e-6
    assert count_kernels(model, kernel) == 1


@pytest.mark.parametrize(
    ("attributes", "shape"),
    [("axis = 0", (4000,)), ("axis = 1", (64,)), ("axis = 1, block_size = 32", (4000, 2))],
)
def test_tables_stay_narrow(tmp_path, attributes, shape):
    text = f"""g (int64[2, n] ids) => (float[2, n, 64] y) {{
        table = DequantizeLinear <{attributes}> (levels, scale)
        y = Gather (table, ids)
    }}"""
    source = with_weights(text, {"levels": full_range(i8, 4000, 64), "scale": floats(*shape)})
    feed = {"ids": integers(-4000, 4000, 2, 5)}
    model = kiln.compile(source, threads=1)
    np.testing.assert_array_equal(model(**feed), run_reference(source, feed)[0])
    model.save(tmp_path / "table.kiln")
    assert (tmp_path / "table.kiln").stat().st_size < 4000 * 64 * 2


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_four_bit_activations_saturate(opt_level):
    text = """g (float[40] x) => (float[40] y) {
        levels = QuantizeLinear (x, scale, zero)
        y = DequantizeLinear (levels, scale, zero)
    }"""
    source = with_weights(text, {"scale": f32(0.1), "zero": np.array(-2, ml_dtypes.int4)})
    feed = {"x": floats(40)}
    actual = kiln.compile(source, opt_level=opt_level)(**feed)
    np.testing.assert_array_equal(actual, run_reference(source, feed)[0])


def test_a_convolution_takes_over_a_quantised_pad():
    text = """g (uint8[1, 2, 5] x) => (float[1, 3, 6] y) {
        real = DequantizeLinear (x, scale, zero)
        level = QuantizeLinear (fill, scale, zero)
        border = DequantizeLinear (level, scale, zero)
        padded = Pad (real, pads, border)
        rounded = QuantizeLinear (padded, scale, zero)
        image = DequantizeLinear (rounded, scale, zero)
        w = DequantizeLinear (levels, scale)
        y = Conv (image, w)
    }"""
    weights = {
        "scale": f32(0.125),
        "zero": u8(77),
        "fill": f32(0),
        "levels": full_range(i8, 3, 2, 3),
    }
    source = with_weights(text, weights | {"pads": np.int64([0, 0, 1, 0, 0, 2])})
    feed, model = {"x": full_range(u8, 1, 2, 5)}, kiln.compile(source, threads=1)
    np.testing.assert_array_equal(model(**feed), run_reference(source, feed)[0])
    assert not any("quantize_" in kernel.name for kernel in model.kernels)


def levels(*shape, dtype=u8):
    return Fed(full_range(dtype, *shape)), f32(0.03), dtype(100)


RESULT = f32(0.05), u8(90)
SHARES = f32(1 / 256), u8(0)
SMALL = integers(-60, 60, 5, 9, dtype=i8)
IDS = Fed(integers(0, 6, 2, 3, dtype=i32))
TABLES = [full_range(u8, *shape) for shape in [(6, 8), (7, 8), (9, 8), (8,), (8,)]]
# fmt: off
OPERATORS = [
    case("QLinearAdd", *levels(2, 3, 17), *levels(17), *RESULT),
    case("QLinearMul", *levels(3, 17, dtype=i8), *levels(3, 1, dtype=i8), f32(0.2), i8(-9)),
    case("QLinearSigmoid", *levels(3, 17), *SHARES),
    case("QLinearLeakyRelu", *levels(3, 17), *RESULT, alpha=0.2),
    case("QLinearWhere", Fed(floats(3, 17) > 0), *levels(3, 17), *levels(17), *RESULT),
    case("QLinearConcat", *RESULT, *levels(2, 3), *levels(2, 5)[:1], *RESULT, axis=-1),
    case("QLinearGlobalAveragePool", *levels(2, 5, 4, 3), *RESULT, channels_last=1),
    case("QLinearAveragePool", *levels(1, 3, 6, 7), *RESULT, kernel_shape=[3, 2], pads=[1] * 4),
    case("QGemm", *levels(4, 9), SMALL, floats(5) ** 2 / 99, i8([0] * 5),
         integers(-999, 999, 5, dtype=i32), *RESULT, transB=1),
    case("QGemm", *levels(5, 4), SMALL, f32(0.01), i8(0), transA=1, alpha=0.5),
    case("QAttention", levels(2, 3, 8)[0], integers(-60, 60, 8, 24, dtype=i8), floats(24),
         f32(0.01), f32(0.01), Fed(i32([3, 2])), u8(100), i8(0), num_heads=2),
    case("GatherBlockQuantized", full_range(u8, 6, 24), IDS, floats(6, 3), block_size=16),
    case("GatherBlockQuantized", full_range(u8, 6, 24), IDS, floats(6, 3), full_range(u8, 6, 2),
         block_size=16),
    case("GatherBlockQuantized", integers(0, 16, 6, 40, dtype=ml_dtypes.uint4), IDS, floats(6, 3),
         block_size=16),
    case("QEmbedLayerNormalization", IDS, IDS, *TABLES, None, *f32([0.01, 0.02, 0.03, 0.04, 0.05]),
         *u8([9, 99, 128, 7, 200]), outputs=2),
]
# fmt: on


def assert_within_a_level(source, feed):
    for opt_level in OPT_LEVELS:
        results = kiln.compile(source, opt_level=opt_level, threads=1).run(feed).values()
        for actual, expected in zip(results, run_reference(source, feed), strict=True):
            slack = 1 if expected.itemsize == 1 else 1e-5
            assert actual.dtype == expected.dtype
            np.testing.assert_allclose(f32(actual), f32(expected), 1e-4, slack, strict=True)


@pytest.mark.parametrize(("op", "operands", "attributes"), OPERATORS)
def test_operator(op, operands, attributes):
    assert_within_a_level(*single_node(f"com.microsoft.{op}", operands, **attributes))


@pytest.mark.parametrize("opset", [11, 13])
def test_softmax(opset):
    source, feed = single_node("com.microsoft.QLinearSoftmax", [*levels(2, 3, 4), *SHARES], axis=1)
    source.graph.node[0].attribute.append(helper.make_attribute("opset", opset))
    assert_within_a_level(source, feed)
