"""Kernels written on tiles, against NumPy: each op, in forms that Kiln's own algorithms avoid."""

import re

import numpy as np
import pytest
from mlir_support import TYPES, compile_text
from toys import ROOT, kiln_cli

import kiln

NAMES = {np.dtype(type): name for name, type in TYPES.items()}
SOFTMAX = ROOT / "examples/tiles/softmax.mlir"


def spell(array):
    return "x".join([*map(str, array.shape), NAMES[array.dtype]])


def check(body, inputs, outputs, tasks=1):
    """Runs `body`, in which a matrix called x is the view %x of the buffer %x_buffer."""
    arrays = inputs | outputs
    ins, outs = (", ".join(f"tensor<{spell(a)}>" for a in d.values()) for d in (inputs, outputs))
    operands, results = (", ".join(f"%{name}" for name in d) for d in (inputs, outputs))
    views = "\n".join(
        f"%{name} = tile.view %{name}_buffer offset 0 axes [{len(a)} : {a.shape[1]}], "
        f"[{a.shape[1]} : 1] : memref<{spell(a)}> -> !tile.view<{NAMES[a.dtype]}>"
        for name, a in arrays.items()
    )
    buffers = ", ".join(f"%{name}_buffer: memref<{spell(a)}>" for name, a in arrays.items())
    constants = "\n".join(f"%c{i} = arith.constant {i} : index" for i in range(41))
    model = compile_text(f"""
    module attributes {{kiln.stage = "tile"}} {{
      func.func @main({", ".join(f"%{n}: tensor<{spell(a)}>" for n, a in inputs.items())})
          -> ({outs}) {{
        %tasks = arith.constant {tasks} : index
        {results} = kiln.launch @kernels::@kernel({operands}) tasks(%tasks) : ({ins}) -> ({outs})
        return {results} : {outs}
      }}
      module @kernels {{
        func.func @kernel({buffers}, %task: index) attributes {{tile.kernel}} {{
          {constants}
          {views}
          {body}
          return
        }}
      }}
    }}""")
    found = model.run({f"input{i}": array for i, array in enumerate(inputs.values())})
    for actual, expected in zip(found.values(), outputs.values(), strict=True):
        np.testing.assert_array_equal(actual, expected)


def whole(*shape, dtype=np.float32, seed=0):
    """Small whole numbers, whose sums and products are exact in any order."""
    return np.random.default_rng([seed, *shape]).integers(-4, 5, shape).astype(dtype)


@pytest.mark.parametrize("shape", [(1, 1), (5, 63), (4, 64), (9, 65), (3, 1000), (0, 7), (2, 0)])
def test_softmax_example(shape):
    x = np.random.default_rng(0).normal(-50, 10, shape).astype(np.float32)
    exps = np.exp(x.astype(np.float64))
    expected = exps / exps.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(kiln.compile(SOFTMAX)(x), expected, rtol=2e-5)


def test_the_command_in_the_example_works(monkeypatch):
    monkeypatch.chdir(ROOT)
    (command,) = re.findall(r"// +build/bin/kiln (.*)", SOFTMAX.read_text())
    assert kiln_cli(*command.split()).stdout


@pytest.mark.parametrize(("rows", "columns"), [(1, 1), (3, 5), (16, 16), (7, 37)])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(
    ("kind", "dtype", "combine"), [("add", np.float32, np.sum), ("minsi", np.int32, np.min)]
)
def test_reduce(rows, columns, axis, kind, dtype, combine):
    x = whole(rows, columns, dtype=dtype) + dtype(5)
    y = combine(x, axis=axis, keepdims=True)
    body = f"""
      %0 = tile.load %x[0, 0] : tensor<{spell(x)}>
      %1 = tile.reduce <{kind}> %0 axis {axis} : tensor<{spell(x)}> to tensor<{spell(y)}>
      tile.store %1, %y[0, 0] : tensor<{spell(y)}>"""
    check(body, {"x": x}, {"y": y})


