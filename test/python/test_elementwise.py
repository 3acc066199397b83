"""Every elementwise op and cast, on every element type, against NumPy."""

import math
import platform

import ml_dtypes
import numpy as np
import pytest
from mlir_support import FLOATS, INTEGERS, TYPES, apply_ops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

BUILDS = {"plain": {"opt_level": 0}, "optimised": {}}
if platform.machine() == "x86_64":
    # No FMA, no f16 conversions and no masked loads.
    BUILDS["baseline"] = {"target": "x86-64"}
builds = pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)

COMPARISONS = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
erf = np.vectorize(math.erf)


def special_values(name):
    type = TYPES[name]
    if name == "i1":
        return np.array([False, True])
    if name in INTEGERS:
        info = np.iinfo(type)
        edges = [info.min, info.min + 1, info.max - 1, info.max, info.bits - 1, info.bits]
        return (
            np.array([0, 1, 2, 3, 7, 100, -1, -2, -7, *edges], object)
            .clip(info.min, info.max)
            .astype(type)
        )
    info = ml_dtypes.finfo(type)
    edges = [float(edge) for edge in (info.max, info.smallest_normal, info.smallest_subnormal)]
    values = np.array([0, 1e-3, 0.5, 1, 1.5, 2.5, 3, 20, 100, math.inf, *edges])
    return np.concatenate([values, -values, [math.nan]]).astype(type)


def random_values(name, count, seed):
    rng = np.random.default_rng(seed)
    if name in INTEGERS:
        info = np.iinfo(TYPES[name])
        return rng.integers(info.min, info.max, count, TYPES[name], endpoint=True)
    values = rng.normal(0, 3, count)
    return values > 0 if name == "i1" else values.astype(TYPES[name])


def operand_pairs(name):
    """All pairs of special values, then random ones, to a length that no vector divides."""
    grids = np.meshgrid(special_values(name), special_values(name))
    count = 101 - grids[0].size % 2
    return [
        np.concatenate([grid.ravel(), random_values(name, count, seed)])
        for seed, grid in enumerate(grids)
    ]


def check_exact(inputs, expected, options):
    for op, actual in apply_ops(inputs, expected, **options).items():
        assert actual.dtype == expected[op].dtype, op
        type = np.float64 if actual.dtype in FLOATS.values() else actual.dtype
        np.testing.assert_array_equal(actual.astype(type), expected[op].astype(type), err_msg=op)


def ordering_cases(x, y, chosen):
    cases = {f"compare {kind} %x, %y": compare(x, y) for kind, compare in COMPARISONS.items()}
    return cases | {"select %chosen, %x, %y": np.where(chosen, x, y)}


@builds
@pytest.mark.parametrize("name", FLOATS)
def test_correctly_rounded_float_ops(name, options):
    x, y = operand_pairs(name)
    chosen = random_values("i1", x.size, seed=2)
    a, b = x.astype(np.float64), y.astype(np.float64)
    exact = {
        "neg %x": -a,
        "abs %x": abs(a),
        "relu %x": np.maximum(a, 0),
        "sqrt %x": np.sqrt(a),
        "math floor %x": np.floor(a),
        "math ceil %x": np.ceil(a),
        "math round %x": np.rint(a),
        "add %x, %y": a + b,
        "sub %x, %y": a - b,
        "mul %x, %y": a * b,
        "div %x, %y": a / b,
        "rem %x, %y": np.fmod(a, b),
        "max %x, %y": np.maximum(a, b),
        "min %x, %y": np.minimum(a, b),
    }
    expected = {op: result.astype(x.dtype) for op, result in exact.items()}
    inputs = {"x": x, "y": y, "chosen": chosen}
    check_exact(inputs, expected | ordering_cases(x, y, chosen), options)


@builds
@pytest.mark.parametrize("name", FLOATS)
def test_transcendental_functions(name, options):
    x, y = operand_pairs(name)
    a, b = x.astype(np.float64), y.astype(np.float64)
    cubic = math.sqrt(2 / math.pi) * (a + 0.044715 * a**3)
    exact = {
        "exp %x": np.exp(a),
        "log %x": np.log(a),
        "erf %x": erf(a),
        "tanh %x": np.tanh(a),
        "sigmoid %x": 1 / (1 + np.exp(-a)),
        "gelu %x": a / 2 * (1 + erf(a / math.sqrt(2))),
        "gelu %x {approximate}": a / 2 * (1 + np.tanh(cubic)),
        "pow %x, %y": a**b,
    }
    circular = ["sin", "cos", "tan", "asin", "acos", "atan"]
    for kind in [*circular, "sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log1p"]:
        exact[f"math {kind} %x"] = getattr(np, kind)(a)
    expected = {op: result.astype(x.dtype) for op, result in exact.items()}

    # 16-bit floats are computed in f32, and then rounded once.
    computed = np.finfo(np.float64 if name == "f64" else np.float32)
    stored = ml_dtypes.finfo(x.dtype)
    rtol = max(5 * float(computed.eps), float(stored.eps))
    tiny = max(2 * float(computed.smallest_normal), float(stored.smallest_subnormal))
    for op, actual in apply_ops({"x": x, "y": y}, expected, **options).items():
        # GELU's 1 + erf cancels below 0, which leaves the absolute error of erf.
        atol = 16 * float(computed.eps) if op.startswith("gelu") else tiny
        np.testing.assert_allclose(
            actual.astype(np.float64), expected[op].astype(np.float64), rtol, atol, err_msg=op
        )


