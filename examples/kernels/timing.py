"""Times a part of the tutorial beside NumPy."""

from collections.abc import Callable
from typing import Any

import numpy as np

from kiln.testing import do_bench


def compare(in_kiln: Callable[[], Any], in_numpy: Callable[[], Any]) -> None:
    error = np.abs(in_kiln() - in_numpy()).max()
    ours, theirs = (do_bench(run, return_mode="median") for run in (in_kiln, in_numpy))
    print(f"Kiln {ours:.3f} ms, NumPy {theirs:.3f} ms, greatest difference {error:.1e}")
