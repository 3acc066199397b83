"""Arithmetic for grids and block sizes."""

from typing import Any


def cdiv(x: Any, div: Any) -> Any:
    """The quotient, rounded up. It also works in a kernel."""
    return (x + (div - 1)) // div


def constexpr_function(fn: Any) -> Any:
    """Any Python function that a kernel calls is one."""
    return fn


def _log2(n: int) -> int:
    """Libraries import this from Triton."""
    return max(int(n).bit_length() - 1, 0)


def next_power_of_2(n: int) -> int:
    """The least one that is at least `n`, and 0 for 0."""
    # Comparisons leave a model's dynamic size free within its power of two. `int` would fix it.
    power = 1
    while power < n:
        power *= 2
    return power if n > 0 else 0
