"""Hand-written MLIR, on both paths, against NumPy: ops that move elements, attention, and linalg
and tensor ops."""

import numpy as np
import pytest
from mlir_support import TYPES, compile_text

import kiln

levels = pytest.mark.parametrize("opt_level", [0, 2])


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


MOVES = """
func.func @main(%x: tensor<?x5xT>, %row: tensor<?xT>, %ids: tensor<3xi32>)
    -> (tensor<5x?xT>, tensor<?x2xT>, tensor<?x3xT>, tensor<1x5xT>, tensor<?x8xT>,
        tensor<?x12xT>, tensor<?x3xT>, tensor<2x5xT>, tensor<?x5xi64>, tensor<2xi64>) {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %n = tensor.dim %x, %c0 : tensor<?x5xT>
  %last = arith.subi %n, %c1 : index
  %0 = kiln.transpose %x [1, 0] : (tensor<?x5xT>) -> tensor<5x?xT>
  %1 = kiln.slice %x offsets [0, 0] sizes [%n, 2] strides [1, 1] : tensor<?x5xT> -> tensor<?x2xT>
  %2 = kiln.slice %x offsets [0, 4] sizes [%n, 3] strides [1, -2] : tensor<?x5xT> -> tensor<?x3xT>
  %3 = kiln.slice %x offsets [%last, 0] sizes [1, 5] strides [1, 1]
      : tensor<?x5xT> -> tensor<1x5xT>
  %4 = kiln.pad %x low [%n, 1] high [0, 2] value(ONE) : tensor<?x5xT> -> tensor<?x8xT>
  %5 = kiln.concat %x, %1, %x axis 1
      : (tensor<?x5xT>, tensor<?x2xT>, tensor<?x5xT>) -> tensor<?x12xT>
  %6 = kiln.gather %x, %ids axis 1 : (tensor<?x5xT>, tensor<3xi32>) -> tensor<?x3xT>
  %7 = kiln.broadcast %row to [2, 5] : tensor<?xT> -> tensor<2x5xT>
  %8 = kiln.iota [%n, 5] : tensor<?x5xi64>
  %9 = kiln.sizes [7, %n] : tensor<2xi64>
  return %0, %1, %2, %3, %4, %5, %6, %7, %8, %9
      : tensor<5x?xT>, tensor<?x2xT>, tensor<?x3xT>, tensor<1x5xT>, tensor<?x8xT>,
        tensor<?x12xT>, tensor<?x3xT>, tensor<2x5xT>, tensor<?x5xi64>, tensor<2xi64>
}
"""


@levels
@pytest.mark.parametrize(
    ("name", "one"),
    [("f32", "1.0 : f32"), ("bf16", "1.0 : bf16"), ("ui8", "1 : ui8"), ("i1", "true")],
)
def test_moves(name, one, opt_level):
    model = compile_text(MOVES.replace("T", name).replace("ONE", one), opt_level=opt_level)
    ids = np.array([-1, 0, 3], np.int32)
    for n, row_length in [(1, 5), (19, 1)]:
        x = np.random.default_rng(n).integers(0, 2 if name == "i1" else 250, (n, 5))
        x = x.astype(TYPES[name])
        row = x[0, :row_length]
        expected = [
            x.T,
            x[:, :2],
            x[:, ::-2],
            x[-1:],
            np.pad(x, [(n, 0), (1, 2)], constant_values=1),
            np.concatenate([x, x[:, :2], x], axis=1),
            x[:, ids],
            np.broadcast_to(row, (2, 5)),
            np.arange(n * 5).reshape(n, 5),
            np.array([7, n]),
        ]
        for actual, wanted in zip(model(x, row, ids), expected, strict=True):
            np.testing.assert_array_equal(actual, wanted, strict=True)


@levels
@pytest.mark.parametrize("zero_rows", ["none", "masked", "nan"])
def test_attention_with_hidden_and_nan_rows(zero_rows, opt_level):
    q, kv, mask = "tensor<2x4x5x3xf32>", "tensor<2x2x?x3xf32>", "tensor<5x?xi1>"
    text = f"""
    func.func @main(%q: {q}, %k: {kv}, %v: {kv}, %mask: {mask}) -> {q} {{
      %y = kiln.attention %q, %k, %v mask %mask scale 0.5 causal zero_rows {zero_rows}
          : ({q}, {kv}, {kv}, {mask}) -> {q}
      return %y : {q}
    }}"""
    query, key, value = normal(2, 4, 5, 3), normal(2, 2, 7, 3, seed=1), normal(2, 2, 7, 3, seed=2)
    visible = np.ones((5, 7), bool)
    visible[2, :] = visible[4, 1] = False
    query[:, :, 3, 0] = np.nan
    scores = query @ key.repeat(2, axis=1).swapaxes(2, 3) * 0.5
    weights = np.exp(np.where(np.tril(visible), scores, -np.inf))
    with np.errstate(invalid="ignore"):
        expected = weights / weights.sum(-1, keepdims=True) @ value.repeat(2, axis=1)
    expected[:, :, {"none": [], "masked": [2], "nan": [2, 3]}[zero_rows]] = 0
    actual = compile_text(text, opt_level=opt_level)(query, key, value, visible)
    np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6)


