"""Seeded random kernels, each of which is also a NumPy program."""

import os

import numpy as np
import pytest
from jit_support import each_device  # noqa: F401
from random_kernels import PROGRAMS, define, draw_arguments, run_in_numpy, write_kernel

import kiln
import kiln.language as tl


@pytest.mark.parametrize("seed", range(int(os.environ.get("KILN_JIT_SEEDS", "20"))))
def test_a_random_kernel(seed):
    source, shape = write_kernel(seed)
    kernel = kiln.jit(define(source, tl))
    x, f, pairs = draw_arguments(seed)
    for a, b in pairs:
        y, expected = np.zeros((2, *shape), np.int32)
        kernel[(PROGRAMS,)](x, f, y, a, b)
        run_in_numpy(source, x, f, expected, a, b)
        np.testing.assert_array_equal(y, expected, source)
