"""A typical use of each ONNX operator, and more where they differ in kind."""

from typing import Any

import numpy as np
from onnx import TensorProto

from bench.operators.models import Case, Random, given, indices, weight

f32, i8, u8 = np.float32, np.int8, np.uint8

MATRIX = (500, 1000)
X = given(*MATRIX)
POSITIVE = given(*MATRIX, low=0.1, high=4)
UNIT = given(*MATRIX, low=-0.99, high=0.99)
BOOLS = indices(*MATRIX, below=2, dtype=np.bool_)
INTEGERS = indices(*MATRIX, below=1000, dtype=np.int32)
BYTES = indices(*MATRIX, below=256, dtype=u8)
IMAGE = given(1, 64, 112, 112)
SMALL_IMAGE = given(1, 64, 56, 56)
BYTE_IMAGE = indices(1, 64, 56, 56, below=256, dtype=u8)
TOKENS = given(1, 256, 768)
GAIN = weight(768, low=0.5, high=1.5)
CHANNELS = weight(64, low=0.5, high=1.5)
SCALE = (f32(0.05), u8(128))
"""A scale and a zero point."""
POOL: dict[str, Any] = {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1] * 4}


def each(operators: str, *operands: Any, **attributes: Any) -> list[Case]:
    return [Case(name, *operands, **attributes) for name in operators.split()]


def levels(*shape: int) -> Random:
    return weight(*shape, low=0, high=256, dtype=u8)


def narrow(*shape: int) -> Random:
    """Weights whose sums ONNX Runtime does not saturate."""
    return weight(*shape, low=-60, high=60, dtype=i8)


ELEMENTWISE = [
    *each("Abs Asinh Atan Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu HardSigmoid HardSwish", X),
    *each("Identity IsInf IsNaN LeakyRelu Mish Neg Relu Round Selu Shrink Sigmoid Sign Sin", X),
    *each("Sinh Softplus Softsign Tanh ThresholdedRelu ai.onnx.ml.Binarizer", X),
    *each("com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu", X),
    *each("Acos Asin Atanh Tan", UNIT),
    *each("Log Reciprocal Sqrt", POSITIVE),
    Case("Acosh", given(*MATRIX, low=1.01, high=9)),
    *each("Exp Sin Tanh", given(*MATRIX, dtype=np.float64), note="f64"),
    *each("Add Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul Sub", X, X),
    Case("Add", X, given(1000), note="a row"),
    Case("Mul", X, given(500, 1), note="a column"),
    Case("Div", X, POSITIVE),
    Case("Div", INTEGERS, given(*MATRIX, low=1, high=50, dtype=np.int32), note="integers"),
    Case("Mod", X, POSITIVE, fmod=1),
    Case("Pow", POSITIVE, X),
    Case("Pow", X, f32(3), note="cube"),
    *each("Mean Sum", X, X, X),
    *each("And Or Xor", BOOLS, BOOLS),
    Case("Not", BOOLS),
    *each("BitwiseAnd BitwiseOr BitwiseXor", INTEGERS, INTEGERS),
    Case("BitwiseNot", INTEGERS),
    Case("BitShift", BYTES, indices(*MATRIX, below=8, dtype=u8), direction="LEFT"),
    Case("BitCast", X, to=TensorProto.INT32, since=26),
    Case("Cast", X, to=TensorProto.INT32),
    Case("Cast", X, to=TensorProto.FLOAT16, note="to f16"),
    Case("CastLike", BYTES, f32(0)),
    Case("Clip", X, f32(-1), f32(1)),
    Case("PRelu", IMAGE, weight(64, 1, 1)),
    Case("Swish", X, since=24),
    Case("Where", BOOLS, X, X),
    Case("Dropout", X),
    Case("com.microsoft.BiasGelu", TOKENS, GAIN),
]

