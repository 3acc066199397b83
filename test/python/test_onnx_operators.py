"""Checks against ONNX Runtime what ONNX's own node tests leave out.

That is old opsets, awkward geometry, dynamic sizes, and ONNX Runtime's fused operators.
"""

import numpy as np
import pytest
from onnx_support import (
    OPT_LEVELS,
    Fed,
    assert_matches_reference,
    case,
    floats,
    integers,
    parse,
    single_node,
)

import kiln

f32, i8, u8, i32, i64 = np.float32, np.int8, np.uint8, np.int32, np.int64
IMAGE = Fed(floats(2, 4, 7, 6))
CUBE = Fed(floats(3, 4, 5))
TOKENS = Fed(floats(2, 5, 16))
PADDING = Fed(i32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]))
ANGLES = floats(12, 8)


def fused(op, *operands, **attributes):
    return case(f"com.microsoft.{op}", *operands, **attributes)


# fmt: off
OLD_OPSETS = [
    case("BatchNormalization", CUBE, *(abs(floats(4, 5)) + i for i in range(4)), spatial=0,
         opset=7),
    case("Clip", CUBE, min=-0.5, opset=7),
    case("Hardmax", CUBE, opset=11),
    case("LogSoftmax", CUBE, opset=11),
    case("Pad", CUBE, pads=[0, 1, -2, 1, 0, 3], value=2.5, opset=7),
    case("ReduceSum", CUBE, axes=[2, 0], keepdims=0, opset=11),
    case("Resize", IMAGE, f32([1, 1, 0.6, 1.7]), opset=10),
    case("Slice", CUBE, starts=[1, -3], ends=[99, -1], axes=[2, 1], opset=9),
    case("Split", CUBE, split=[1, 4], axis=-1, outputs=2, opset=11),
    case("Unsqueeze", CUBE, axes=[-1, 1], opset=11),
    case("Upsample", IMAGE, scales=[1.0, 1.0, 2.0, 1.5], mode="linear", opset=7),
]
WINDOWS = [
    case("Conv", IMAGE, floats(6, 2, 3, 2), group=2, strides=[2, 3], auto_pad="SAME_LOWER"),
    case("Conv", CUBE, floats(2, 4, 2), floats(2), dilations=[3], pads=[2, 0]),
    case("Conv", Fed(floats(1, 2, 4, 5, 3)), floats(3, 2, 2, 3, 1), strides=[1, 2, 2]),
    case("ConvTranspose", IMAGE, floats(4, 3, 3, 2), floats(6), group=2, strides=[2, 3],
         dilations=[2, 1], pads=[1, 0, 2, 1], output_padding=[1, 2]),
    case("ConvTranspose", IMAGE, floats(4, 2, 3, 4), strides=[2, 3], auto_pad="SAME_LOWER"),
    case("ConvTranspose", CUBE, floats(4, 2, 1), strides=[3], auto_pad="SAME_UPPER"),
    case("ConvTranspose", CUBE, floats(4, 2, 5), strides=[2], output_shape=[10]),
    case("Conv", IMAGE, Fed(floats(6, 2, 3, 2)), floats(6), group=2, kernel_shape=[3, 2],
         strides=[2, 1], dilations=[1, 3], pads=[1, 0, 2, 1]),
    case("Conv", CUBE, Fed(floats(4, 1, 2)), group=4, kernel_shape=[2], auto_pad="SAME_LOWER"),
    case("ConvTranspose", IMAGE, Fed(floats(4, 3, 3, 2)), group=2, kernel_shape=[3, 2],
         strides=[2, 3]),
    case("MaxPool", IMAGE, kernel_shape=[3, 2], strides=[3, 2], pads=[1, 1, 2, 1], ceil_mode=1,
         outputs=2),
    case("MaxPool", Fed(floats(2, 2, 4, 5, 3)), kernel_shape=[2, 2, 2], dilations=[2, 1, 1],
         storage_order=1, outputs=2),
    case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_UPPER"),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], auto_pad="SAME_LOWER"),
    case("AveragePool", IMAGE, kernel_shape=[2, 3], strides=[2, 4], pads=[0, 2, 1, 1], ceil_mode=1,
         count_include_pad=1),
    case("GlobalLpPool", IMAGE, p=3),
    case("LRN", IMAGE, size=3, alpha=0.5),
]
INDEXING = [
    case("Slice", CUBE, Fed(i64([-1, 1])), Fed(i64([-99, 4])), i64([2, 1]), Fed(i64([-2, 2]))),
    case("Slice", CUBE, i64([3]), i64([1]), i64([1])),
    case("Slice", CUBE, i64([-99]), i64([-(2**63)]), i64([1]), i64([-(2**63)])),
    case("GatherElements", CUBE, Fed(integers(-4, 4, 2, 6, 3)), axis=1),
    case("GatherND", CUBE, i64([[[-1], [2]], [[0], [0]], [[3], [-4]]]), batch_dims=1),
    case("Pad", CUBE, i64([0, 2, -1, 0, 3, 2]), mode="reflect"),
    case("Pad", CUBE, i64([1, -1, 0, 0, 2, 7]), mode="edge"),
    case("Pad", CUBE, Fed(i64([2, 1])), Fed(f32(7)), i64([-1])),
    case("Tile", CUBE, i64([1, 0, 2])),
    case("Split", CUBE, num_outputs=3, axis=2, outputs=3),
    case("Range", Fed(i32(9)), Fed(i32(-3)), Fed(i32(-4))),
    case("Range", Fed(f32(0.5)), f32(2), f32(0.4)),
    case("ArgMin", Fed(integers(0, 2, 4, 9, dtype=i32)), axis=1, select_last_index=1),
    case("AffineGrid", Fed(floats(2, 2, 3)), i64([2, 1, 1, 3]), align_corners=1),
    case("ConvTranspose", CUBE, floats(4, 2, 5), strides=[4], dilations=[6]),
    case("Resize", IMAGE, None, f32([1, 1, 2, 0.5]), mode="linear"),
    case("Resize", IMAGE, None, None, i64([10, 4]), mode="cubic", axes=[2, 3], antialias=1),
    case("Resize", IMAGE, None, f32([1, 1, 0.7, 1.3]), nearest_mode="floor"),
    case("Resize", Fed(floats(20)), None, None, i64([6]), nearest_mode="round_prefer_ceil"),
    case("Resize", Fed(floats(14)), None, None, i64([19])),
]
PRODUCTS = [
    case("Add", Fed(floats(3, 1, 5)), Fed(floats(4, 1))),
    case("Where", Fed(floats(4, 1) > 0), CUBE, Fed(floats(1, 1, 5))),
    case("MatMul", Fed(floats(2, 1, 3, 4)), CUBE),
    case("Einsum", CUBE, Fed(floats(3, 5, 2)), Fed(floats(2, 6)), equation="bij,bjk,kl->lbi"),
    case("Einsum", Fed(floats(4, 3, 4)), Fed(floats(2, 1, 3)), equation="iji,...j"),
    case("Einsum", Fed(floats(1, 4, 1)), CUBE, equation="...ij, ...kj -> ...ki"),
    case("Pow", Fed(integers(-9, 9, 20)), Fed(integers(0, 9, 20))),
    case("QLinearConv", Fed(integers(0, 256, 1, 2, 5, 5, dtype=u8)), f32(0.02), u8(120),
         integers(-60, 60, 3, 2, 3, 3, dtype=i8), f32([0.01, 0.02, 0.03]), i8([0, 0, 0]),
         f32(0.1), u8(100), i32([50, -700, 3]), pads=[1, 1, 1, 1]),
]
FUSED = [
    case("SimplifiedLayerNormalization", TOKENS, floats(16), axis=-1),
    fused("BiasGelu", TOKENS, floats(16)),
    fused("FastGelu", TOKENS, floats(16)),
    fused("Gelu", TOKENS),
    fused("QuickGelu", TOKENS),
    fused("FusedMatMul", CUBE, floats(4, 2, 3), transBatchA=1, transA=1, transB=1, alpha=0.5),
    fused("FusedGemm", Fed(floats(3, 4)), floats(4, 2), floats(2), activation="LeakyRelu",
          activation_alpha=0.1),
    fused("FusedConv", IMAGE, floats(3, 4, 1, 1), floats(3), Fed(floats(2, 3, 7, 6)),
          activation="Clip", activation_params=[-1.0, 2.0]),
    fused("DynamicQuantizeMatMul", TOKENS, integers(0, 128, 16, 3, dtype=u8), f32([0.1, 0.2, 0.3]),
          u8([60, 70, 50]), floats(3)),
    fused("MatMulIntegerToFloat", Fed(integers(0, 256, 2, 3, 8, dtype=u8)),
          integers(-60, 60, 8, 3, dtype=i8), f32([0.1]), f32([0.2]), u8([9])),
    fused("SkipLayerNormalization", TOKENS, Fed(floats(1, 5, 16)), floats(16), floats(16) * 2,
          floats(16) + 1, outputs=["y", "", "", "sum"]),
    fused("SkipSimplifiedLayerNormalization", TOKENS, TOKENS, floats(16), epsilon=0.1),
    fused("EmbedLayerNormalization", Fed(integers(0, 9, 2, 5, dtype=i32)), PADDING, floats(9, 8),
          floats(7, 8), floats(2, 8), floats(8), floats(8) + 1, PADDING, outputs=3),
    fused("Attention", TOKENS, floats(16, 24) / 4, floats(24), PADDING, num_heads=2),
    fused("Attention", TOKENS, floats(16, 20) / 4, floats(20), Fed(i32([5, 2])), num_heads=2,
          qkv_hidden_sizes=[4, 4, 12]),
    fused("Attention", TOKENS, floats(16, 24) / 4, floats(24), None, Fed(floats(2, 2, 2, 3, 4)),
          num_heads=2, unidirectional=1, outputs=2),
    fused("MultiHeadAttention", Fed(floats(2, 3, 16)), TOKENS, TOKENS, floats(48), PADDING,
          Fed(floats(1, 4, 3, 5)), num_heads=4),
    fused("MultiHeadAttention", TOKENS, TOKENS, TOKENS, None, None, None, Fed(floats(2, 4, 3, 4)),
          Fed(floats(2, 4, 3, 4) + 1), num_heads=4, unidirectional=1, outputs=3),
    fused("GroupQueryAttention", Fed(floats(2, 5, 64)), Fed(floats(2, 5, 32)),
          Fed(floats(2, 5, 32) + 1), None, None, Fed(i32([4, 4])), Fed(i32(5)), num_heads=4,
          kv_num_heads=2, local_window_size=3, softcap=2.0, outputs=3),
    fused("GroupQueryAttention", Fed(floats(2, 1, 128)), None, None, Fed(floats(2, 2, 6, 16)),
          Fed(floats(2, 2, 6, 16) + 1), Fed(i32([6, 6])), Fed(i32(7)), np.cos(ANGLES),
          np.sin(ANGLES), num_heads=4, kv_num_heads=2, do_rotary=1, outputs=3),
    fused("RotaryEmbedding", Fed(floats(2, 5, 32)), Fed(i64([3])), np.cos(ANGLES), np.sin(ANGLES),
          num_heads=2, interleaved=1),
    case("Attention", Fed(floats(2, 4, 3, 8)), floats(2, 4, 5, 8), floats(2, 4, 5, 2),
         Fed(floats(1, 1, 3, 5)), is_causal=1, opset=23),
]
# fmt: on


