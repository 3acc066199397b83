"""Checks of an operator's inputs, which end the run where eager would raise an error."""

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context
from kiln._torch.types import Size, UnsupportedError, equals, expression


def require(condition: object, reason: str) -> None:
    """For what is known when compiling, and tracing has not checked."""
    if not condition:
        raise UnsupportedError(reason)


def require_equal(g: Context, size: Size, other: Size, message: str) -> None:
    """In `message`, `{0}` and `{1}` stand for the two sizes."""
    g.sizes.require(equals(expression(size - other), 0), message, size, other)


def forbid(g: Context, is_bad: Tensor, message: str) -> None:
    """No element of `is_bad` may be true."""
    g.sizes.require(g.sizes.read(g.reduce("max", is_bad, range(is_bad.rank))) < 1, message)