SHAPES = [
    Case("Concat", X, X, axis=1),
    Case("Concat", SMALL_IMAGE, SMALL_IMAGE, SMALL_IMAGE, axis=1, note="channels"),
    Case("DepthToSpace", IMAGE, blocksize=2),
    Case("SpaceToDepth", IMAGE, blocksize=2),
    Case("Expand", given(500, 1), MATRIX),
    Case("ConstantOfShape", given(2, low=700, high=701, dtype=np.int64)),
    Case("EyeLike", X),
    Case("Flatten", IMAGE),
    Case("Range", given(low=0, high=1, dtype=np.int64), 500_000, 1),
    Case("Reshape", X, [1000, 500]),
    Case("Split", X, axis=1, num_outputs=2, outputs=2),
    Case("Squeeze", IMAGE, [0]),
    Case("Unsqueeze", X, [0]),
    Case("Tile", given(250, 250), [2, 4]),
    Case("Transpose", X),
    Case("Transpose", IMAGE, perm=[0, 2, 3, 1], note="channels last"),
    Case("Transpose", given(1, 112, 112, 64), perm=[0, 3, 1, 2], note="channels first"),
    Case("Transpose", given(1, 512, 12, 64), perm=[0, 2, 1, 3], note="heads"),
    Case("Trilu", X),
]

INDEXING = [
    Case("CenterCropPad", IMAGE, [96, 128], axes=[2, 3]),
    Case("Gather", weight(8000, 768), indices(1, 512, below=8000)),
    Case("Gather", X, indices(1000, below=1000), axis=1, note="columns"),
    Case("GatherElements", X, indices(*MATRIX, below=1000), axis=1),
    Case("GatherND", given(100, 100, 64), indices(5000, 2, below=100)),
    Case("OneHot", indices(500, below=1000), 1000, np.array([0, 1], f32)),
    Case("Pad", IMAGE, [0, 0, 1, 1, 0, 0, 1, 1]),
    Case("Pad", IMAGE, [0, 0, 2, 2, 0, 0, 2, 2], mode="reflect", note="reflect"),
    Case("ReverseSequence", given(100, 16, 256), indices(16, below=100)),
    Case("Slice", X, [100], [900], [1]),
    Case("Slice", X, [0], [1000], [1], [2], note="every other"),
    Case("ai.onnx.ml.ArrayFeatureExtractor", X, indices(300, below=1000)),
    Case("Compress", X, indices(500, below=2, dtype=np.bool_), axis=0),
    Case("CumSum", POSITIVE, 1),
    Case("CumSum", POSITIVE, 0, note="columns"),
    Case("CumProd", given(*MATRIX, low=0.99, high=1.01), 1, since=26),
    Case("MaxUnpool", SMALL_IMAGE, np.arange(64 * 56 * 56).reshape(1, 64, 56, 56) * 4,
         kernel_shape=[2, 2], strides=[2, 2]),
    Case("NonZero", BOOLS),
    Case("Scatter", X, indices(500, 1, below=1000), given(500, 1), axis=1, since=10),
    Case("ScatterElements", X, indices(500, 200, below=1000), given(500, 200), axis=1),
    Case("ScatterND", X, indices(100, 1, below=500), given(100, 1000), reduction="add"),
    Case("TensorScatter", given(1, 8, 1024, 64), given(1, 8, 4, 64), indices(1, below=1000),
         since=24),
    Case("TopK", X, [10], outputs=2),
    Case("TopK", given(50_000), [50_000], outputs=2, note="all"),
    Case("Unique", indices(200_000, below=10)),
    Case("Unique", given(100_000), outputs=4, note="distinct"),
]  # fmt: skip

