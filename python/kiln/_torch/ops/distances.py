"""Distances between the rows of matrices, and rows whose length is limited."""

import math
from typing import Any

import sympy
import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import require
from kiln._torch.ops.segments import count_marks
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import Scalar, compute_dtype


def _norm(g: Context, x: Tensor, p: Scalar) -> Tensor:
    """Along the last axis."""
    require(isinstance(p, int | float) and p >= 0, "p must be a constant, and not negative")
    sizes, axes = g.unary("abs", x), [x.rank - 1]
    if p == math.inf:
        return g.binary("max", g.reduce("max", sizes, axes), 0)
    if p == 2:
        return g.unary("sqrt", g.reduce("sum", x * x, axes))
    if p in (0, 1):
        return g.reduce("sum", sizes if p else g.select(sizes > 0, 1, sizes), axes)
    return g.binary("pow", g.reduce("sum", g.binary("pow", sizes, p), axes), 1 / p)


@lowers("_cdist_forward")
def _distances(g: Context, x: Tensor, y: Tensor, p: Scalar, mode: int | None) -> Tensor:
    require(x.dtype == y.dtype, "the two tensors must have one type")
    *batch, rows, columns = shape = g.result.shape
    x, y = (g.broadcast(t.to(compute_dtype(t.dtype)), (*batch, *t.shape[-2:])) for t in (x, y))

    def by_differences() -> list[Tensor]:
        starts = g.reshape(x, (*batch, rows, 1, x.shape[-1]))
        return [g.reshape(_norm(g, starts - g.reshape(y, (*batch, 1, *y.shape[-2:])), p), shape)]

    def by_products() -> list[Tensor]:
        last = x.rank - 1
        others = g.transpose(y, [*range(last - 1), last, last - 1])
        squares = g.reduce("sum", x * x, [last]) + g.reduce("sum", others * others, [last - 1])
        return [
            g.unary("sqrt", g.unary("relu", squares - g.apply("matmul", [x, others], shape) * 2))
        ]

    # Products are faster but cancel, so the choice is the one that eager makes.
    uses_products = p == 2 and (mode == 1 if mode else sympy.Or(rows > 25, columns > 25))
    distances: Tensor = g.branch(uses_products, by_products, by_differences)[0]
    return distances


def _trace_distances(x: Any, y: Any, p: float = 2, compute_mode: int | None = None) -> Any:
    return torch.ops.aten._cdist_forward(x, y, p, compute_mode)


# PyTorch would make that choice while it traces, for the sizes of the example.
OVERRIDES[torch.ops.aten.cdist.default] = _trace_distances


@lowers("_pdist_forward")
def _distances_of_pairs(g: Context, x: Tensor, p: Scalar) -> Tensor:
    """Row 0 with each later row, then row 1 with each later row, and so on."""
    rows, pairs = x.shape[0], g.result.count
    ends = g.unary("scan sum", -g.iota(rows) + (rows - 1), axis=0)
    first = count_marks(g, ends, pairs)
    second = g.iota(pairs) - g.gather(ends, first, 0) + rows
    return _norm(g, g.gather(x, first, 0) - g.gather(x, second, 0), p)


@lowers("embedding_renorm")
def _limit_rows(g: Context, table: Tensor, indices: Tensor, limit: Scalar, p: Scalar) -> Tensor:
    rows = g.gather(table, indices, 0).to(compute_dtype(table.dtype))
    norms = _norm(g, rows, p).to(table.dtype).to(torch.float64)
    scales = g.select(norms > limit, limit / (norms + 1e-7), 1)
    return g.scatter(table, indices, rows * scales.to(rows.dtype), 0)
