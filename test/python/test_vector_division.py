"""Vectors of integers are divided as floats, which must give the exact quotient."""

import numpy as np
import pytest
from kernels import runnable_targets
from mlir_support import INTEGERS, apply_ops


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("dtype", INTEGERS.values())
def test_quotients_next_to_whole_numbers(dtype, target):
    info, rng = np.iinfo(dtype), np.random.default_rng(0)
    pairs = []
    # Runs of one magnitude, since a vector of 64-bit integers is small only if all its lanes are.
    for limit in sorted({min(info.max, 2**bits - 1) for bits in (7, 16, 31, 32, 64)}):
        for divisor in rng.integers(1, limit, 100, np.uint64, endpoint=True).tolist():
            divisor >>= int(rng.integers(divisor.bit_length()))
            multiple = limit // divisor * divisor
            pairs += [(multiple, divisor), (multiple - 1, divisor), (limit, divisor)]
    if info.min:
        pairs += [(-x - 1, y) for x, y in pairs] + [(x, -y) for x, y in pairs]
    quotients = [abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1) for x, y in pairs]
    x, y = np.array(pairs, dtype).T.copy()
    expected = {"div %x, %y": np.array(quotients, dtype), "rem %x, %y": np.fmod(x, y)}
    for op, found in apply_ops({"x": x, "y": y}, expected, target=target).items():
        np.testing.assert_array_equal(found, expected[op], op)