REDUCTIONS = [
    *each("ArgMax ArgMin Hardmax LogSoftmax Softmax", X, axis=1),
    Case("ArgMax", IMAGE, axis=1, note="channels"),
    Case("Softmax", IMAGE, axis=1, note="channels"),
    *each("ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceSumSquare", POSITIVE, [1]),
    *each("ReduceMax ReduceMean ReduceMin ReduceSum", POSITIVE, [1]),
    Case("ReduceProd", given(*MATRIX, low=0.99, high=1.01), [1]),
    Case("ReduceSum", POSITIVE, [0], note="columns"),
    Case("ReduceMax", X, [0], note="columns"),
    Case("ReduceMean", POSITIVE, note="all"),
    Case("NegativeLogLikelihoodLoss", POSITIVE, indices(500, below=1000)),
    Case("SoftmaxCrossEntropyLoss", X, indices(500, below=1000)),
    Case("BatchNormalization", IMAGE, *[CHANNELS] * 4),
    Case("GroupNormalization", IMAGE, CHANNELS, CHANNELS, num_groups=8),
    Case("InstanceNormalization", IMAGE, CHANNELS, CHANNELS),
    Case("LRN", SMALL_IMAGE, size=5),
    Case("LayerNormalization", TOKENS, GAIN, GAIN),
    Case("LpNormalization", X),
    Case("MeanVarianceNormalization", IMAGE),
    Case("RMSNormalization", TOKENS, GAIN, since=23),
    Case("SimplifiedLayerNormalization", TOKENS, GAIN),
    Case("com.microsoft.SkipLayerNormalization", TOKENS, TOKENS, GAIN, GAIN),
    Case("com.microsoft.SkipSimplifiedLayerNormalization", TOKENS, TOKENS, GAIN),
]

PRODUCTS = [
    Case("Det", given(200, 4, 4)),
    Case("Einsum", given(8, 128, 64), given(8, 128, 64), equation="bik,bjk->bij"),
    Case("Gemm", given(128, 512), weight(512, 512), weight(512), transB=1),
    Case("Gemm", given(16, 768), given(768, 768), transB=1, note="few rows, two inputs"),
    Case("MatMul", given(256, 512), given(512, 512)),
    Case("MatMul", given(1, 2048), given(2048, 2048), note="a vector"),
    Case("MatMul", given(2048, 2048), given(2048, 1), note="by a vector"),
    Case("com.microsoft.FusedGemm", given(128, 512), weight(512, 512), activation="Relu"),
    Case("com.microsoft.FusedMatMul", given(256, 256), given(256, 256), transB=1, alpha=0.5),
    Case("Attention", *[given(1, 8, 256, 64)] * 3, since=23),
    Case("RotaryEmbedding", given(1, 8, 512, 64), weight(512, 32), weight(512, 32),
         indices(1, 512, below=512), since=23),
    Case("com.microsoft.RotaryEmbedding", given(1, 8, 512, 64), indices(1, 512, below=512),
         weight(512, 32), weight(512, 32)),
    Case("com.microsoft.Attention", given(1, 128, 256), weight(256, 768), weight(768), num_heads=4),
    Case("com.microsoft.MultiHeadAttention", *[given(1, 256, 512)] * 3, num_heads=8),
    Case("com.microsoft.EmbedLayerNormalization", indices(1, 256, below=8000, dtype=np.int32), None,
         weight(8000, 768), weight(512, 768), None, GAIN, GAIN, outputs=2),
    *(
        Case(name, given(50, 4, 128), weight(1, gates * 128, 128), weight(1, gates * 128, 128),
             hidden_size=128)
        for name, gates in (("GRU", 3), ("LSTM", 4), ("RNN", 1))
    ),
    Case("com.microsoft.GroupQueryAttention", given(1, 256, 512), given(1, 256, 128),
         given(1, 256, 128), None, None, np.array([255], np.int32), np.int32(256), num_heads=8,
         kv_num_heads=2, outputs=3),
    *(
        Case(f"{name}Window", given(low=4096, high=4097, dtype=np.int64))
        for name in ("Blackman", "Hamming", "Hann")
    ),
    Case("MelWeightMatrix", 80, 512, 16_000, f32(0), f32(8000)),
    Case("DFT", given(200, 512, 1), onesided=1),
    Case("STFT", given(1, 32_000, 1), 128, weight(512, low=0, high=1)),
]  # fmt: skip

