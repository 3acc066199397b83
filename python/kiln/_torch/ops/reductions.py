"""Reductions, running reductions and sorting."""

from collections.abc import Sequence
from functools import partial

import sympy
import torch

from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.elementwise import convert, is_nan
from kiln._torch.ops.indexing import take_along
from kiln._torch.types import Scalar, Size, compute_dtype, equals, product

Dims = Sequence[int] | int | None


def _axes(x: Tensor, dims: Dims) -> list[int]:
    """No dimension means all of them."""
    dims = [dims] if isinstance(dims, int) else dims
    return [x.axis(dim) for dim in dims] if dims and x.rank else list(range(x.rank))


def _in_result_type(g: Context, x: Tensor) -> Tensor:
    return convert(g, x).to(compute_dtype(g.result.dtype))


def _require_elements(g: Context, kind: str, x: Tensor, axes: Sequence[int]) -> None:
    for axis in axes:
        is_empty = equals(x.shape[axis], 0)
        g.sizes.require(sympy.Not(is_empty), f"an empty dimension has no {kind}imum")


def _reduce(kind: str, g: Context, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    if kind in ("max", "min"):
        _require_elements(g, kind, x, _axes(x, dims))
    return g.reduce(kind, _in_result_type(g, x), _axes(x, dims))


lowers("sum", "sum.dim_IntList")(partial(_reduce, "sum"))
lowers("mean", "mean.dim")(partial(_reduce, "mean"))
lowers("prod", "prod.dim_int")(partial(_reduce, "prod"))
lowers("max", "amax")(partial(_reduce, "max"))
lowers("min", "amin")(partial(_reduce, "min"))


def _logical(kind: str, g: Context, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    return g.reduce(kind, x.to(torch.bool), [] if dims == [] else _axes(x, dims))


lowers("any", "any.dim", "any.dims")(partial(_logical, "max"))
lowers("all", "all.dim", "all.dims")(partial(_logical, "min"))


def _moments(g: Context, x: Tensor, dims: Dims, correction: Scalar) -> tuple[Tensor, Tensor]:
    """The variance and the mean."""
    axes = _axes(x, dims)
    mean = g.reduce("mean", x, axes)
    squares = (x - mean) * (x - mean)
    if correction == 0:
        return g.reduce("mean", squares, axes), mean
    count = g.scalar(product(x.shape[axis] for axis in axes), x.dtype)
    freedom = g.unary("relu", count - (1 if correction is None else correction))
    return g.reduce("sum", squares, axes) / freedom, mean


@lowers("var_mean.correction")
def _variance_and_mean(
    g: Context, x: Tensor, dims: Dims, *, correction: Scalar
) -> tuple[Tensor, Tensor]:
    return _moments(g, _in_result_type(g, x), dims, correction)


@lowers("var.correction")
def _variance(g: Context, x: Tensor, dims: Dims, *, correction: Scalar) -> Tensor:
    return _variance_and_mean(g, x, dims, correction=correction)[0]


@lowers("std_mean.correction")
def _deviation_and_mean(
    g: Context, x: Tensor, dims: Dims, *, correction: Scalar
) -> tuple[Tensor, Tensor]:
    """In f64, as a deviation may fit a type that its square does not."""
    variance, mean = _moments(g, x.to(torch.float64), dims, correction)
    return g.unary("sqrt", variance), mean


@lowers("std.correction")
def _deviation(g: Context, x: Tensor, dims: Dims, *, correction: Scalar) -> Tensor:
    return _deviation_and_mean(g, x, dims, correction=correction)[0]


def _extreme(
    kind: str, g: Context, x: Tensor, dim: int | None, keepdim: bool
) -> tuple[Tensor, Tensor]:
    """The greatest or least element, and its first position. NaN beats every number."""
    if dim is None or not x.rank:
        x, dim = g.reshape(x, [x.count]), 0
    axis = x.axis(dim)
    _require_elements(g, kind, x, [axis])
    best = g.reduce(kind, x, [axis])
    is_best = g.compare("eq", x, best) | is_nan(g, x)
    candidates = g.select(is_best, g.positions(x.shape, axis), x.shape[axis])
    return best, g.reduce("min", candidates, [axis])


def _position(kind: str, g: Context, x: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    return _extreme(kind, g, x, dim, keepdim)[1]


for _kind in ("max", "min"):
    lowers(f"{_kind}.dim")(partial(_extreme, _kind))
    lowers(f"arg{_kind}")(partial(_position, _kind))


def _scan(kind: str, g: Context, x: Tensor, dim: int) -> Tensor:
    return g.unary(f"scan {kind}", _in_result_type(g, x), axis=x.axis(dim)) if x.rank else x


lowers("cumsum")(partial(_scan, "sum"))
lowers("cumprod")(partial(_scan, "prod"))


def _running_extreme(kind: str, g: Context, x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Also gives the last position of each. NaN beats every number."""
    x = g.reshape(x.to(torch.uint8) if x.dtype == torch.bool else x, x.shape or (1,))
    best = g.unary(f"scan {kind}", x, axis=(axis := x.axis(dim)))
    records = g.select(g.compare("eq", x, best) | is_nan(g, x), g.positions(x.shape, axis), 0)
    return best, g.unary("scan max", records, axis=axis)


lowers("cummax")(partial(_running_extreme, "max"))
lowers("cummin")(partial(_running_extreme, "min"))


@lowers("logcumsumexp", "_logcumsumexp")
def _log_cum_sum_exp(g: Context, x: Tensor, dim: int) -> Tensor:
    return g.op("composite.log_cum_sum_exp", [x], [x], axis=x.axis(dim))[0] if x.rank else x


@lowers("topk")
def _top(
    g: Context, x: Tensor, count: Size, dim: int, largest: bool, *_: object
) -> tuple[Tensor, Tensor]:
    x = g.reshape(x, x.shape or (1,))
    positions = g.argsort(x, x.axis(dim), count, largest)
    return take_along(g, x, x.axis(dim), positions), positions


@lowers("sort", "sort.stable")
def _sort(g: Context, x: Tensor, dim: int, descending: bool) -> tuple[Tensor, Tensor]:
    return _top(g, x, (x.shape or (1,))[dim], dim, descending)
