"""Inverses, determinants, linear systems and Cholesky factors of small matrices.

Each is a loop that eliminates one column of the whole batch in a step, in f64.
"""

import torch

from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.checks import forbid, require
from kiln._torch.overrides import OVERRIDES
from kiln._torch.types import Shape, Size, product

_MOST_ROWS = 64
_SINGULAR = "the matrix is singular"
_INDEFINITE = "the matrix is not positive-definite"


def _stack(g: Context, x: Tensor, batch: Shape | None = None) -> Tensor:
    """The matrices as a list, in f64."""
    require(x.dtype in (torch.float32, torch.float64), "the matrices must be float32 or float64")
    require(
        nodes.hint(nodes.example(g.node.args[0]).shape[-2]) <= _MOST_ROWS,
        f"a matrix of over {_MOST_ROWS} rows needs a blocked factorisation, which is not supported",
    )
    batch = x.shape[:-2] if batch is None else batch
    x = g.broadcast(x.to(torch.float64), (*batch, *x.shape[-2:]))
    return g.reshape(x, (product(batch), *x.shape[-2:]))


def _transpose(g: Context, x: Tensor, is_wanted: bool = True) -> Tensor:
    return g.transpose(x, [0, 2, 1]) if is_wanted else x


def _grid(g: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    """The number of each row, and of each column."""
    return g.positions(x.shape, 1), g.positions(x.shape, 2)


def _identity(g: Context, a: Tensor) -> Tensor:
    return g.broadcast(g.compare("eq", *_grid(g, a)).to(a.dtype), a.shape)


def _diagonal(g: Context, a: Tensor) -> Tensor:
    count, size, _ = a.shape
    return g.gather(g.reshape(a, (count, size * size)), g.iota(size) * (size + 1), 1)


def _first_failure(g: Context, fails: Tensor, is_error: bool, message: str) -> Tensor:
    """LAPACK's `info`: the number from 1 of the first bad diagonal element, or else 0."""
    if is_error:
        forbid(g, fails, message)
    size = fails.shape[1]
    first = g.reduce("min", g.select(fails, g.iota(size), size), [1])
    return g.select(first < size, first + 1, 0)


def _eliminate(g: Context, x: Tensor) -> tuple[Tensor, Tensor]:
    """Makes the square at the left of `x` upper triangular, with the largest pivot in each column.

    Also gives the sign by which the exchanges of rows have changed the determinant.
    """
    (count, size, width), (rows, columns) = x.shape, _grid(g, x)

    def step(k: Size, x: Tensor, sign: Tensor) -> list[Tensor]:
        sizes = g.select(rows < k, -1, g.unary("abs", g.slice(x, 2, k, 1)))
        is_lesser = (rows < k) | (sizes < g.reduce("max", sizes, [1]))
        best = g.reduce("min", g.select(is_lesser, size, rows), [1])
        order = g.select(g.compare("eq", rows, best), k, rows)
        order = g.select(g.compare("eq", rows, k), best, order) + g.iota(count, 1, 1) * size
        x = g.gather(g.reshape(x, (count * size, width)), g.reshape(order, (count, size)), 0)
        row, column = g.slice(x, 1, k, 1), g.slice(x, 2, k, 1)
        pivot = g.slice(row, 2, k, 1)
        factors = g.select(g.compare("eq", pivot, 0), 0, column / pivot)
        x = g.select((rows > k) & (columns > k), x - factors * row, x)
        return [x, g.select(best > k, -sign, sign)]

    x, sign = g.repeat(size, [x, g.full((count, 1, 1), 1, x.dtype)], step)
    return x, g.reshape(sign, (count, 1))


def _substitute(g: Context, a: Tensor, b: Tensor, is_upper: bool, is_unit: bool = False) -> Tensor:
    """Solves `a @ x = b`, and reads only one triangle of `a`."""
    size, rows = a.shape[1], g.positions(b.shape, 1)

    def step(number: Size, x: Tensor) -> list[Tensor]:
        k = size - 1 - number if is_upper else number
        row, column = g.slice(x, 1, k, 1), g.slice(a, 2, k, 1)
        row = row if is_unit else row / g.slice(column, 1, k, 1)
        x = g.select(rows < k if is_upper else rows > k, x - column * row, x)
        return [g.select(g.compare("eq", rows, k), row, x)]

    solution: Tensor = g.repeat(size, [b], step)[0]
    return solution


def _solve(g: Context, a: Tensor, b: Tensor, checks: bool) -> tuple[Tensor, Tensor]:
    size = a.shape[1]
    both, _ = _eliminate(g, g.concat([a, b], 2))
    a, b = g.slice(both, 2, 0, size), g.slice(both, 2, size, b.shape[2])
    info = _first_failure(g, g.compare("eq", _diagonal(g, a), 0), checks, _SINGULAR)
    return _substitute(g, a, b, is_upper=True), info


def _without_factors(g: Context, first: int) -> tuple[None, None]:
    require(not (g.is_used(first) or g.is_used(first + 1)), "the LU factors are not supported")
    return None, None


@lowers("linalg_inv_ex")
def _inverse(g: Context, a: Tensor, *, check_errors: bool) -> tuple[Tensor, Tensor]:
    a = _stack(g, a)
    return _solve(g, a, _identity(g, a), check_errors)


@lowers("_linalg_solve_ex")
def _solve_system(
    g: Context, a: Tensor, b: Tensor, *, left: bool, check_errors: bool
) -> tuple[Tensor | None, ...]:
    shape = g.result.shape
    if b.rank == 1 or b.shape == a.shape[:-1]:
        b, shape = g.reshape(b, (*b.shape, 1)), (*shape, 1)
    own, batch = a.shape[:-2], shape[:-2]
    a, b = (_transpose(g, _stack(g, x, batch), not left) for x in (a, b))
    x, info = _solve(g, a, b, check_errors)
    # There is one report for each matrix, however many systems share it.
    shared = (axis for axis, size in enumerate((1,) * (len(batch) - len(own)) + own) if size == 1)
    info = g.binary("max", g.reduce("max", g.reshape(info, batch), shared), 0)
    return _transpose(g, x, not left), *_without_factors(g, 1), info


@lowers("_linalg_det")
def _determinant(g: Context, a: Tensor) -> tuple[Tensor | None, ...]:
    a, sign = _eliminate(g, _stack(g, a))
    return sign * g.reduce("prod", _diagonal(g, a), [1]), *_without_factors(g, 1)


@lowers("_linalg_slogdet")
def _log_determinant(g: Context, a: Tensor) -> tuple[Tensor | None, ...]:
    a, sign = _eliminate(g, _stack(g, a))
    pivots = _diagonal(g, a)
    signs = (pivots > 0).to(a.dtype) - (pivots < 0).to(a.dtype)
    total = g.reduce("sum", g.unary("log", g.unary("abs", pivots)), [1])
    return sign * g.reduce("prod", signs, [1]), total, *_without_factors(g, 2)


@lowers("linalg_solve_triangular")
def _solve_triangular(
    g: Context, a: Tensor, b: Tensor, *, upper: bool, left: bool, unitriangular: bool
) -> Tensor:
    a, b = (_transpose(g, _stack(g, x, g.result.shape[:-2]), not left) for x in (a, b))
    return _transpose(g, _substitute(g, a, b, upper == left, unitriangular), not left)


@lowers("triangular_solve")
def _solve_triangular_and_copy(
    g: Context, b: Tensor, a: Tensor, is_upper: bool, transposes: bool, is_unit: bool
) -> tuple[Tensor, Tensor]:
    a, b = (_stack(g, x, g.result.shape[:-2]) for x in (a, b))
    return _substitute(g, _transpose(g, a, transposes), b, is_upper != transposes, is_unit), a


# Positive-definite matrices


@lowers("linalg_cholesky_ex")
def _factor(g: Context, a: Tensor, *, upper: bool, check_errors: bool) -> tuple[Tensor, Tensor]:
    a = _transpose(g, _stack(g, a), upper)
    rows, columns = _grid(g, a)

    def step(k: Size, x: Tensor) -> list[Tensor]:
        column = g.slice(x, 2, k, 1)
        column = column / g.unary("sqrt", g.slice(column, 1, k, 1))
        x = g.select(columns > k, x - column * _transpose(g, column), x)
        return [g.select(g.compare("eq", columns, k), column, x)]

    lower = g.select(rows < columns, 0, g.repeat(a.shape[1], [a], step)[0])
    info = _first_failure(g, (_diagonal(g, lower) > 0) ^ True, check_errors, _INDEFINITE)
    return _transpose(g, lower, upper), info


@lowers("cholesky")
def _factor_or_fail(g: Context, a: Tensor, is_upper: bool) -> Tensor:
    return _factor(g, a, upper=is_upper, check_errors=True)[0]


def _solve_by_factor(g: Context, factor: Tensor, b: Tensor, is_upper: bool) -> Tensor:
    lower = _transpose(g, factor, is_upper)
    return _substitute(g, _transpose(g, lower), _substitute(g, lower, b, False), True)


@lowers("cholesky_solve")
def _solve_factored(g: Context, b: Tensor, factor: Tensor, is_upper: bool) -> Tensor:
    factor, b = (_stack(g, x, g.result.shape[:-2]) for x in (factor, b))
    return _solve_by_factor(g, factor, b, is_upper)


@lowers("cholesky_inverse")
def _invert_factored(g: Context, factor: Tensor, is_upper: bool) -> Tensor:
    factor = _stack(g, factor)
    forbid(g, g.compare("eq", _diagonal(g, factor), 0), _SINGULAR)
    return _solve_by_factor(g, factor, _identity(g, factor), is_upper)


def _check_info(info: torch.Tensor, name: str, *, is_matrix: bool) -> None:
    causes = {"cholesky": _INDEFINITE, "inv": _SINGULAR, "solve": _SINGULAR}
    cause = causes.get(name.rpartition(".")[2], "the matrix cannot be factorised")
    torch._assert_async((info == 0).all(), f"{name}: {cause}")


# PyTorch would order this check by a token, which is one more input and output of the graph.
OVERRIDES[torch.ops.aten._linalg_check_errors.default] = _check_info
