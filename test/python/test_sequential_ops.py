"""Checks scatters, scans, sorts and searches against ONNX Runtime and NumPy."""

import ml_dtypes
import numpy as np
import pytest
from mlir_support import compile_text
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

f32, i32, i64 = np.float32, np.int32, np.int64
CUBE = Fed(floats(3, 4, 21))
TIES = Fed(integers(0, 4, 5, 40).astype(f32))
ROWS = Fed(i64([[2, 1], [0, -1], [2, 1], [-3, 0]]))
ALONG = Fed(integers(-4, 4, 2, 7, 20))

pytestmark = pytest.mark.parametrize("opt_level", OPT_LEVELS)


CASES = [
    case("ScatterND", CUBE, Fed(i64([[2], [-3]])), Fed(floats(2, 4, 21))),
    case("ScatterND", CUBE, ROWS.value, Fed(floats(4, 21)), reduction="add"),
    case("ScatterElements", CUBE, ALONG, Fed(floats(2, 7, 20)), axis=1),
    case("ScatterElements", CUBE, ALONG, Fed(floats(2, 7, 20)), axis=1, reduction="mul"),
    case(
        "ScatterElements",
        Fed(np.uint8([200, 3])),
        i32([0, 1, 1]),
        np.uint8([5, 250, 7]),
        reduction="max",
    ),
    case(
        "ScatterElements",
        Fed([True, False, False]),
        i64([1, 0, 1]),
        [True, False, False],
        reduction="add",
    ),
    case("Scatter", Fed(floats(3, 3)), i64([[1, 0, 2]]), floats(1, 3), opset=9),
    case(
        "TensorScatter", CUBE, Fed(floats(3, 2, 21)), Fed(i64([3, 0, 6])), mode="circular", opset=24
    ),
    case(
        "MaxUnpool",
        Fed(floats(1, 2, 1, 2)),
        Fed(i64([[[[1, 6]], [[12, 11]]]])),
        kernel_shape=[2, 2],
        strides=[2, 2],
    ),
    case("CumSum", CUBE, i64(1), exclusive=1, reverse=1),
    case("CumSum", Fed(integers(-9, 9, 700, 33)), i32(-1)),
    case("CumSum", Fed(floats(2, 5, 1100)), i64(1)),
    case("CumSum", Fed(floats(2, 0, 3)), i64(1), exclusive=1),
    case("TopK", TIES, i64([7]), outputs=2),
    case("TopK", TIES, Fed(i64([5])), axis=0, largest=0, outputs=2),
    case("TopK", Fed(floats(90, 1000)), i64([1000]), outputs=2),
    case("TopK", CUBE, Fed(i64([0])), outputs=2),
    case("TopK", CUBE, k=1, axis=1, outputs=2, opset=9),
    case("NonZero", Fed(integers(0, 2, 3, 1, 5))),
    case("NonZero", Fed(f32([[0, np.nan], [-0.0, 0]]))),
    case("NonZero", Fed(np.zeros((2, 3), f32))),
    case("NonZero", Fed(np.zeros((2, 0), f32))),
    case("Compress", CUBE, Fed([True, False, True]), axis=1),
    case("Compress", CUBE, Fed(floats(100) > 0)),
    case("Unique", TIES, outputs=4),
    case("Unique", Fed(integers(0, 2, 3, 30)), axis=1, sorted=0, outputs=4),
]


@pytest.mark.parametrize(("op", "operands", "attributes"), CASES)
def test_matches_onnx_runtime(op, operands, attributes, opt_level):
    for dynamic in [False, True] if opt_level else [True]:
        model, feed = single_node(op, operands, dynamic=dynamic, **attributes)
        assert_matches_reference(model, [feed], opt_level)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float64])
def test_sorts_nan_last_and_keeps_ties_in_order(dtype, opt_level):
    x = np.array([1, -np.nan, 0.0, np.inf, -0.0, np.nan, -np.inf, 1, -2], dtype)
    for largest, order in [(0, [6, 8, 2, 4, 0, 7, 3, 1, 5]), (1, [1, 5, 3, 0, 7, 2, 4, 8, 6])]:
        model, feed = single_node("TopK", [Fed(x), i64([9])], largest=largest, outputs=2, opset=24)
        assert kiln.compile(model, opt_level=opt_level).run(feed)["y1"].tolist() == order


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int64, np.uint64])
def test_sorts_the_whole_range_of_integers(dtype, opt_level):
    x = np.array([np.iinfo(dtype).max, 1, np.iinfo(dtype).min, 2], dtype)
    model, feed = single_node("TopK", [Fed(x), i64([4])], outputs=2)
    assert kiln.compile(model, opt_level=opt_level).run(feed)["y1"].tolist() == [0, 3, 1, 2]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8, np.int64, np.uint64])
def test_long_lines_sort_stably_whether_given_or_constant(dtype, opt_level):
    bits = np.random.default_rng(0).bytes(3 * 150 * np.dtype(dtype).itemsize)
    x = np.tile(np.frombuffer(bits, dtype).reshape(150, 3), (2, 1))
    x[:, 1] = 7
    x[::5, 2] = np.nan if x.dtype.kind == "f" else np.iinfo(dtype).max
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    for largest, count, is_constant in [(0, 300, False), (1, 50, False), (1, 300, True)]:
        operands = [x if is_constant else Fed(x), i64([count])]
        model, feed = single_node("TopK", operands, axis=0, largest=largest, outputs=2)
        order = np.argsort(-ranks if largest else ranks, 0, stable=True)[:count]
        compiled = kiln.compile(model, opt_level=opt_level)
        np.testing.assert_array_equal(compiled.run(feed)["y1"], order)
        if is_constant and opt_level:
            assert not any("argsort" in kernel.name for kernel in compiled.kernels)


