"""What a kernel checks as it runs, and how it tells the launch of a failure."""

from collections.abc import Callable
from typing import Any

from kiln._jit import arithmetic, layout, types
from kiln._jit.affine import Affine
from kiln._jit.emitter import Buffer, Check, block, current, region
from kiln._jit.reduction import reduce_all
from kiln._jit.tensor import create_constant, tensor

STATUS = Buffer("%status", types.int64)
"""The number of a check that has failed, from 1, and a value for its message."""


def report(check: Check, found: tensor | None = None) -> None:
    checks = current().checks
    checks.append(check)
    is_first = arithmetic.compare("eq", layout.generate(Affine(0, (1,)), types.int32, (2,), 0), 0)
    value = create_constant(0, types.int64) if found is None else found
    layout.write_dense(arithmetic.where(is_first, len(checks), value), STATUS)


def stop(check: Check, found: tensor | None = None) -> None:
    report(check, found)
    current().add("tile.exit")


def branch(
    condition: str, on_true: Callable[[], object], on_false: Callable[[], object] | None = None
) -> None:
    """A target on which this is not nearly free drops what is marked as a check."""
    sides = []
    for body in filter(None, (on_true, on_false)):
        with block() as lines:
            body()
        sides.append(region(lines))
    current().add(f"scf.if {condition} {' else '.join(sides)} {{tile.check}}")


def holds_anywhere(condition: Any) -> tensor:
    count = reduce_all("maxsi", arithmetic.convert(condition, types.int32))
    return arithmetic.compare("ne", count, 0)


def require(condition: tensor, message: str) -> None:
    branch(holds_anywhere(~condition).name, lambda: stop(Check(current().place, message)))
