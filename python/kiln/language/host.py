"""Arithmetic for grids and block sizes."""

from typing import Any


def cdiv(x: Any, div: Any) -> Any:
    """The quotient, rounded up. It also works in a kernel."""
    return (x + (div - 1)) // div


def next_power_of_2(n: int) -> int:
    """The least one that is at least `n`, and 0 for 0."""
    # Comparisons leave a model's dynamic size free within its power of two. `int` would fix it.
    power = 1
    while power < n:
        power *= 2
    return power if n > 0 else 0