@pytest.mark.parametrize(("dynamic", "opt_level"), [(False, 0), (True, 0), (True, 2)])
@pytest.mark.parametrize(
    ("op", "operands", "attributes"), OLD_OPSETS + WINDOWS + INDEXING + PRODUCTS + FUSED
)
def test_operator(op, operands, attributes, dynamic, opt_level):
    model, feed = single_node(op, operands, dynamic=dynamic, **attributes)
    assert_matches_reference(model, [feed], opt_level)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_sizes_that_are_one_at_run_time_broadcast(opt_level):
    model = parse(
        "g (float[a, 3] x, float[b, c] y) => (float[?, 3] z) { s = Add(x, y) z = Mul(s, x) }"
    )
    shapes = [(4, 4, 3), (1, 4, 1), (4, 1, 3), (0, 1, 3), (1, 0, 1)]
    feeds = [{"x": floats(a, 3), "y": floats(b, c)} for a, b, c in shapes]
    assert_matches_reference(model, feeds, opt_level)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_shape_arithmetic_follows_integer_rules(opt_level):
    model = parse("""g (float[n] x) => (int64[1] q, int64[1] r, int64[1] m, float[?] y)
        <int64[1] five = {5}, int64[1] two = {2}> {
        n = Shape(x)  d = Sub(n, five)  q = Div(d, two)  r = Mod<fmod = 1>(d, two)  m = Mod(d, two)
        small = Less(n, five)  end = Where(small, n, q)  y = Slice(x, m, end) }""")
    assert_matches_reference(model, [{"x": floats(n)} for n in (0, 1, 2, 5, 12)], opt_level)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_a_constant_with_too_much_padding_to_fold(opt_level):
    far = 1000
    x, w = floats(1, 1, 2, 2), floats(1, 1, 3, 3)
    model, _ = single_node("Conv", [x, w], dilations=[far, far], pads=[far] * 4)
    np.testing.assert_allclose(kiln.compile(model, opt_level=opt_level)(), x * w[0, 0, 1, 1])


