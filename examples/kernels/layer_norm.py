"""Part 4: layer norm and its gradients, with a kernel that others call and a loop over rows."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


@kiln.jit
def standardise(x: Any, exists: Any, width: Any) -> Any:
    """A kernel that another calls is inlined. Gives the row, and what it was scaled by."""
    row = tl.load(x, exists).to(tl.float32)
    centred = tl.where(exists, row - tl.sum(row) / width, 0)
    scale = tl.rsqrt(tl.sum(centred * centred) / width + 1e-5)
    return centred * scale, scale


@kiln.jit
def normalise_rows(x: Any, gain: Any, bias: Any, y: Any, width: Any, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    places, exists = tl.program_id(0) * width + columns, columns < width
    row, _ = standardise(x + places, exists, width)
    result = row * tl.load(gain + columns, exists) + tl.load(bias + columns, exists)
    tl.store(y + places, result, exists)


@kiln.jit
def differentiate_rows(
    x: Any, gain: Any, dy: Any, dx: Any, sums: Any, rows: Any, width: Any, BLOCK: tl.constexpr
) -> None:
    """Every row adds to the gradients of the gain and the bias. Each program takes many rows, and
    leaves its share of those two in `sums`."""
    columns = tl.arange(0, BLOCK)
    exists = columns < width
    gains = tl.load(gain + columns, exists)
    dgain, dbias = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for number in range(tl.program_id(0), rows, tl.num_programs(0)):
        places = number * width + columns
        row, scale = standardise(x + places, exists, width)
        above = tl.load(dy + places, exists).to(tl.float32)
        dgain += above * row
        dbias += above
        drow = above * gains
        drow -= (tl.sum(drow) + row * tl.sum(drow * row)) * (1 / width)
        tl.store(dx + places, drow * scale, exists)
    sums += tl.program_id(0) * 2 * width + columns
    tl.store(sums, dgain, exists)
    tl.store(sums + width, dbias, exists)


def layer_norm(x: Any, gain: Any, bias: Any, out: Any = None) -> Any:
    x, gain, bias = map(np.ascontiguousarray, (x, gain, bias))
    out = np.empty_like(x) if out is None else out
    rows, width = x.shape
    normalise_rows[(rows,)](x, gain, bias, out, width, BLOCK=kiln.next_power_of_2(width))
    return out


def layer_norm_backward(x: Any, gain: Any, dy: Any, out: Any = None) -> tuple[Any, ...]:
    """The gradients of `x`, the gain and the bias."""
    x, gain, dy = map(np.ascontiguousarray, (x, gain, dy))
    rows, width = x.shape
    out = np.empty_like(x) if out is None else out
    sums = np.empty((kiln.cdiv(rows, 64), 2, width), np.float32)
    differentiate_rows[(len(sums),)](
        x, gain, dy, out, sums, rows, width, BLOCK=kiln.next_power_of_2(width)
    )
    return out, *sums.sum(0)


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((1024, 768), np.float32)
    gain, bias = x[:2]
    compare(
        lambda: layer_norm(x, gain, bias),
        lambda: (x - x.mean(1)[:, None]) / np.sqrt(x.var(1) + 1e-5)[:, None] * gain + bias,
    )
