"""Quantised contractions against NumPy: bit for bit, over the whole range of each type."""

import itertools
import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from kernels import Program, runnable_targets
from test_convolution import geometry, windows

import kiln

KILN = Path(__file__).parents[2] / "build/bin/kiln"
TARGETS = list(dict.fromkeys([*runnable_targets(), "native"]))
# The element type and the range of each kind of operand.
KINDS = {
    "u8": (np.uint8, 0, 255),
    "s8": (np.int8, -128, 127),
    "s16": (np.int16, -32768, 32767),
    "u4": (np.uint8, 0, 15),
    "s4": (np.int8, -8, 7),
    "u2": (np.uint8, 0, 3),
    "s2": (np.int8, -2, 1),
    "sign": (np.bool_, 0, 1),
}
SIZES = [(1, 1, 2), (1, 133, 67), (7, 3, 9), (13, 259, 33), (2, 64, 16), (31, 38, 50)]


def draw(p, kind, *shape):
    """Uniform values, but for a first row or column at each end of the range."""
    dtype, low, high = KINDS[kind]
    data = p.rng.integers(low, high + 1, shape)
    data[0], data[-1] = high, low
    return data.astype(dtype)


def draw_weights(p, kind, depth, columns):
    return np.ascontiguousarray(draw(p, kind, columns, depth).T)


def numbers(data):
    return np.where(data, 1, -1) if data.dtype == bool else data.astype(np.int64)


def constant(p, data):
    if data.dtype != bool:
        return p.constant(data)
    ones, half = p.constant(data.astype(np.int8)), p.constant(np.int8(0))
    return p.op("compare gt {0}, {1}", [ones, half], data)


def matmul(p, x, w, dynamic=(), schedule=None):
    y = (numbers(x.data) @ numbers(w.data)).astype(np.int32)
    text = "quantized_matmul {0}, {1}"
    if schedule:
        text += f" {{{{kiln.schedule = #kiln.schedule<contraction, {schedule}>}}}}"
    return p.op(text, [x, w], y, dynamic)


def schedules(model):
    return [k.schedule for k in model.kernels if "matmul" in k.name or "conv" in k.name]


def every_kind(sizes):
    p = Program()
    weights = [kind for kind in KINDS if kind != "sign"]
    pairs = [*itertools.product(["u8", "s8", "s16"], weights), ("sign", "sign")]
    for index, (lhs, rhs) in enumerate(pairs):
        for m, k, n in sizes(index):
            # A column more keeps each kind from sharing its kernel with the one before.
            x, w = draw(p, lhs, m, k), draw_weights(p, rhs, k, n + index)
            p.output(matmul(p, p.input(x), constant(p, w)), f"{lhs} {rhs} {m}x{k}x{n + index}")
    return p


def two_sizes(index):
    return SIZES[index % 3 :: 3]


@pytest.mark.parametrize("target", TARGETS)
def test_every_pair_of_types(tmp_path, target):
    model = every_kind(two_sizes).run(tmp_path, target=target)
    assert all("instruction" in schedule for schedule in schedules(model))


def test_the_plain_path_agrees(tmp_path):
    every_kind(lambda index: [(3, 37, 5)]).run(tmp_path, opt_level=0)


@pytest.mark.parametrize(("kind", "bits"), [("s8", 8), ("u4", 4), ("s2", 2), ("sign", 1)])
def test_weights_stay_packed(tmp_path, kind, bits):
    p = Program()
    x = p.input(draw(p, "sign" if kind == "sign" else "s8", 1, 1024))
    p.output(matmul(p, x, constant(p, draw_weights(p, kind, 1024, 1024))), kind)
    p.run(tmp_path).save(tmp_path / "m.kiln")
    assert (tmp_path / "m.kiln").stat().st_size < bits * 1024 * 1024 / 8 + 50_000


def bell_shaped(p, deviation, *shape):
    return np.clip(p.rng.normal(0, deviation, shape).round(), -128, 127).astype(np.int8)