def wrap(values, type):
    return np.array([int(value) % 2**64 for value in values], np.uint64).astype(type)


def quotient(a, b):
    return 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


@builds
@pytest.mark.parametrize("name", INTEGERS)
def test_integer_ops(name, options):
    x, y = operand_pairs(name)
    chosen = random_values("i1", x.size, seed=2)
    bits = np.iinfo(x.dtype).bits
    meanings = {
        "neg %x": lambda a, b: -a,
        "abs %x": lambda a, b: abs(a),
        "relu %x": lambda a, b: max(a, 0),
        "add %x, %y": lambda a, b: a + b,
        "sub %x, %y": lambda a, b: a - b,
        "mul %x, %y": lambda a, b: a * b,
        "div %x, %y": quotient,
        "rem %x, %y": lambda a, b: a - quotient(a, b) * b if b else 0,
        "max %x, %y": max,
        "min %x, %y": min,
        "bitwise and %x, %y": lambda a, b: a & b,
        "bitwise or %x, %y": lambda a, b: a | b,
        "bitwise xor %x, %y": lambda a, b: a ^ b,
        "bitwise shl %x, %y": lambda a, b: a << min(b % 2**bits, bits),
        "bitwise shr %x, %y": lambda a, b: a >> min(b % 2**bits, bits),
    }
    expected = {op: wrap(map(f, x.tolist(), y.tolist()), x.dtype) for op, f in meanings.items()}
    inputs = {"x": x, "y": y, "chosen": chosen}
    check_exact(inputs, expected | ordering_cases(x, y, chosen), options)


@builds
def test_boolean_ops(options):
    x, y = operand_pairs("i1")
    chosen = random_values("i1", x.size, seed=2)
    expected = {
        "bitwise and %x, %y": x & y,
        "bitwise or %x, %y": x | y,
        "bitwise xor %x, %y": x ^ y,
        "bitwise shl %x, %y": x & ~y,
        "bitwise shr %x, %y": x & ~y,
    }
    inputs = {"x": x, "y": y, "chosen": chosen}
    check_exact(inputs, expected | ordering_cases(x, y, chosen), options)


def round_to_bf16(values):
    """Rounds once, where ml_dtypes rounds to f32 first."""
    exponents = np.maximum(np.frexp(values)[1], -125) - 8
    return np.ldexp(np.rint(np.ldexp(values, -exponents)), exponents).astype(ml_dtypes.bfloat16)


def cast(x, source, target):
    if source in FLOATS and target in INTEGERS:
        info = np.iinfo(TYPES[target])
        values = np.nan_to_num(x.astype(np.float64)).tolist()
        return np.array([min(max(int(v), info.min), info.max) for v in values], TYPES[target])
    if source in FLOATS and target == "bf16":
        return round_to_bf16(x.astype(np.float64))
    if target == "bf16":
        return x.astype(np.float32).astype(TYPES[target])
    return (x.astype(np.float64) if source in FLOATS else x).astype(TYPES[target])


def cast_inputs(name):
    if name in ("f16", "bf16"):
        return np.arange(1, 2**16, dtype=np.uint16).view(TYPES[name])
    values = [special_values(name), random_values(name, 100, seed=0)]
    if name in FLOATS:
        # The limits of the integers, and the ties of f16 and bf16, each with its neighbours.
        ties = [1 + 2**-11, 1 + 3 * 2**-11, 1 + 2**-8, 1 + 3 * 2**-8, 65520, 2**-25, 3 * 2**-25]
        edges = np.array([2.0**n for n in (-14, 7, 8, 15, 16, 31, 32, 63, 64)] + ties, TYPES[name])
        for edge in (edges, -edges):
            values += [edge, np.nextafter(edge, 0), np.nextafter(edge, 2 * edge)]
    return np.concatenate(values)


@builds
@pytest.mark.parametrize("source", TYPES)
def test_casts(source, options):
    x = cast_inputs(source)
    check_exact({"x": x}, {f"cast %x to {to}": cast(x, source, to) for to in TYPES}, options)