WINDOWS = [
    *each("AveragePool LpPool MaxPool", IMAGE, **POOL),
    *each("GlobalAveragePool GlobalLpPool GlobalMaxPool", IMAGE),
    Case("Col2Im", given(1, 512, 400), [1, 399 * 128 + 512], [1, 512], strides=[1, 128]),
    Case("Col2Im", given(1, 16 * 9, 56 * 56), [56, 56], [3, 3], pads=[1] * 4, note="an image"),
    Case("Conv", SMALL_IMAGE, weight(64, 64, 3, 3), pads=[1] * 4),
    Case("Conv", SMALL_IMAGE, weight(128, 64, 1, 1), note="1x1"),
    Case("Conv", SMALL_IMAGE, weight(64, 1, 3, 3), pads=[1] * 4, group=64, note="depthwise"),
    Case("Conv", SMALL_IMAGE, weight(64, 4, 3, 3), pads=[1] * 4, group=16, note="groups of 4"),
    Case("Conv", given(1, 3, 224, 224), weight(32, 3, 3, 3), strides=[2, 2], note="a stem"),
    Case("Conv", given(1, 1, 16_000), weight(512, 1, 10), strides=[5], note="one channel"),
    Case("Conv", SMALL_IMAGE, weight(3, 64, 3, 3), pads=[1] * 4, note="three filters"),
    Case("ConvTranspose", SMALL_IMAGE, weight(64, 32, 2, 2), strides=[2, 2]),
    Case("ConvTranspose", SMALL_IMAGE, weight(64, 3, 4, 4), strides=[2, 2], pads=[1] * 4,
         note="three filters"),
    Case("com.microsoft.FusedConv", SMALL_IMAGE, weight(64, 64, 3, 3), activation="Relu"),
    Case("DeformConv", given(1, 16, 34, 34), weight(16, 16, 3, 3), given(1, 18, 32, 32), since=22),
    Case("AffineGrid", given(4, 2, 3), [4, 3, 128, 128]),
    Case("GridSample", given(1, 16, 64, 64), given(1, 64, 64, 2, low=-1, high=1)),
    Case("Resize", SMALL_IMAGE, None, np.array([1, 1, 2, 2], f32)),
    Case("Resize", SMALL_IMAGE, None, np.array([1, 1, 2, 2], f32), mode="linear", note="linear"),
    Case("Resize", given(1, 3, 256, 256), None, None, [1, 3, 224, 224], mode="cubic", note="cubic"),
    Case("Upsample", SMALL_IMAGE, np.array([1, 1, 2, 2], f32), since=9),
    Case("MaxRoiPool", SMALL_IMAGE, np.array([[0, 4, 4, 40, 40]] * 20, f32), pooled_shape=[7, 7]),
    Case("NonMaxSuppression", given(1, 2000, 4, low=0, high=99), given(1, 1, 2000), 100, f32(0.5)),
    Case("RoiAlign", SMALL_IMAGE, given(50, 4, low=0, high=55), indices(50, below=1),
         output_height=7, output_width=7, sampling_ratio=2),
]  # fmt: skip

