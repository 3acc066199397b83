"""Tile kernels that are written by hand, on a CPU and on the emulator, against NumPy."""

import numpy as np
import pytest
from kernels import tensor
from toys import ROOT, kiln_cli

import kiln

F16, F32 = np.float16, np.float32
EMULATED = {"target": "sm_80", "device": "emulator"}
on_both = pytest.mark.parametrize("options", [{}, EMULATED], ids=["cpu", "gpu"])


def draw(*shape, dtype=F32):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype(dtype)


def check(folder, body, inputs, expected, options=EMULATED, tolerance=1e-5, tasks=1):
    """`body` has `%task`, and a dense view `%v0`, `%v1`... of each input and of the result."""
    arrays = [*inputs, expected]
    types = [tensor(array) for array in arrays]
    buffers = [f"%b{i}: {each.replace('tensor', 'memref')}" for i, each in enumerate(types)]
    views = []
    for i, array in enumerate(arrays):
        axes = ", ".join(
            f"[{size} : {stride // array.itemsize}]"
            for size, stride in zip(
                array.shape, np.empty(array.shape, array.dtype).strides, strict=True
            )
        )
        views.append(
            f"%v{i} = tile.view %b{i} offset 0 axes {axes} : {types[i].replace('tensor', 'memref')}"
            f" -> !tile.view<{types[i].split('x')[-1]}"
        )
    names = [f"%in{i}" for i in range(len(inputs))]
    path = folder / "kernel.mlir"
    path.write_text(f"""module attributes {{kiln.stage = "tile"}} {{
      func.func @main({", ".join(map("{}: {}".format, names, types))}) -> {types[-1]} {{
        %tasks = arith.constant {tasks} : index
        %y = kiln.launch @kernels::@kernel({", ".join(names)}) tasks(%tasks)
            : ({", ".join(types[:-1])}) -> {types[-1]}
        return %y : {types[-1]}
      }}
      module @kernels {{
        func.func @kernel({", ".join(buffers)}, %task: index) attributes {{tile.kernel}} {{
          {" ".join(views)} {body}
          return
      }} }} }}""")
    actual = kiln.compile(path, **options)(*inputs)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance)


@on_both
def test_the_example(options):
    a, b = draw(100, 200), draw(200, 150)
    model = kiln.compile(ROOT / "examples/tiles/matmul.mlir", **options)
    np.testing.assert_allclose(model(a, b), np.maximum(a.astype(float) @ b, 0), 1e-5, 1e-4)


def test_the_softmax_example():
    model = kiln.compile(ROOT / "examples/tiles/softmax.mlir", **EMULATED)
    for x in [draw(1, 1), draw(9, 65), draw(3, 1000)]:
        np.testing.assert_allclose(model(x), np.exp(x) / np.exp(x).sum(1, keepdims=True), 2e-5)


@pytest.mark.parametrize("name", ["matmul", "convolution", "attention"])
def test_a_compile_resumes_from_its_tiles(tmp_path, name):
    source, text = ROOT / f"examples/{name}.mlir", tmp_path / "tiles.mlir"
    flags = ["--target", "sm_90a", "--precision", "f16"]
    kiln_cli("compile", source, *flags, "--stop-after", "tile", "-o", text)
    assert "tile.dot" in text.read_text()
    whole, resumed = tmp_path / "whole.ptx", tmp_path / "resumed.ptx"
    kiln_cli("compile", source, *flags, "--emit", "ptx", "-o", whole)
    kiln_cli("compile", text, "--emit", "ptx", "-o", resumed)
    assert "wgmma" in whole.read_text() and resumed.read_text() == whole.read_text()


@on_both
@pytest.mark.parametrize("axis", [0, 1])
def test_softmax(tmp_path, options, axis):
    x = draw(13, 200)
    line = ["tensor<1x256xf32>", "tensor<16x1xf32>"][axis]
    body = f"""
        %length = arith.constant {x.shape[axis]} : index
        %x = tile.load %v0[0, 0] : tensor<16x256xf32>
        %e = math.exp %x : tensor<16x256xf32>
        %sum = tile.reduce <add> %e axis {axis} length %length : tensor<16x256xf32> to {line}
        %all = tile.broadcast %sum : {line} to tensor<16x256xf32>
        %y = arith.divf %e, %all : tensor<16x256xf32>
        tile.store %y, %v1[0, 0] : tensor<16x256xf32>"""
    check(tmp_path, body, [x], np.exp(x) / np.exp(x).sum(axis, keepdims=True), options)