ACCUMULATE = """
func.func private @accumulate(%a: tensor<?x?xf32>, %b: tensor<?x4xf32>, %c: tensor<?x4xf32>)
    -> tensor<?x4xf32> {
  %y = linalg.matmul ins(%a, %b : tensor<?x?xf32>, tensor<?x4xf32>)
                     outs(%c : tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x4xf32>, %c: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = call @accumulate(%a, %b, %c)
      : (tensor<?x?xf32>, tensor<?x4xf32>, tensor<?x4xf32>) -> tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
"""


@levels
def test_named_op_accumulates_into_its_init(opt_level):
    model = compile_text(ACCUMULATE, opt_level=opt_level)
    a, b, c = normal(7, 3), normal(3, 4, seed=1), normal(7, 4, seed=2)
    np.testing.assert_allclose(model(a, b, c), a @ b + c, rtol=1e-5, atol=1e-6)
    with pytest.raises(kiln.Error, match="operands give one loop the sizes 3 and 2"):
        model(a, b[:2], c)


ARGMAX = """
func.func @main(%x: tensor<3x?xf32>) -> (tensor<3xf32>, tensor<3xi64>, tensor<3xf32>) {
  %lowest = arith.constant 0xFF800000 : f32
  %empty = tensor.empty() : tensor<3xf32>
  %values = linalg.fill ins(%lowest : f32) outs(%empty : tensor<3xf32>) -> tensor<3xf32>
  %places = arith.constant dense<0> : tensor<3xi64>
  %best:2 = linalg.generic {
      indexing_maps = [affine_map<(i, j) -> (i, j)>, affine_map<(i, j) -> (i)>,
                       affine_map<(i, j) -> (i)>],
      iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<3x?xf32>) outs(%values, %places : tensor<3xf32>, tensor<3xi64>) {
  ^bb0(%value: f32, %top: f32, %place: i64):
    %j = linalg.index 1 : index
    %here = arith.index_cast %j : index to i64
    %wins = arith.cmpf ogt, %value, %top : f32
    %0 = arith.select %wins, %value, %top : f32
    %1 = arith.select %wins, %here, %place : i64
    linalg.yield %0, %1 : f32, i64
  } -> (tensor<3xf32>, tensor<3xi64>)
  return %best#0, %best#1, %values : tensor<3xf32>, tensor<3xi64>, tensor<3xf32>
}
"""


@levels
def test_generic_with_two_results(opt_level):
    x = normal(3, 37)
    values, places, filled = compile_text(ARGMAX, opt_level=opt_level)(x)
    np.testing.assert_array_equal(values, x.max(1))
    np.testing.assert_array_equal(places, x.argmax(1))
    np.testing.assert_array_equal(filled, np.full(3, -np.inf))


TENSOR_OPS = """
func.func @main(%x: tensor<?x6xf32>) -> tensor<?xf32> {
  %half = arith.constant 0.5 : f32
  %0 = tensor.cast %x : tensor<?x6xf32> to tensor<4x6xf32>
  %1 = tensor.expand_shape %0 [[0], [1, 2]] output_shape [4, 2, 3]
      : tensor<4x6xf32> into tensor<4x2x3xf32>
  %2 = tensor.extract_slice %1[0, 1, 0] [2, 1, 3] [2, 1, 1] : tensor<4x2x3xf32> to tensor<2x3xf32>
  %3 = tensor.pad %2 low[0, 1] high[0, 2] {
  ^bb0(%i: index, %j: index):
    tensor.yield %half : f32
  } : tensor<2x3xf32> to tensor<2x6xf32>
  %4 = tensor.concat dim(0) %3, %x : (tensor<2x6xf32>, tensor<?x6xf32>) -> tensor<?x6xf32>
  %5 = tensor.collapse_shape %4 [[0, 1]] : tensor<?x6xf32> into tensor<?xf32>
  return %5 : tensor<?xf32>
}
"""


@levels
def test_tensor_ops(opt_level):
    model = compile_text(TENSOR_OPS, opt_level=opt_level)
    x = normal(4, 6)
    padded = np.pad(x[::2, 3:], [(0, 0), (1, 2)], constant_values=0.5)
    np.testing.assert_array_equal(model(x), np.concatenate([padded, x]).ravel())
    with pytest.raises(kiln.Error, match="a size is 3 where the type says 4"):
        model(x[:3])


@levels
def test_shapes_fix_and_name_dimensions(opt_level):
    shapes = {"input0": ("rows", 3), "input1": (3, 4), "input2": ("rows", 4)}
    model = compile_text(ACCUMULATE, opt_level=opt_level, shapes=shapes)
    a, b, c = normal(7, 3), normal(3, 4, seed=1), normal(7, 4, seed=2)
    np.testing.assert_allclose(model(a, b, c), a @ b + c, rtol=1e-5, atol=1e-6)
    with pytest.raises(kiln.Error, match="rows"):
        model(a, b, c[:2])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"x": (1, 2)}, "a shape is given for 'x', but the model's inputs are: input0, input1"),
        ({"input0": (1,)}, "the given shape has 1 dimensions"),
        ({"input0": (1, -2)}, "'-2' is not a size or a name"),
        ({"input1": (3, 5)}, "the size 4 is part of its type, so it cannot be 5"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(kiln.Error, match=message):
        compile_text(ACCUMULATE, shapes=shapes)
