"""The functions that CPUs and GPUs share stay within the errors that docs/numerics.md states."""

import math

import numpy as np
import pytest
from mlir_support import compile_text, vector_type

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# Relative, in units of the type's epsilon.
BOUND = 4
UNARY = {
    name: getattr(np, name)
    for family in [
        ["exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "cbrt"],
        ["sin", "cos", "tan", "asin", "acos", "atan"],
        ["sinh", "cosh", "tanh", "asinh", "acosh", "atanh"],
    ]
    for name in family
} | {"erf": np.vectorize(math.erf), "erfc": np.vectorize(math.erfc)}
EXACT = {f"math.{name} %x": lambda x, _, f=f: f(x) for name, f in UNARY.items()} | {
    "math.powf %x, %y": np.power,
    "math.atan2 %x, %y": np.atan2,
    "arith.remf %x, %y": np.fmod,
}


# On a CPU, f32 has polynomials for these, which test_numerics.py covers.
POLYNOMIALS = {f"math.{f} %x" for f in ("exp", "exp2", "log", "log1p", "sin", "cos", "tanh", "erf")}


def sample(dtype, count=2000):
    """Pairs of special values, of any bits, and of the sizes at which functions change form."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    sizes = [0, 0.5, 1, 2, 3, 10, np.pi, info.smallest_subnormal, info.max, np.inf, np.nan]
    special = np.array([sign * size for size in sizes for sign in (1, -1)], dtype)
    parts = [np.reshape(np.meshgrid(special, special), (2, -1))]
    parts.append(np.frombuffer(rng.bytes(2 * count * info.bits // 8), dtype).reshape(2, -1) * 1)
    parts += [rng.uniform(-limit, limit, (2, count)) for limit in (1, 4, 30, 750, 1e5)]
    parts.append([rng.uniform(0.5, 2, count), rng.uniform(-1000, 1000, count)])
    return np.hstack(parts, dtype=dtype)


def evaluate(x, y, **options):
    """Each op of `EXACT`, as a kernel of its own."""
    tensor = vector_type(x)
    element = tensor[len("tensor<?x") : -1]
    kernels = "".join(
        f"""%r{i} = linalg.map ins(%a, %b : {tensor}, {tensor}) outs(%a : {tensor})
            (%x: {element}, %y: {element}, %unused: {element}) {{
              %z = {op} : {element}
              linalg.yield %z : {element}
            }}
        """
        for i, op in enumerate(EXACT)
    )
    types = ", ".join([tensor] * len(EXACT))
    text = f"""func.func @main(%a: {tensor}, %b: {tensor}) -> ({types}) {{
        {kernels} return {", ".join(f"%r{i}" for i in range(len(EXACT)))} : {types}
    }}"""
    model = compile_text(text, **options)
    return dict(zip(EXACT, model.run({"input0": x, "input1": y}).values(), strict=True))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_errors(device, dtype):
    x, y = sample(dtype)
    info = np.finfo(dtype)
    # A GPU's plain path has no polynomials, and a CPU's calls libm.
    options = {"target": "sm_80", "opt_level": 0} if device == "emulator" else {}
    for op, actual in evaluate(x, y, device=device, **options).items():
        if (device, dtype) == ("cpu", np.float32) and op in POLYNOMIALS:
            continue
        exact = EXACT[op](x.astype(np.float64), y.astype(np.float64)).astype(dtype)
        bound = 0 if "remf" in op else BOUND
        np.testing.assert_allclose(
            actual, exact, bound * info.eps, bound * info.smallest_subnormal, err_msg=op
        )
        is_zero = (exact == 0) & (actual == 0)
        np.testing.assert_array_equal(np.signbit(actual[is_zero]), np.signbit(exact[is_zero]), op)