def test_a_vector_and_one_of_its_elements(tmp_path):
    x = draw(300)
    body = """
        %c77 = arith.constant 77 : index
        %x = tile.load %v0[0] : tensor<512xf32>
        %square = arith.mulf %x, %x : tensor<512xf32>
        %one = tensor.extract %square[%c77] : tensor<512xf32>
        %all = tile.broadcast %one : f32 to tensor<512xf32>
        %y = arith.subf %square, %all : tensor<512xf32>
        tile.store %y, %v1[0] : tensor<512xf32>"""
    check(tmp_path, body, [x], x * x - x[77] ** 2)


@pytest.mark.parametrize(("dtype", "name"), [(F16, "f16"), (F32, "f32")])
def test_products_of_computed_operands(tmp_path, dtype, name):
    """Only 20 terms of the first count, and it is both operands of the second."""
    a, b = (np.round(draw(*shape)).astype(dtype) for shape in [(32, 32), (33, 32)])
    narrow, wide = f"tensor<32x32x{name}>", "tensor<32x32xf32>"
    cast = f"arith.truncf %p : {wide} to" if dtype == F16 else "math.round %p :"
    body = f"""
        %c20 = arith.constant 20 : index
        %zeros = arith.constant dense<0.0> : {wide}
        %a = tile.load %v0[0, 0] : {narrow}
        %b = tile.load %v1[1, 0] : {narrow}
        %p = tile.dot %a, %b, %zeros depth %c20 : {narrow}, {narrow} -> {wide}
        %q = {cast} {narrow}
        %r = tile.dot %q, %q, %p : {narrow}, {narrow} -> {wide}
        %y = tile.transpose %r : {wide} to {wide}
        tile.store %y, %v2[0, 0] : {wide}"""
    p = a[:, :20].astype(F32) @ b[1:21].astype(F32)
    check(tmp_path, body, [a, b], (p @ p + p).T)


@pytest.mark.parametrize("steps", [0, 3])
def test_an_operand_that_a_loop_does_not_change(tmp_path, steps):
    """The other operand ends within its view."""
    a, b = (np.round(draw(*shape)).astype(F16) for shape in [(32, 32), (96, 32)])
    narrow, wide = "tensor<32x32xf16>", "tensor<32x32xf32>"
    body = f"""
        %c0 = arith.constant 0 : index
        %c32 = arith.constant 32 : index
        %c70 = arith.constant 70 : index
        %end = arith.constant {32 * steps} : index
        %zeros = arith.constant dense<0.0> : {wide}
        %y = scf.for %k = %c0 to %end step %c32 iter_args(%sums = %zeros) -> {wide} {{
          %a = tile.load %v0[0, 0] : {narrow}
          %twice = arith.addf %a, %a : {narrow}
          %left = arith.subi %c70, %k : index
          %rows = arith.minsi %c32, %left : index
          %b = tile.load %v1[%k, 0] extent [%rows, 32] : {narrow}
          %next = tile.dot %twice, %b, %sums : {narrow}, {narrow} -> {wide}
          scf.yield %next : {wide}
        }}
        tile.store %y, %v2[0, 0] : {wide}"""
    kept = np.where(np.arange(96)[:, None] < min(70, 32 * steps), b, 0).astype(F32)
    check(tmp_path, body, [a, b], 2 * a.astype(F32) @ kept.reshape(3, 32, 32).sum(0))


def test_threads_see_each_others_stores(tmp_path):
    """Each task has memory of its own, and a later store wins."""
    x = draw(3, 32, 32)
    body = """
        %count = arith.constant 1024 : index
        %own = tile.alloc %count : memref<?xf32>
        %rows = tile.view %own offset 0 axes [32 : 32], [32 : 1] : memref<?xf32> -> !tile.view<f32>
        %cols = tile.view %own offset 0 axes [32 : 1], [32 : 32] : memref<?xf32> -> !tile.view<f32>
        %x = tile.load %v0[%task, 0, 0] : tensor<32x32xf32>
        tile.store %x, %rows[0, 0] : tensor<32x32xf32>
        %y = tile.load %cols[0, 0] : tensor<32x32xf32>
        tile.store %y, %v1[%task, 0, 0] : tensor<32x32xf32>
        %ones = arith.constant dense<1.0> : tensor<4x4xf32>
        tile.store %ones, %v1[%task, 21, 9] : tensor<4x4xf32>"""
    y = x.swapaxes(1, 2).copy()
    y[:, 21:25, 9:13] = 1
    check(tmp_path, body, [x], y, tasks=3)