@pytest.mark.skipif("avx2" not in TARGETS, reason="needs AVX2")
@pytest.mark.parametrize("depth", [4, 8, 16])
def test_bytes_never_saturate(tmp_path, depth):
    """vpmaddubsw clips at 16 bits, which the largest inputs reach with any of these weights."""
    p = Program()
    schedule = "tile = [2, 16], task = [4, 32], pack = true, instruction = dot4, bits = 8"
    for lhs in ["u8", "s8"]:
        x = p.input(draw(p, lhs, 5, 70))
        for w in [draw_weights(p, "s8", 70, 43), bell_shaped(p, 40, 70, 43)]:
            p.output(matmul(p, x, p.constant(w), (), f"{schedule}, depth = {depth}"), lhs)
    p.run(tmp_path, target="avx2")


def grouped(p, lhs, rhs, rows, groups, size, columns, has, dynamic=()):
    """`has` names the parameters: `a` and `b` for the two scales, `z` for the zero point."""
    x = draw(p, lhs, rows, groups, size)
    w = draw_weights(p, rhs, groups * size, columns).reshape(groups, size, columns)
    operands, text = [p.input(x, dynamic)], "grouped_matmul {0}"
    left, right = x.astype(np.float64), w.astype(np.float64)

    def add(word, value):
        operands.append(value)
        return f"{word} {{{len(operands) - 1}}}"

    if "a" in has:
        text += add(" scale", p.input(p.random(rows, groups, 1), dynamic))
        left *= operands[-1].data
    text += add(",", p.constant(w))
    scale = p.random(groups, 1, columns, dtype=np.float16 if size % 32 == 0 else np.float32)
    if "b" in has:
        text += add(" scale", p.constant(scale))
    if "z" in has:
        text += add(" zero", p.constant(draw(p, rhs, groups, 1, columns)))
        right -= operands[-1].data
    y = np.tensordot(left, right * scale if "b" in has else right).astype(np.float32)
    p.output(p.op(text, operands, y, dynamic), f"{lhs} {rhs} {rows}x{groups}x{size} {has}")


def every_grouping(rows=None):
    p = Program()
    shapes = itertools.cycle([(1, 5, 32), (9, 3, 128), (6, 1, 20), (13, 4, 16), (2, 7, 3)])
    parameters = itertools.cycle(["ab", "abz", "a", "bz"])
    for index, (lhs, rhs) in enumerate(
        itertools.product(["s8", "u8", "s16"], ["s4", "u4", "s8", "u8", "s2", "u2", "s4"])
    ):
        usual, groups, size = next(shapes)
        grouped(p, lhs, rhs, rows or usual, groups, size, 11 + index, next(parameters))
    return p


@pytest.mark.parametrize("target", TARGETS)
def test_groups(tmp_path, target):
    model = every_grouping().run(tmp_path, 2e-6, target=target)
    assert all("instruction" in schedule for schedule in schedules(model))


def test_groups_on_the_plain_path(tmp_path):
    every_grouping().run(tmp_path, 2e-6, opt_level=0)


def any_rows(rows):
    p, fixed = Program(rows), Program()
    for lhs, rhs in [("u8", "s8"), ("s16", "s8"), ("s8", "s2"), ("sign", "sign")]:
        x = draw(p, lhs, rows + 2, 100)[1:-1]
        w = constant(p, draw_weights(fixed, rhs, 100, 41))
        p.output(matmul(p, p.input(x, {0}), w, {0}), rhs)
    x, scale = draw(p, "s8", rows + 2, 3, 32)[1:-1], p.random(rows, 3, 1)
    w = draw_weights(fixed, "s4", 96, 41).reshape(3, 32, 41)
    y = np.tensordot(x * scale.astype(np.float64), w).astype(np.float32)
    operands = [p.input(x, {0}), p.input(scale, {0}), p.constant(w)]
    p.output(p.op("grouped_matmul {0} scale {1}, {2}", operands, y, {0}), "grouped")
    return p


