"""Part 5: FlashAttention, whose online softmax never stores the scores."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


@kiln.jit
def attend(
    q: Any, k: Any, v: Any, y: Any, length: Any, scale: Any, D: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    first = tl.program_id(0) * BLOCK
    steps = tl.arange(0, BLOCK)
    block = tl.program_id(1) * length * D + steps[:, None] * D + tl.arange(0, D)[None, :]
    queries = tl.load(q + first * D + block, mask=first + steps[:, None] < length)

    greatest = tl.full((BLOCK,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    output = tl.zeros((BLOCK, D), tl.float32)
    for key in range(0, first + BLOCK, BLOCK):
        exists = key + steps[:, None] < length
        scores = tl.dot(queries, tl.load(k + key * D + block, mask=exists).T) * scale
        scores = tl.where(key + steps[None, :] <= first + steps[:, None], scores, -float("inf"))
        # What has been added up so far is relative to the old maximum, and decays to the new one.
        before, greatest = greatest, tl.maximum(greatest, tl.max(scores, 1))
        weights, decay = tl.exp(scores - greatest[:, None]), tl.exp(before - greatest)
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(v + key * D + block, mask=exists)
        output = tl.dot(weights.to(values.dtype), values, output * decay[:, None])
    tl.store(y + first * D + block, output / total[:, None], mask=first + steps[:, None] < length)


def attention(q: Any, k: Any, v: Any, out: Any = None) -> Any:
    """Causal, of arrays of [heads, length, features], where the features are a power of two."""
    q, k, v = map(np.ascontiguousarray, (q, k, v))
    out = np.empty_like(q) if out is None else out
    heads, length, features = q.shape
    attend[(kiln.cdiv(length, 64), heads)](q, k, v, out, length, features**-0.5, features, BLOCK=64)
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 4, 512, 64), np.float32)

    def in_numpy() -> Any:
        scores = np.where(np.tri(512), q @ k.swapaxes(1, 2) / 8, -np.inf)
        weights = np.exp(scores - scores.max(2, keepdims=True))
        return weights / weights.sum(2, keepdims=True) @ v

    compare(lambda: attention(q, k, v), in_numpy)
