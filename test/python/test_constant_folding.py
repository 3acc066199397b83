"""Folds every op on constants, and compares that with running it on the plain path."""

import itertools
import re
import subprocess

import numpy as np
import pytest

import kiln
from scripts.shell import BUILD

TYPES = {
    "f16": np.float16, "f32": np.float32, "f64": np.float64, "i1": np.bool_,
    "i8": np.int8, "i16": np.int16, "i32": np.int32, "i64": np.int64,
    "ui8": np.uint8, "ui16": np.uint16, "ui32": np.uint32, "ui64": np.uint64,
}  # fmt: skip
NAMES = {np.dtype(dtype): name for name, dtype in TYPES.items()}
FLOATS = ["f16", "f32", "f64"]
INTEGERS = ["i8", "i32", "i64", "ui8", "ui64"]
TOLERANCES = {"f16": 2e-3, "f32": 1e-5, "f64": 1e-12}


def spell(shape, element):
    return f"tensor<{'x'.join([*map(str, shape), element])}>"


class Program:
    """Ops whose operands can be written either as arguments or as constants."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.arrays, self.types, self.lines, self.results = {}, {}, [], []

    def operand(self, array):
        name = f"%x{len(self.arrays)}"
        self.arrays[name], self.types[name] = array, spell(array.shape, NAMES[array.dtype])
        return name

    def random(self, element, *shape):
        values = (
            self.rng.standard_normal(shape) if element in FLOATS else self.rng.integers(0, 3, shape)
        )
        return self.operand(values.astype(TYPES[element]))

    def op(self, text, shape, element, signature="({}) -> {}", *, returned=True):
        name = f"%y{len(self.lines)}"
        self.types[name] = spell(shape, element)
        operands = ", ".join(self.types[operand] for operand in re.findall(r"%\w+", text))
        self.lines.append(f"{name} = kiln.{text} : {signature.format(operands, self.types[name])}")
        if returned:
            self.results.append((name, self.lines[-1]))
        return name

    def write(self, path, *, constant):
        arguments, lines = [], []
        for name, array in self.arrays.items():
            if not constant:
                arguments.append(f'{name}: {self.types[name]} {{kiln.name = "{name[1:]}"}}')
                continue
            is_listed = array.dtype == bool or array.size == 0
            text = str(array.tolist()).lower() if is_listed else f'"0x{array.tobytes().hex()}"'
            lines.append(f"{name} = kiln.constant dense<{text}> : {self.types[name]}")
        names = [name for name, _ in self.results]
        types = ", ".join(self.types[name] for name in names)
        body = "\n".join([*lines, *self.lines, f"return {', '.join(names)} : {types}"])
        path.write_text(f"func.func @main({', '.join(arguments)}) -> ({types}) {{\n{body}\n}}")
        return path

    def check(self, folder, tolerance=0.0):
        constants = self.write(folder / "constants.mlir", constant=True)
        folded = folder / "folded.mlir"
        subprocess.run(
            [BUILD / "bin/kiln-opt", constants, "--kiln-fold-constants", "-o", folded], check=True
        )
        assert set(re.findall(r"kiln\.\w+", folded.read_text())) == {"kiln.constant"}
        actual = kiln.compile(folded).run({})
        plain = kiln.compile(self.write(folder / "plain.mlir", constant=False), opt_level=0)
        expected = plain.run({name[1:]: array for name, array in self.arrays.items()})
        for (_, line), got, want in zip(
            self.results, actual.values(), expected.values(), strict=True
        ):
            if tolerance and want.dtype.kind == "f":
                np.testing.assert_allclose(got, want, tolerance, tolerance, err_msg=line)
            else:
                np.testing.assert_array_equal(got, want, err_msg=line, strict=True)


def awkward(element):
    dtype = TYPES[element]
    if element == "i1":
        return np.array([False, True])
    if element in FLOATS:
        return np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0.5, -0.75, 1, 2.5, -3.5, 7, 300], dtype)
    limits = np.iinfo(dtype)
    small = np.array([0, 1, 2, 7, limits.bits - 1, limits.bits, -1, -7]).astype(dtype)
    return np.append(small, np.array([limits.min, limits.max], dtype))


@pytest.mark.parametrize("element", [*FLOATS, *INTEGERS, "i1"])
def test_exact_pointwise_ops(element, tmp_path):
    p, values = Program(), awkward(element)
    a, b, square = p.operand(values[:, None]), p.operand(values), [len(values)] * 2
    binary = (
        []
        if element in FLOATS
        else [f"bitwise {kind}" for kind in ("and", "or", "xor", "shl", "shr")]
    )
    if element != "i1":
        binary += ["add", "sub", "mul", "div", "rem", "max", "min"]
        for name in ("neg", "abs", "relu"):
            p.op(f"{name} {b}", values.shape, element, "{1}")
    for name in binary:
        p.op(f"{name} {a}, {b}", square, element)
    for kind in ("eq", "ne", "lt", "le", "gt", "ge"):
        condition = p.op(f"compare {kind} {a}, {b}", square, "i1")
    p.op(f"select {condition}, {a}, {b}", square, element)
    for target in TYPES:
        p.op(f"cast {b} to {target}", values.shape, target)
    p.check(tmp_path)


def test_16_bit_rounding(tmp_path):
    p = Program()
    halves = np.arange(0, 1 << 16, 37, dtype=np.uint16).view(np.float16)
    p.op(f"cast {p.operand(halves)} to f32", halves.shape, "f32")
    # Every exponent, with fractions that tie in either type.
    fractions = np.uint32([0, 0x1000, 0x3000, 0x3001, 0x8000, 0x18000, 0x7FF000, 0x7FFFFF])
    floats = (np.arange(512, dtype=np.uint32)[:, None] << 23 | fractions).view(np.float32)
    x = p.operand(floats)
    p.op(f"cast {x} to f16", floats.shape, "f16")
    brain = p.op(f"cast {x} to bf16", floats.shape, "bf16", returned=False)
    p.op(f"cast {brain} to f32", floats.shape, "f32")
    p.check(tmp_path)


@pytest.mark.parametrize("element", FLOATS)
def test_functions(element, tmp_path):
    p, values = Program(), awkward(element)
    x = p.operand(values)
    kinds = "floor ceil round sin cos tan asin acos atan sinh cosh asinh acosh atanh expm1 log1p"
    names = ["exp", "log", "sqrt", "erf", "tanh", "sigmoid", "gelu"]
    for name in names + [f"math {kind}" for kind in kinds.split()]:
        p.op(f"{name} {x}", values.shape, element, "{1}")
    p.op(f"gelu {x} {{approximate}}", values.shape, element, "{1}")
    p.op(f"pow {p.operand(values[:, None])}, {x}", [len(values)] * 2, element)
    p.check(tmp_path, TOLERANCES[element])


@pytest.mark.parametrize("element", ["i1", "f16", "f32", "i64"])
def test_moves(element, tmp_path):
    p, arrow = Program(), "{} -> {}"
    x, column = p.random(element, 2, 3, 600), p.random(element, 3, 1)
    ones = p.operand(np.ones((2, 1, 600), TYPES[element]))
    border = "true" if element == "i1" else f"{TYPES[element](5)} : {element}"
    p.op(f"transpose {x} [2, 0, 1]", [600, 2, 3], element)
    p.op(f"transpose {x} [1, 0, 2]", [3, 2, 600], element)
    p.op(f"reshape {x} to [60, 60]", [60, 60], element, arrow)
    p.op(f"broadcast {column} to [2, 3, 5]", [2, 3, 5], element, arrow)
    p.op(
        f"slice {x} offsets [1, 2, 7] sizes [1, 2, 9] strides [1, -2, 5]", [1, 2, 9], element, arrow
    )
    p.op(f"pad {column} low [1, 0] high [2, 3] value({border})", [6, 4], element, arrow)
    p.op(f"concat {ones}, {x}, {ones} axis 1", [2, 5, 600], element)
    p.op(f"gather {x}, {p.operand(np.int32([[-1, 0], [1, -3]]))} axis 1", [2, 2, 2, 600], element)
    p.op("iota [3, 4]", [3, 4], "i64", "{1}")
    p.op("sizes [5, -2]", [2], "i64", "{1}")
    p.check(tmp_path)


@pytest.mark.parametrize("element", ["f32", "i32", "ui8"])
def test_contractions_and_reductions(element, tmp_path):
    p = Program()
    p.op(
        f"matmul {p.random(element, 2, 1, 5, 7)}, {p.random(element, 3, 7, 4)}",
        [2, 3, 5, 4],
        element,
    )
    geometry = "strides [2, 1] dilations [1, 2] pads [0, 2, 1, 1]"
    first, last = p.random(element, 2, 4, 6, 5), p.random(element, 2, 6, 5, 4)
    weight = p.random(element, 6, 2, 3, 2)
    p.op(f"conv {first}, {weight} {geometry} groups 2", [2, 6, 3, 6], element)
    p.op(f"conv {last}, {weight} {geometry} groups 2 channels_last", [2, 3, 6, 6], element)
    for kind in ["sum", "prod", "max", "min"] + ["mean"] * (element in FLOATS):
        p.op(f"pool {kind} {first} window [3, 2] {geometry}", [2, 4, 3, 6], element)
        p.op(f"pool {kind} {last} window [3, 2] {geometry} channels_last", [2, 3, 6, 4], element)
        p.op(f"reduce {kind} {first} axes [0, 2]", [1, 4, 1, 5], element)
    p.check(tmp_path, TOLERANCES["f32"])


def test_norms_and_attention(tmp_path):
    p, shape = Program(), [2, 4, 3, 5]
    q, k, v = (p.random("f32", *sizes) for sizes in (shape, [2, 2, 6, 5], [2, 2, 6, 7]))
    p.op(f"softmax {q} axis 1", shape, "f32", "{1}")
    for norm in ("layer_norm", "rms_norm"):
        p.op(f"{norm} {q} axes [1, 3] epsilon 0.25", shape, "f32", "{1}")
    a, b, c = (p.random("f32", 4) for _ in range(3))
    variance = p.operand(np.float32([1, 2, 3, 4]))
    p.op(
        f"batch_norm {q} scale {a} bias {b} mean {c} variance {variance} epsilon 0.25", shape, "f32"
    )
    visible = np.array([[1, 0, 1, 1, 0, 1], [0] * 6, [0, 1, 1, 0, 1, 1]], bool)
    masks = [
        "",
        *(f"mask {p.operand(m)}" for m in (visible, np.where(visible, 0.5, -np.inf).astype("f"))),
    ]
    for mask, options in itertools.product(masks, ["", "causal zero_rows masked", "zero_rows nan"]):
        p.op(f"attention {q}, {k}, {v} {mask} scale 0.5 {options}", [2, 4, 3, 7], "f32")
    p.check(tmp_path, TOLERANCES["f32"])


@pytest.mark.parametrize("source", ["f32", "i32"])
def test_8_bit_floats(tmp_path, source):
    p = Program()
    x = np.append(awkward(source), np.array([17, 19, 448, 465, -1000], TYPES[source]))
    n = len(x)
    a, b = (
        p.op(f"cast {p.operand(values)} to f8E4M3FN", [n], "f8E4M3FN", returned=False)
        for values in (x, x[::-1].copy())
    )
    for element in ("f16", "f64", "i8", "i1"):
        p.op(f"cast {a} to {element}", [n], element)
    p.op(f"compare lt {a}, {b}", [n], "i1")
    p.check(tmp_path)
