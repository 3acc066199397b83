"""Part 6: a product with weights of -1, 0 and 1, which stay two bits each in memory."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


def pack(weights: Any) -> Any:
    """A byte holds one weight from each quarter of a column, so a shift unpacks a whole tile."""
    k, n = weights.shape
    digits = np.pad(weights + 1, [(0, -k % 4), (0, 0)]).astype(np.uint8).reshape(4, -1, n)
    return digits[0] | digits[1] << 2 | digits[2] << 4 | digits[3] << 6


@kiln.jit
def multiply_ternary(
    x: Any,
    packed: Any,
    y: Any,
    m: Any,
    n: Any,
    k: Any,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    quarter = tl.cdiv(k, 4)
    sums = tl.zeros((BM, BN), tl.float32)
    for done in range(0, quarter, BK):
        depth = done + tl.arange(0, BK)
        bytes = tl.load(
            packed + depth[:, None] * n + columns, (depth[:, None] < quarter) & (columns < n)
        )
        # This loop is unrolled, and `part` is a constant in each copy.
        for part in tl.static_range(4):
            terms = part * quarter + depth[None, :]
            exists = (rows < m) & (depth[None, :] < quarter) & (terms < k)
            inputs = tl.load(x + rows * k + terms, exists)
            weights = ((bytes >> 2 * part) & 3).to(inputs.dtype) - 1
            sums = tl.dot(inputs, weights, sums)
    tl.store(y + rows * n + columns, sums, (rows < m) & (columns < n))


def ternary_matmul(x: Any, packed: Any, out: Any = None) -> Any:
    x, packed = map(np.ascontiguousarray, (x, packed))
    (m, k), n = x.shape, packed.shape[1]
    out = np.empty((m, n), x.dtype) if out is None else out
    grid = kiln.cdiv(m, 64), kiln.cdiv(n, 64)
    multiply_ternary[grid](x, packed, out, m, n, k, BM=64, BN=64, BK=64)
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, weights = rng.standard_normal((16, 2048), np.float32), rng.integers(-1, 2, (2048, 2048))
    packed, floats = pack(weights), weights.astype(np.float32)
    compare(lambda: ternary_matmul(x, packed), lambda: x @ floats)