def test_half_floats_accumulate_in_single_precision(opt_level):
    x = np.ones((5000, 19), np.float16)
    model, feed = single_node("CumSum", [Fed(x), i64(0)])
    result = kiln.compile(model, opt_level=opt_level).run(feed)["y0"]
    np.testing.assert_array_equal(result, np.cumsum(x, 0, f32).astype(np.float16))


def test_integer_means_round_down_and_do_not_overflow(opt_level):
    big = np.iinfo(i64).max
    operands = [Fed(i64([big, -1, 7])), i64([0, 1, 0]), Fed(i64([big, -2, big - 1]))]
    model, feed = single_node("ScatterElements", operands, reduction="mean", opset=29)
    assert kiln.compile(model, opt_level=opt_level).run(feed)["y0"].tolist() == [big - 1, -2, 7]


def test_one_build_serves_every_count(opt_level):
    model = parse("""g (float[n] x) => (float[m] y) {
        zero = Constant<value_float = 0.0>()
        positive = Greater(x, zero)
        kept = Compress(x, positive)
        axis = Constant<value_int = 0>()
        y = CumSum(kept, axis)
    }""")
    feeds = [{"x": floats(n)} for n in (1, 9, 5000)] + [{"x": -np.ones(4, f32)}]
    assert_matches_reference(model, feeds, opt_level)


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("ScatterND", [CUBE, Fed(i64([[0, 4]])), floats(1, 21)], "index 4 is out of range"),
        ("ScatterElements", [floats(3), Fed(i64([-4])), floats(1)], "index -4 is out of range"),
        ("TopK", [CUBE, Fed(i64([22]))], "cannot take the first 22 of 21"),
        ("TopK", [CUBE, Fed(i64([-1]))], "negative"),
    ],
)
def test_bad_values_are_errors(op, operands, message, opt_level):
    model, feed = single_node(op, operands, outputs=2 if op == "TopK" else 1)
    compiled = kiln.compile(model, opt_level=opt_level)
    with pytest.raises(kiln.Error, match=message):
        compiled.run(feed)


def test_scatter_along_an_inner_axis(tmp_path, opt_level):
    path = tmp_path / "scatter.mlir"
    x_type, updates_type = "tensor<?x50x?xf32>", "tensor<?x4x?xf32>"
    path.write_text(f"""
        func.func @main(%x: {x_type}, %at: tensor<4xi32>, %u: {updates_type}) -> {x_type} {{
          %y = kiln.scatter %x, %at, %u axis 1 combine sum
              : ({x_type}, tensor<4xi32>, {updates_type}) -> {x_type}
          return %y : {x_type}
        }}""")
    model = kiln.compile(path, opt_level=opt_level, threads=2)
    x, at, updates = floats(61, 50, 19), i32([7, -1, 7, 0]), floats(61, 4, 19)
    expected = x.copy()
    np.add.at(expected, (slice(None), at), updates)
    np.testing.assert_array_equal(model(x, at, updates), expected)
    with pytest.raises(kiln.Error, match="index 50 is out of range"):
        model(x, i32([0, 0, 50, 0]), updates)


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.uint8])
def test_narrow_rows_of_any_width(dtype, opt_level):
    x, updates = (integers(0, 9, rows, 37).astype(dtype) for rows in (3, 2))
    operands = [Fed(x), i64([[2], [2]]), Fed(updates)]
    model, feed = single_node("ScatterND", operands, reduction="add", dynamic=True)
    expected = x.copy()
    expected[2] += updates[0] + updates[1]
    result = kiln.compile(model, opt_level=opt_level).run(feed)["y0"]
    np.testing.assert_array_equal(result, expected, strict=True)

    model, feed = single_node("CumSum", [Fed(x), i64(0)], dynamic=True)
    result = kiln.compile(model, opt_level=opt_level).run(feed)["y0"]
    np.testing.assert_array_equal(result, np.cumsum(x.astype(f32), 0).astype(dtype), strict=True)


def test_sorting_8_bit_floats(opt_level):
    model = compile_text(
        """func.func @main(%x: tensor<5xf32>) -> tensor<5xi64> {
          %y = kiln.cast %x to f8E4M3FN : (tensor<5xf32>) -> tensor<5xf8E4M3FN>
          %order = kiln.argsort %y axis 0 first [5] : tensor<5xf8E4M3FN> -> tensor<5xi64>
          return %order : tensor<5xi64>
        }""",
        opt_level=opt_level,
    )
    assert model(f32([-np.nan, 448, -448, np.nan, 0])).tolist() == [2, 4, 1, 0, 3]


@pytest.mark.parametrize("target", ["native", "sm_80"])
@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("shape", [(3, 203), (2, 70, 3)], ids=str)
def test_sorts_booleans(shape, descending, target, opt_level):
    inner = "".join(f"{size}x" for size in shape[2:])
    x_type, y_type = f"tensor<?x?x{inner}i1>", f"tensor<?x?x{inner}i64>"
    text = f"""
        func.func @main(%x: {x_type}, %first: tensor<i64>) -> {y_type} {{
          %read = tensor.extract %first[] : tensor<i64>
          %n = arith.index_cast %read : i64 to index
          %y = kiln.argsort %x axis 1 first [%n] {"descending" * descending} : {x_type} -> {y_type}
          return %y : {y_type}
        }}"""
    device = None if target == "native" else "emulator"
    model = compile_text(text, opt_level=opt_level, target=target, device=device)
    for threshold in (-9, 0, 2, 9):
        x = floats(*shape) > threshold
        order = np.argsort(x != descending, axis=1, kind="stable")
        for first in (0, 1, 65, shape[1]):
            np.testing.assert_array_equal(model(x, i64(first)), order[:, :first])
