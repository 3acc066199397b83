"""`torch.cond`, `while_loop`, `scan` and `map`.

Each subgraph arrives as a function that builds it where it is called. What it uses from outside,
weights included, PyTorch has made further operands.
"""

from collections.abc import Callable, Sequence

import torch._higher_order_ops.map  # Defines `map_impl`.

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.regions import Carried, Condition
from kiln._torch.types import UnsupportedError, expression, is_static

Subgraph = Callable[..., list[Carried]]
"""Leaves out the results that are None."""


def _as_traced(g: Context, results: Sequence[Carried]) -> list[Carried]:
    """Puts back each None, and gives each integer the symbol that PyTorch knows it by."""
    remaining = iter(results)
    values = [None if x is None else next(remaining) for x in g.node.meta["val"]]
    for value, example in zip(values, g.node.meta["val"], strict=True):
        if isinstance(example, torch.SymInt) and not is_static(symbol := expression(example)):
            g.sizes.define(symbol, value)
    return values


@lowers("higher_order::cond")
def _cond(
    g: Context, condition: Condition, on_true: Subgraph, on_false: Subgraph, operands: list[Carried]
) -> list[Carried]:
    results = g.branch(condition, lambda: on_true(*operands), lambda: on_false(*operands))
    return _as_traced(g, results)


@lowers("higher_order::while_loop")
def _while_loop(
    g: Context, goes_on: Subgraph, body: Subgraph, initial: list[Carried], others: list[Carried]
) -> list[Carried]:
    results = g.loop(
        initial,
        lambda *states: goes_on(*states, *others)[0],
        lambda *states: body(*states, *others),
    )
    return _as_traced(g, results)


@lowers("higher_order::scan")
def _scan(
    g: Context, body: Subgraph, initial: list[Tensor], xs: list[Tensor], others: list[Carried]
) -> list[Carried]:
    def step(number: Carried, *states: Tensor) -> list[Carried]:
        rows = (g.reshape(g.slice(x, 0, number, 1), x.shape[1:]) for x in xs)
        results = body(*states, *rows, *others)
        if not all(isinstance(result, Tensor) for result in results):
            raise UnsupportedError("each step must return tensors, not numbers")
        return results

    return _as_traced(g, g.repeat(xs[0].shape[0], initial, step))


@lowers("higher_order::map_impl")
def _map(g: Context, body: Subgraph, xs: list[Tensor], others: list[Carried]) -> list[Carried]:
    return _scan(g, body, [], xs, others)