@pytest.mark.parametrize(
    ("size", "dtype", "operation", "message"),
    [
        (24, "f32", "arith.addf %x, %x : {0}", "powers of two, unlike"),
        (24, "f32", "tile.dot %x, %x, %x : {0}, {0} -> {0}", "M, N and K .* powers of two"),
        (16, "f16", "tile.dot %x, %x, %x : {0}, {0} -> {0}", "in numbers of 32 or 64 bits"),
    ],
)
def test_what_a_gpu_refuses(tmp_path, size, dtype, operation, message):
    x, tile = draw(9, 9, dtype=dtype.replace("f", "float")), f"tensor<{size}x{size}x{dtype}>"
    body = f"""
        %x = tile.load %v0[0, 0] : {tile}
        %y = {operation.format(tile)}
        tile.store %y, %v1[0, 0] : {tile}"""
    with pytest.raises(kiln.Error, match=message):
        check(tmp_path, body, [x], x)


@on_both
@pytest.mark.parametrize("shape", [(1, 1), (1, 1024), (2, 16), (16, 64)], ids=str)
def test_scan(tmp_path, options, shape):
    x = draw(*shape).round()
    tile, column = tensor(x), tensor(x[:, :1])
    body = f"""
      %x = tile.load %v0[0, 0] : {tile}
      %scanned, %total = tile.scan <add> %x : {tile} to {column}
      %totals = tile.broadcast %total : {column} to {tile}
      %rest = arith.subf %totals, %scanned : {tile}
      tile.store %rest, %v1[0, 0] : {tile}"""
    check(tmp_path, body, [x], x.sum(1, keepdims=True) - x.cumsum(1), options, 0)


@on_both
def test_scatter_with_a_mask_and_an_extent(tmp_path, options):
    x, places = draw(2, 128), np.random.default_rng(0).permutation(256).reshape(2, 128)
    expected = np.zeros(256, F32)
    expected[places[:, :99]] = np.maximum(x[:, :99], 0)
    body = """
      %zeros = arith.constant dense<0.0> : tensor<2x128xf32>
      tile.store %zeros, %v2[0, 0] : tensor<2x128xf32>
      %c0 = arith.constant 0 : index
      tile.prefetch %b0[%c0] count 256 : memref<2x128xf32>
      %x = tile.load %v0[0, 0] : tensor<2x128xf32>
      %stored = tile.load %v1[0, 0] : tensor<2x128xi64>
      %places = arith.index_cast %stored : tensor<2x128xi64> to tensor<2x128xindex>
      %isKept = arith.cmpf ogt, %x, %zeros : tensor<2x128xf32>
      tile.scatter %x, %b2[%places] extent [2, 99] mask %isKept
          : memref<2x128xf32>, tensor<2x128xf32>"""
    check(tmp_path, body, [x, places], expected.reshape(2, 128), options, 0)


@on_both
def test_a_while_loop_sees_what_it_has_stored(tmp_path, options):
    """Doubles a matrix until its sum reaches 10,000."""
    x = np.abs(draw(4, 64)).round()
    body = """
      %x = tile.load %v0[0, 0] : tensor<4x64xf32>
      tile.store %x, %v1[0, 0] : tensor<4x64xf32>
      %c0 = arith.constant 0 : index
      %limit = arith.constant 1.0e4 : f32
      scf.while : () -> () {
        %now = tile.load %v1[0, 0] : tensor<4x64xf32>
        %rows = tile.reduce <add> %now axis 1 : tensor<4x64xf32> to tensor<4x1xf32>
        %all = tile.reduce <add> %rows axis 0 : tensor<4x1xf32> to tensor<1x1xf32>
        %sum = tensor.extract %all[%c0, %c0] : tensor<1x1xf32>
        %isLow = arith.cmpf olt, %sum, %limit : f32
        scf.condition(%isLow)
      } do {
        %now = tile.load %v1[0, 0] : tensor<4x64xf32>
        %twice = arith.addf %now, %now : tensor<4x64xf32>
        tile.store %twice, %v1[0, 0] : tensor<4x64xf32>
        scf.yield
      }"""
    check(tmp_path, body, [x], x * 2 ** np.ceil(np.log2(1e4 / x.sum())), options, 0)
