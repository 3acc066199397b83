"""Part 2: a softmax in which each program has one row, and reads it once."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


@kiln.jit
def softmax_rows(x: Any, y: Any, width: Any, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places = tl.program_id(0) * width + columns
    # Minus infinity changes neither the maximum nor, as a weight of 0, the sum.
    row = tl.load(x + places, mask=columns < width, other=-float("inf"))
    weights = tl.exp(row - tl.max(row))
    tl.store(y + places, weights / tl.sum(weights), mask=columns < width)


def softmax(x: Any, out: Any = None) -> Any:
    x = np.ascontiguousarray(x)
    out = np.empty_like(x) if out is None else out
    rows, width = x.shape
    softmax_rows[(rows,)](x, out, width, BLOCK=kiln.next_power_of_2(width))
    return out


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((1024, 781), np.float32)

    def in_numpy() -> Any:
        weights = np.exp(x - x.max(1, keepdims=True))
        return weights / weights.sum(1, keepdims=True)

    compare(lambda: softmax(x), in_numpy)