def test_transposed_tiles_at_the_edges_of_a_view():
    x = whole(37, 19)
    body = """
      %row = arith.muli %task, %c16 : index
      scf.for %column = %c0 to %c19 step %c8 {
        %0 = tile.load %x[%row, %column] : tensor<16x8xf32>
        %1 = tile.transpose %0 : tensor<16x8xf32> to tensor<8x16xf32>
        tile.store %1, %y[%column, %row] : tensor<8x16xf32>
      }"""
    check(body, {"x": x}, {"y": x.T}, tasks=3)


def test_elements_beyond_the_view_or_the_extent_are_zero():
    x, y = whole(3, 20) + 5, np.zeros((4, 40), np.float32)
    y[:3, :18] += x[:, 2:]
    y[:2, :7] += x[:2, :7]
    body = """
      %0 = tile.load %x[0, 2] : tensor<4x40xf32>
      %1 = tile.load %x[0, 0] extent [2, 7] : tensor<4x40xf32>
      %2 = arith.addf %0, %1 : tensor<4x40xf32>
      tile.store %2, %y[0, 0] : tensor<4x40xf32>"""
    check(body, {"x": x}, {"y": y})


@pytest.mark.parametrize(("m", "k", "n"), [(1, 1, 1), (13, 40, 21), (32, 7, 70)])
@pytest.mark.parametrize(("narrow", "wide"), [("f32", "f32"), ("f16", "f32"), ("i32", "i32")])
def test_a_loop_carries_the_sums_of_a_product(m, k, n, narrow, wide):
    a, b = whole(m, k, dtype=TYPES[narrow]), whole(k, n, dtype=TYPES[narrow], seed=1)
    c = whole(m, n, dtype=TYPES[wide], seed=2)
    sums = f"tensor<8x80x{wide}>"
    body = f"""
      %row = arith.muli %task, %c8 : index
      %first = tile.load %c[%row, 0] : {sums}
      %last = scf.for %k = %c0 to %c{k} step %c16 iter_args(%sums = %first) -> {sums} {{
        %0 = tile.load %a[%row, %k] : tensor<8x16x{narrow}>
        %1 = tile.load %b[%k, 0] : tensor<16x80x{narrow}>
        %2 = tile.dot %0, %1, %sums : tensor<8x16x{narrow}>, tensor<16x80x{narrow}> -> {sums}
        scf.yield %2 : {sums}
      }}
      tile.store %last, %y[%row, 0] : {sums}"""
    y = a.astype(c.dtype) @ b.astype(c.dtype) + c
    check(body, {"a": a, "b": b, "c": c}, {"y": y}, tasks=-(-m // 8))


def test_two_products_and_two_results():
    a, b = whole(9, 20), whole(20, 20, seed=1)
    body = """
      %zeros = arith.constant dense<0.0> : tensor<9x20xf32>
      %0 = tile.load %a[0, 0] : tensor<9x20xf32>
      %1 = tile.load %b[0, 0] : tensor<20x20xf32>
      %2 = tile.dot %0, %1, %zeros : tensor<9x20xf32>, tensor<20x20xf32> -> tensor<9x20xf32>
      %3 = arith.maximumf %2, %zeros : tensor<9x20xf32>
      %4 = tile.transpose %1 : tensor<20x20xf32> to tensor<20x20xf32>
      %5 = tile.dot %3, %4, %0 : tensor<9x20xf32>, tensor<20x20xf32> -> tensor<9x20xf32>
      tile.store %2, %y[0, 0] : tensor<9x20xf32>
      tile.store %5, %z[0, 0] : tensor<9x20xf32>"""
    check(body, {"a": a, "b": b}, {"y": a @ b, "z": np.maximum(a @ b, 0) @ b.T + a})


def test_a_loop_swaps_its_tiles():
    a, b = whole(3, 21), whole(3, 21, seed=1)
    y, z = a, b
    for _ in range(5):
        y, z = z, y + z
    body = """
      %0 = tile.load %a[0, 0] : !t
      %1 = tile.load %b[0, 0] : !t
      %2, %3 = scf.for %i = %c0 to %c5 step %c1 iter_args(%p = %0, %q = %1) -> (!t, !t) {
        %sum = arith.addf %p, %q : !t
        scf.yield %q, %sum : !t, !t
      }
      tile.store %2, %y[0, 0] : !t
      tile.store %3, %z[0, 0] : !t""".replace("!t", "tensor<3x21xf32>")
    check(body, {"a": a, "b": b}, {"y": y, "z": z})


def test_a_tile_keeps_its_value_when_its_memory_changes():
    x = whole(20, 20)
    body = """
      %0 = tile.load %x[0, 0] : !t
      tile.store %0, %y[0, 0] : !t
      %1 = tile.load %y[0, 0] : !t
      %2 = tile.transpose %1 : !t to !t
      tile.store %2, %y[0, 0] : !t
      tile.store %1, %z[0, 0] : !t""".replace("!t", "tensor<20x20xf32>")
    check(body, {"x": x}, {"y": x.T, "z": x})


@pytest.mark.parametrize(
    "read",
    [
        "tile.gather %x_buffer[%indices] mask %exists : memref<1x50xf32>, !t",
        """tile.where %exists : tensor<2x19xi1> -> !t {
             %found = tile.gather %x_buffer[%indices] : memref<1x50xf32>, !t
             tile.yield %found : !t
           } else {
             tile.yield %zeros : !t
           }""",
    ],
    ids=["mask", "where"],
)
def test_gather_reads_only_what_exists(read):
    x = whole(1, 50) + 5
    places = np.random.default_rng(0).integers(0, 50, (2, 19))
    places[:, ::3] = 1 << 40
    body = f"""
      %zeros = arith.constant dense<0.0> : !t
      %size = arith.constant dense<50> : tensor<2x19xi64>
      %0 = tile.load %places[0, 0] : tensor<2x19xi64>
      %exists = arith.cmpi slt, %0, %size : tensor<2x19xi64>
      %indices = arith.index_cast %0 : tensor<2x19xi64> to tensor<2x19xindex>
      %1 = {read}
      tile.store %1, %y[0, 0] : !t""".replace("!t", "tensor<2x19xf32>")
    y = np.where(places < 50, x[0, places % 50], 0)
    check(body, {"x": x, "places": places}, {"y": y})


def test_a_branch_gives_a_tile():
    x = whole(2, 21)
    body = """
      %0 = tile.load %x[%task, 0] : !t
      %isFirst = arith.cmpi eq, %task, %c0 : index
      %1 = scf.if %isFirst -> !t {
        scf.yield %0 : !t
      } else {
        %iota = tile.iota axis 1 : tensor<1x21xindex>
        %numbers = arith.index_cast %iota : tensor<1x21xindex> to tensor<1x21xi32>
        %floats = arith.sitofp %numbers : tensor<1x21xi32> to !t
        scf.yield %floats : !t
      }
      tile.store %1, %y[%task, 0] : !t""".replace("!t", "tensor<1x21xf32>")
    check(body, {"x": x}, {"y": np.stack([x[0], np.arange(21, dtype=np.float32)])}, tasks=2)


def test_modes_make_windows_a_matrix():
    x = whole(6, 7)
    y = np.lib.stride_tricks.sliding_window_view(x, (3, 3)).reshape(20, 9)
    body = """
      %windows = tile.view %x_buffer offset 0 axes [4 : 7, 5 : 1], [3 : 7, 3 : 1]
          : memref<6x7xf32> -> !tile.view<f32>
      %0 = tile.load %windows[0, 0] : tensor<20x9xf32>
      tile.store %0, %y[0, 0] : tensor<20x9xf32>"""
    check(body, {"x": x}, {"y": y})