@pytest.mark.parametrize("target", TARGETS[-2:])
def test_one_build_serves_any_number_of_rows(tmp_path, target):
    model = any_rows(1).compile(tmp_path, target=target, threads=2)
    for rows in [*range(20), 61, 3001]:
        any_rows(rows).check(model, 2e-6)


def conv(p, x, w, border, groups=1, dynamic=(), schedule=None, **options):
    """`x` is channels-last."""
    lists, text = geometry(2, **options)
    view = windows(np.moveaxis(numbers(x.data), -1, 1), w.data.shape[2:], *lists, border)
    parts = zip(np.split(view, groups, 1), np.split(numbers(w.data), groups), strict=True)
    y = np.concatenate([np.tensordot(v, f, ([1, 4, 5], [1, 2, 3])) for v, f in parts], -1)
    text = f"quantized_conv {{0}}, {{1}} {text} groups {groups} border {border} channels_last"
    if schedule:
        text += f" {{{{kiln.schedule = #kiln.schedule<{schedule}>}}}}"
    return p.op(text, [x, w], y.astype(np.int32), dynamic)


def convolutions():
    p = Program()
    for lhs, rhs, channels, filters, window, groups, options in [
        ("u8", "s8", 3, 20, 7, 1, {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        ("s8", "s8", 37, 17, 3, 1, {"pads": [1, 1, 1, 1]}),
        ("u8", "u8", 64, 40, 1, 1, {"strides": [2, 1]}),
        ("u8", "s4", 10, 18, 2, 2, {"dilations": [2, 3], "pads": [0, 2, 1, 0]}),
        ("s16", "s8", 5, 9, 3, 1, {}),
        ("u8", "s8", 19, 19, 3, 19, {"pads": [1, 1, 1, 1]}),
    ]:
        x = p.input(draw(p, lhs, 3, 9, 11, channels))
        w = p.constant(draw(p, rhs, filters, channels // groups, window, window))
        p.output(conv(p, x, w, 117, groups, **options), f"{lhs} {rhs} {channels} {options}")
    return p


@pytest.mark.parametrize("target", TARGETS)
def test_convolutions(tmp_path, target):
    convolutions().run(tmp_path, target=target)


@pytest.mark.parametrize("target", TARGETS)
def test_results_are_requantised_in_the_same_kernel(tmp_path, target):
    p = Program()
    for columns in [5, 16, 43, 64]:
        y = matmul(p, p.input(draw(p, "u8", 13, 24)), p.constant(draw(p, "s8", 24, columns)))
        y = p.op("cast {0} to f32", [y], y.data.astype(np.float32))
        operands = [y, p.constant(np.float32(512)), p.constant(np.uint8(100))]
        expected = np.clip(np.rint(y.data / 512) + 100, 0, 255).astype(np.uint8)
        p.output(p.op("quantize {0} scale {1} zero {2} to ui8", operands, expected), f"{columns}")
    assert len(p.run(tmp_path, target=target).kernels) == 4


def winograd(strategy, height, width, dynamic=()):
    p, fixed = Program(height), Program()
    schedule = f"{strategy}, tile = [3, 8], task = [6, 16], pack = true, instruction = dot2"
    for lhs, channels in [("u8", 38), ("s8", 2), ("u8", 112)]:
        x = draw(p, lhs, 4, height, width, channels)
        x[1] = np.where(p.rng.random(x[1].shape) < 0.5, x[0], x[-1])
        w = p.constant(draw(fixed, "s8", 21, channels, 3, 3))
        y = conv(p, p.input(x, dynamic), w, 5, 1, dynamic, schedule, pads=[1, 1, 1, 1])
        p.output(y, f"{lhs} {channels}")
    return p


@pytest.mark.parametrize("target", TARGETS[:2])
@pytest.mark.parametrize("strategy", ["winograd2", "winograd4"])
def test_winograd_is_exact(tmp_path, strategy, target):
    model = winograd(strategy, 1, 1, {1, 2}).compile(tmp_path, target=target)
    assert all(strategy in schedule for schedule in schedules(model))
    for height, width in [(1, 1), (4, 4), (7, 13), (18, 5)]:
        winograd(strategy, height, width, {1, 2}).check(model)


def test_winograd_is_passed_over_where_its_sums_would_wrap(tmp_path):
    p = Program()
    x, w = p.input(draw(p, "u8", 2, 16, 16, 128)), p.constant(draw(p, "s8", 64, 128, 3, 3))
    p.output(conv(p, x, w, 0, pads=[1, 1, 1, 1]), "y")
    assert "winograd4" not in schedules(p.run(tmp_path))[0]


def test_weights_that_are_inputs_or_batched(tmp_path):
    p = Program()
    x = p.input(draw(p, "u8", 3, 10, 37))
    for make in [p.input, p.constant]:
        p.output(matmul(p, x, make(draw(p, "s8", 3, 37, 21))), "batched")
    p.output(matmul(p, p.input(draw(p, "sign", 4, 50)), p.input(draw(p, "sign", 50, 9))), "signs")
    p.run(tmp_path)


@pytest.mark.parametrize("target", TARGETS)
def test_bytes_that_are_inputs_multiply_in_pairs(tmp_path, target):
    p = Program()
    shapes = [((), 16, 8, 5), ((), 37, 1032, 133), ((3,), 50, 64, 49), ((), 130, 4104, 24)]
    pairs = itertools.product(["u8", "s8"], repeat=2)
    for (lhs, rhs), (batch, m, k, n) in zip(pairs, shapes, strict=True):
        x, w = draw(p, lhs, *batch, m, k), draw(p, rhs, *batch, k, n)
        p.output(matmul(p, p.input(x), p.input(w)), f"{lhs} {rhs}")
    x, w = draw(p, "u8", 21, 40), draw_weights(p, "s8", 40, 35)
    p.output(matmul(p, p.input(x, {0}), p.input(w), {0}), "dynamic")
    x, w = draw(p, "s8", 21, 37), draw_weights(p, "u8", 37, 35)
    p.output(matmul(p, p.input(x, {0, 1}), p.input(w, {0, 1}), {0, 1}), "an odd, dynamic depth")
    model = p.run(tmp_path, target=target)
    assert sum("dot2" in schedule for schedule in schedules(model)) >= len(p.outputs)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["u8", "s8", "s16"])
def test_quantize_rounds_ties_to_even_and_saturates(tmp_path, target, kind):
    dtype, low, high = KINDS[kind]
    p = Program()
    x = np.array([*np.arange(-300, 300, 0.25), 1e9, -1e9, np.inf, -np.inf], np.float32)
    scale, zero = p.constant(np.float32(0.5)), p.constant(dtype(7))
    expected = np.clip(np.rint(x / 0.5) + 7, low, high).astype(dtype)
    text = f"quantize {{0}} scale {{1}} zero {{2}} to {zero.type[7:-1]}"
    q = p.op(text, [p.input(x), scale, zero], expected)
    p.output(q, "quantised")
    real = (expected.astype(np.float32) - 7) / 2
    p.output(p.op("dequantize {0} scale {1} zero {2}", [q, scale, zero], real), "real")
    # Fused, the two stay in floats.
    q = p.op(text, [p.input(x), scale, zero], expected)
    other = p.constant(dtype(9))
    p.output(p.op("dequantize {0} scale {1} zero {2}", [q, scale, other], real - 1), "fused")
    p.run(tmp_path, 0, target=target)


@pytest.mark.parametrize(
    ("rhs", "schedule", "message"),
    [
        ("s8", "instruction = dot2, bits = 4, depth = 4", "the weights need 8 bits"),
        ("s4", "instruction = dot4, bits = 4, depth = 64", "could overflow"),
        ("s4", "instruction = dot4, bits = 4, depth = 4", "multiple of what one vector"),
        ("s8", "instruction = popcount, bits = 1, depth = 32", "needs booleans"),
        ("s8", "instruction = mma", "`instruction` must be `fma`, `dot2`"),
    ],
)
def test_a_schedule_that_would_give_wrong_sums_is_refused(tmp_path, rhs, schedule, message):
    p = Program()
    x, w = p.input(draw(p, "u8", 4, 64)), p.constant(draw(p, rhs, 64, 8))
    p.output(matmul(p, x, w, (), f"tile = [1, 8], task = [4, 8], pack = true, {schedule}"), "y")
    with pytest.raises(kiln.Error, match=re.escape(message)):
        p.compile(tmp_path, target="avx2")


INTRINSIC = re.compile(
    r'%(\w+) = llvm.call_intrinsic "llvm.x86.avx512.(\w+)[.\w]*"\((.*?)\) : '
    r"\(.*vector<(\d+)xi(\d+)>\) -> vector<(\d+)x(i\d+)>.*"
)
ORDERING = re.compile(r'%(\w+) = llvm.inline_asm .*"=v,0" (%[\w#]+) : \((.*?)\) ->.*')


def spell_out(match):
    """One of AVX-512's or VNNI's multiplies in plain vector ops, as Intel's manual defines it."""
    result, name, operands, count, bits, lanes, element = match.groups()
    *total, lhs, rhs = operands.split(", ")
    v, terms = f"%spelled{result}_", int(count) // int(lanes)
    narrow, wide, sums = f"vector<{count}xi{bits}>", f"vector<{count}xi32>", f"vector<{lanes}xi32>"
    extend = "extui" if name in ["vpdpbusd", "pmaddubs"] else "extsi"
    lines = [
        f"{v}a = arith.{extend} {lhs} : {narrow} to {wide}",
        f"{v}b = arith.extsi {rhs} : {narrow} to {wide}",
        f"{v}p = arith.muli {v}a, {v}b : {wide}",
        f"{v}0 = arith.constant dense<0> : {sums}",
    ]
    for i in range(terms):
        picks = list(range(i, int(count), terms))
        lines.append(f"{v}t{i} = vector.shuffle {v}p, {v}p {picks} : {wide}, {wide}")
        lines.append(f"{v}{i + 1} = arith.addi {v}{i}, {v}t{i} : {sums}")
    if element == "i32":
        lines.append(f"%{result} = arith.addi {v}{terms}, {(total or [v + '0'])[0]} : {sums}")
    else:
        lines += [
            f"{v}high = arith.constant dense<32767> : {sums}",
            f"{v}low = arith.constant dense<-32768> : {sums}",
            f"{v}min = arith.minsi {v}{terms}, {v}high : {sums}",
            f"{v}max = arith.maxsi {v}min, {v}low : {sums}",
            f"%{result} = arith.trunci {v}max : {sums} to vector<{lanes}xi16>",
        ]
    return "\n".join(lines)


@pytest.mark.skipif(platform.machine() != "x86_64" or "avx2" not in TARGETS, reason="needs AVX2")
@pytest.mark.parametrize(
    ("cpu", "mnemonic"),
    [("alderlake", "vpdpbusd"), ("cascadelake", "vpdpbusd"), ("skylake-avx512", "vpmaddubsw")],
)
def test_the_loops_for_other_x86_cpus(tmp_path, cpu, mnemonic):
    """They run here with AVX2, once their own instructions are spelled out."""
    source, loops = tmp_path / "m.mlir", tmp_path / "loops.mlir"
    for p in [every_kind(lambda index: [(2, 37, 3)]), every_grouping(rows=2)]:
        source.write_text(p.text())
        command = [KILN, "compile", source, "--target", cpu, "-o"]
        subprocess.run([*command, loops, "--stop-after", "loops"], check=True)
        text, count = INTRINSIC.subn(spell_out, loops.read_text())
        assert count
        text = ORDERING.sub(r"%\1 = arith.ori \2, \2 : \3", text)
        loops.write_text(text.replace(f'kiln.target = "{cpu}"', 'kiln.target = "avx2"'))
        p.check(kiln.compile(loops), 2e-6)
    subprocess.run([*command, tmp_path / "m.s", "--emit", "asm"], check=True)
    assert mnemonic in (tmp_path / "m.s").read_text()
