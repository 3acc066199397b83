"""Part 1: a grid of programs, each of which adds one block of two vectors."""

from typing import Any

import numpy as np

import kiln
import kiln.language as tl
from examples.kernels.timing import compare


@kiln.jit
def add_blocks(x: Any, y: Any, z: Any, size: Any, BLOCK: tl.constexpr) -> None:
    # A tensor arrives as a pointer. Adding a tile of offsets gives a tile of pointers.
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    # A tile's size is a power of two, so the last program has more places than there are elements.
    exists = places < size
    tl.store(z + places, tl.load(x + places, exists) + tl.load(y + places, exists), exists)


def add(x: Any, y: Any, out: Any = None) -> Any:
    x, y = map(np.ascontiguousarray, (x, y))
    out = np.empty_like(x) if out is None else out
    add_blocks[(kiln.cdiv(x.size, 1024),)](x, y, out, x.size, BLOCK=1024)
    return out


if __name__ == "__main__":
    x, y = np.random.default_rng(0).standard_normal((2, 1_000_000), np.float32)
    compare(lambda: add(x, y), lambda: x + y)