QUANTISED = [
    *(Case(f"{domain}QuantizeLinear", X, *SCALE) for domain in ("", "com.microsoft.")),
    *(Case(f"{domain}DequantizeLinear", BYTES, *SCALE) for domain in ("", "com.microsoft.")),
    Case("DynamicQuantizeLinear", X, outputs=3),
    Case("ConvInteger", BYTE_IMAGE, weight(64, 64, 3, 3, low=0, high=120, dtype=u8), u8(128)),
    Case("MatMulInteger", BYTES, narrow(1000, 256), u8(128)),
    Case("MatMulInteger", BYTES, given(1000, 256, low=-60, high=60, dtype=i8), note="two inputs"),
    Case("QLinearConv", BYTE_IMAGE, *SCALE, narrow(64, 64, 3, 3), f32(0.001), i8(0), *SCALE),
    Case("QLinearConv", BYTE_IMAGE, *SCALE, narrow(64, 1, 3, 3), f32(0.01), i8(0), *SCALE,
         group=64, note="depthwise"),
    Case("QLinearMatMul", BYTES, *SCALE, narrow(1000, 256), f32(0.001), i8(0), *SCALE),
    Case("com.microsoft.QGemm", BYTES, *SCALE, narrow(1000, 256), f32(0.001), i8(0)),
    *each("com.microsoft.QLinearAdd com.microsoft.QLinearMul", *[BYTES, *SCALE] * 2, *SCALE),
    Case("com.microsoft.QLinearAveragePool", BYTE_IMAGE, *SCALE, *SCALE, **POOL),
    Case("com.microsoft.QLinearGlobalAveragePool", BYTE_IMAGE, *SCALE, *SCALE),
    Case("com.microsoft.QLinearConcat", *SCALE, BYTES, *SCALE, BYTES, f32(0.1), u8(9), axis=1),
    Case("com.microsoft.QLinearLeakyRelu", BYTES, *SCALE, *SCALE),
    Case("com.microsoft.QLinearSigmoid", BYTES, *SCALE, f32(1 / 256), u8(0)),
    Case("com.microsoft.QLinearSoftmax", BYTES, *SCALE, f32(1 / 256), u8(0), axis=1, opset=13),
    Case("com.microsoft.QLinearWhere", BOOLS, BYTES, *SCALE, BYTES, *SCALE, *SCALE),
    Case("com.microsoft.QAttention", indices(1, 128, 256, below=256, dtype=u8), narrow(256, 768),
         weight(768), f32(0.01), f32(0.001), None, u8(128), num_heads=4),
    Case("com.microsoft.DynamicQuantizeLSTM", given(50, 4, 128), *[narrow(1, 128, 512)] * 2,
         *[None] * 5, *[np.array([0.001], f32), np.array([0], i8)] * 2, hidden_size=128),
    Case("com.microsoft.QEmbedLayerNormalization", indices(1, 256, below=8000, dtype=np.int32),
         None, levels(8000, 768), levels(512, 768), None, levels(768), levels(768), None,
         *[f32(0.01), f32(0.01), None, f32(0.01), f32(0.01)],
         *[u8(128), u8(128), None, u8(128), u8(128)], outputs=2),
    Case("com.microsoft.GatherBlockQuantized", levels(8000, 768), indices(1, 512, below=8000),
         weight(8000, 6), bits=8),
    Case("com.microsoft.MatMulBnb4", given(1, 1024), levels(2**19), weight(2**14), K=1024, N=1024,
         block_size=64, quant_type=1),
    Case("com.microsoft.DynamicQuantizeMatMul", X, narrow(1000, 256), f32(0.001)),
    Case("com.microsoft.MatMulIntegerToFloat", BYTES, narrow(1000, 256), f32(0.05), f32(0.001)),
    *(
        Case("com.microsoft.MatMulNBits", given(rows, 1024), levels(1024, 32, 16), weight(2**15),
             K=1024, N=1024, bits=4, block_size=32, note=note)
        for rows, note in ((1, ""), (128, "128 rows"))
    ),
]  # fmt: skip

DRAWS = [
    Case("Bernoulli", given(*MATRIX, low=0, high=1)),
    Case("Multinomial", X, sample_size=4),
    *each("RandomNormal RandomUniform", shape=MATRIX),
    *each("RandomNormalLike RandomUniformLike", X),
]
RANDOM = {case.operator for case in DRAWS}

CASES = ELEMENTWISE + SHAPES + INDEXING + REDUCTIONS + PRODUCTS + WINDOWS + QUANTISED + DRAWS

UNTIMED = {
    "does no work on elements": "Constant Shape Size",
    "takes the time of what it holds": """If Loop Scan ConcatFromSequence Optional
        OptionalGetElement OptionalHasElement SequenceAt SequenceConstruct SequenceEmpty
        SequenceErase SequenceInsert SequenceLength SequenceMap SplitToSequence""",
    "has no kernel in ONNX Runtime": """CausalConvWithState DequantizePacked Expm1 GeGLU
        GroupedMatMul LinearAttention Log1p LogCumSumExp Pack SwiGLU Unpack
        ai.onnx.preview.FlexAttention""",
}
"""The operators that have no case, by the reason."""
