"""Part 3: a matrix product for any sizes and strides, whose tile is chosen by timing."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


@kiln.autotune(
    [
        kiln.Config({"BM": 64, "BN": 64, "BK": 32}),
        kiln.Config({"BM": 128, "BN": 64, "BK": 64}),
        kiln.Config({"BM": 128, "BN": 128, "BK": 64}, num_warps=8),
    ],
    key=["m", "n", "k"],
)
@kiln.jit
def multiply(
    a: Any,
    b: Any,
    c: Any,
    m: Any,
    n: Any,
    k: Any,
    a_strides: Any,
    b_strides: Any,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
) -> None:
    # Programs that follow each other share their columns of `b`, which a cache then still holds.
    rows = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    columns = tl.program_id(1) * BN + tl.arange(0, BN)[None, :]
    depth = tl.arange(0, BK)
    a += rows * a_strides[0] + depth[None, :] * a_strides[1]
    b += depth[:, None] * b_strides[0] + columns * b_strides[1]
    sums = tl.zeros((BM, BN), tl.float32)
    for done in range(0, k, BK):
        lhs = tl.load(a, mask=(rows < m) & (depth[None, :] < k - done))
        rhs = tl.load(b, mask=(depth[:, None] < k - done) & (columns < n))
        sums = tl.dot(lhs, rhs, sums)
        a += BK * a_strides[1]
        b += BK * b_strides[0]
    tl.store(c + rows * n + columns, sums, mask=(rows < m) & (columns < n))


def matmul(a: Any, b: Any, out: Any = None) -> Any:
    (m, k), (_, n) = a.shape, b.shape
    out = np.empty((m, n), a.dtype) if out is None else out
    strides = [tuple(step // x.itemsize for step in x.strides) for x in (a, b)]

    def grid(chosen: dict[str, int]) -> tuple[int, int]:
        return kiln.cdiv(m, chosen["BM"]), kiln.cdiv(n, chosen["BN"])

    multiply[grid](a, b, out, m, n, k, *strides)
    return out


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 512, 512), np.float32)
    compare(lambda: matmul(a, b), lambda: a @ b)
    print("with", multiply.best_config.kwargs)