def test_a_vast_block_is_refused():
    model, _ = single_node("Col2Im", [Fed(floats(1, 2000, 1)), i64([2000]), i64([2000])])
    with pytest.raises(kiln.Error, match="a block of over 1024 strides"):
        kiln.compile(model)


def test_local_functions_take_attributes_defaults_and_optional_inputs():
    model = parse("""g (float[n] x) => (float[n] z) <float high = {0.5}> {
            y = local.Outer<slope = 0.25>(x, high)  z = local.Inner(y) }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer <slope> (a, limit) => (b) { b = local.Inner<factor: float = @slope>(a, limit) }
        <domain: "local", opset_import: ["": 21]>
        Inner <factor: float = 3.0> (a, limit) => (b) {
            x = LeakyRelu<alpha: float = @factor>(a)  b = Clip(x, "", limit) }""")
    x = floats(9)
    expected = np.where(x < 0, x * f32(0.75), np.minimum(x, f32(0.5)))
    np.testing.assert_allclose(kiln.compile(model, opt_level=0)(x), expected, rtol=1e-6)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("Add", [Fed(floats(2, 3)), Fed(floats(4, 3))], "cannot broadcast size 4 to 2"),
        ("GatherElements", [CUBE, Fed(i64([[[3]]]))], "index 3 is out of range .* size 3"),
        ("Gather", [CUBE, i64(-4)], "index -4 is out of range"),
        ("Reshape", [CUBE, Fed(i64([-1, 7]))], "cannot reshape 60 elements"),
        ("Squeeze", [CUBE, i64([1])], "cannot squeeze a dimension of size 4"),
        ("Squeeze", [Fed(floats(1, 2))], "changes the rank"),
        ("Range", [i64(0), i64(3), Fed(i64(0))], "delta is zero"),
    ],
)
def test_bad_values_stop_the_run(op, operands, message, opt_level):
    model, feed = single_node(op, operands, dynamic=True)
    compiled = kiln.compile(model, opt_level=opt_level)
    with pytest.raises(kiln.Error, match=message):
        compiled.run(feed)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_a_grouped_weight_is_checked_when_it_arrives(opt_level):
    operands = [IMAGE, Fed(floats(2, 2, 3, 3))]
    model, feed = single_node("Conv", operands, dynamic=True, group=2, kernel_shape=[3, 3])
    compiled = kiln.compile(model, opt_level=opt_level)
    for change, message in [
        ({"x1": floats(3, 2, 3, 3)}, "3 filters do not divide into 2 groups"),
        ({"x1": floats(2, 1, 3, 3)}, "the input has 4 channels but the weight expects 2"),
        ({"x0": floats(1, 4, 2, 6)}, "the window spans 3 but the padded input only 2"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            compiled.run(feed | change)


@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_gather_nd_checks_each_coordinate(opt_level):
    model = parse("g (float[a, b, 2] x, int64[n, 2] at) => (float[] y) { y = GatherND(x, at) }")
    compiled, x = kiln.compile(model, opt_level=opt_level), floats(3, 4, 2)
    np.testing.assert_array_equal(compiled(x, i64([[2, -4], [-3, 3]])), x[[2, 0], [0, 3]])
    # The last two would land inside the tensor if only the flat offset were checked.
    for at, index, size in [([3, 0], 3, 3), ([0, 4], 4, 4), ([2, -5], -5, 4)]:
        with pytest.raises(kiln.Error, match=f"index {index} is out of range .* size {size}"):
            compiled(x, i64([[0, 0], at]))


@pytest.mark.parametrize(
    ("image", "block", "strides", "dilations", "pads"),
    [
        ([4000], [1500], [250], [1], [0, 0]),
        ([41], [5], [7], [1], [2, 3]),
        ([50], [4], [2], [5], [1, 0]),
        ([23, 30], [3, 5], [4, 2], [3, 1], [0, 2, 1, 1]),
    ],
)
def test_col2im_adds_overlapping_blocks(image, block, strides, dilations, pads):
    """ONNX Runtime gets the third of these wrong."""
    before, after = np.reshape(pads, (2, -1))
    counts = (image + before + after - (np.array(block) - 1) * dilations - 1) // strides + 1
    x = floats(2, 3, *block, *counts)
    padded = np.zeros((2, 3, *(image + before + after)), np.float32)
    for tap in np.ndindex(*block):
        starts = np.array(tap) * dilations
        padded[..., *map(slice, starts, starts + counts * strides, strides)] += x[:, :, *tap]
    operands = [Fed(x.reshape(2, -1, np.prod(counts))), image, block]
    for dynamic in (False, True):
        layout = {"strides": strides, "dilations": dilations, "pads": pads}
        model, feed = single_node("Col2Im", operands, dynamic=dynamic, **layout)
        expected = padded[..., *map(slice, before, before + image)]
        np.testing.assert_allclose(kiln.compile(model).run(feed)["y0"], expected, atol=1e-5)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("MaxPool", {"kernel_shape": [13, 9], "pads": [6, 1, 3, 4], "strides": [1, 2]}),
        ("AveragePool", {"kernel_shape": [11, 11], "pads": [5] * 4}),
        ("AveragePool", {"kernel_shape": [9, 9], "count_include_pad": 1, "pads": [4] * 4}),
        ("MaxPool", {"kernel_shape": [40, 30], "strides": [40, 30], "auto_pad": "SAME_UPPER"}),
    ],
)
def test_a_large_pooling_goes_an_axis_at_a_time(op, attributes, dynamic):
    model, feed = single_node(op, [Fed(floats(2, 3, 8, 11))], dynamic=dynamic, **attributes)
    assert_matches_reference(model, [feed], 2)
    assert sum("pool" in kernel.name for kernel in kiln.compile(model).kernels) >= 2
