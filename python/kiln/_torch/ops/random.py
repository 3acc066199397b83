"""Random numbers. Each draw takes a key of its own."""

import math
from typing import Any

import torch

from kiln._torch.builder import Tensor
from kiln._torch.complexes import Complex
from kiln._torch.lowering import Context, lowers, lowers_complex
from kiln._torch.ops.checks import forbid
from kiln._torch.types import Scalar, Shape, TensorType, is_static

_GAMMA_ATTEMPTS = 12
"""Each succeeds more than 95 times in 100, so all fail less than once in 10**15."""


def _key(g: Context) -> Tensor:
    return Tensor((), torch.uint64, g.ir.random_key(), g)


def _draw(g: Context, kind: str, dtype: torch.dtype, **attributes: float) -> Tensor:
    """Of the result's shape."""
    shape = g.result.shape
    operands = [_key(g), [size for size in shape if not is_static(size)]]
    return g.op(f"composite.random_{kind}", operands, [TensorType(shape, dtype)], **attributes)[0]


def _wide(g: Context, *operands: Any) -> torch.dtype:
    types = [x.dtype for x in (g.result, *operands) if isinstance(x, TensorType)]
    return torch.float64 if torch.float64 in types else torch.float32


def _open_uniform(g: Context) -> Tensor:
    """Neither 0 nor 1."""
    return _draw(g, "uniform", _wide(g), low=torch.finfo(_wide(g)).eps / 4)


def _require_within(g: Context, x: Scalar, high: float, message: str) -> None:
    """From 0 to `high`."""
    if isinstance(x, Tensor):
        forbid(g, (g.compare("ge", x, 0) & g.compare("le", x, high)) ^ True, message)
    else:
        g.sizes.require((x >= 0) & (x <= high), message)


@lowers("rand", "rand.generator", "rand_like", "rand_like.generator")
def _rand(g: Context, _: Any) -> Tensor:
    return _draw(g, "uniform", g.result.dtype)


@lowers_complex("rand", "rand_like")
def _complex_rand(g: Context, _: Any) -> Complex:
    return Complex(*(_draw(g, "uniform", g.result.dtype.to_real()) for _ in range(2)))


@lowers("uniform")
def _uniform(g: Context, _: Tensor, low: Scalar, high: Scalar) -> Tensor:
    if isinstance(low, int | float) and isinstance(high, int | float):
        return _draw(g, "uniform", g.result.dtype, low=float(low), high=float(high))
    g.sizes.require(low <= high, "the lower bound of uniform_ must come first")
    u = _draw(g, "uniform", _wide(g))
    return u * g.scalar(high - low, u.dtype) + g.scalar(low, u.dtype)


@lowers("randn", "randn.generator", "randn_like", "randn_like.generator")
def _randn(g: Context, _: Any) -> Tensor:
    return _draw(g, "normal", g.result.dtype)


@lowers_complex("randn", "randn_like")
def _complex_randn(g: Context, _: Any) -> Complex:
    return Complex(
        *(_draw(g, "normal", g.result.dtype.to_real()) * math.sqrt(0.5) for _ in range(2))
    )


@lowers("normal.float_float", "normal.float_Tensor", "normal.Tensor_float", "normal.Tensor_Tensor")
def _normal(g: Context, mean: Scalar, std: Scalar, _: Any = None) -> Tensor:
    _require_within(g, std, math.inf, "a standard deviation must not be negative")
    z = _draw(g, "normal", _wide(g))
    return z * g.scalar(std, z.dtype) + g.scalar(mean, z.dtype)


@lowers("normal_functional")
def _fill_normal(g: Context, _: Tensor, mean: Scalar, std: Scalar) -> Tensor:
    return _normal(g, mean, std)


@lowers("log_normal")
def _log_normal(g: Context, _: Tensor, mean: Scalar, std: Scalar) -> Tensor:
    g.sizes.require(std > 0, "the deviation of log_normal_ must be positive")
    return g.unary("exp", _normal(g, mean, std))


@lowers("exponential")
def _exponential(g: Context, _: Tensor, rate: Scalar) -> Tensor:
    g.sizes.require(rate > 0, "the rate of exponential_ must be positive")
    return g.binary("div", -g.unary("math log1p", -_open_uniform(g)), rate)


@lowers("cauchy")
def _cauchy(g: Context, _: Tensor, median: Scalar, sigma: Scalar) -> Tensor:
    g.sizes.require(sigma > 0, "the scale of cauchy_ must be positive")
    x = g.unary("math tan", (_open_uniform(g) - 0.5) * math.pi) * sigma + median
    largest = torch.finfo(g.result.dtype).max
    return g.binary("max", g.binary("min", x, largest), -largest)


@lowers("geometric")
def _geometric(g: Context, _: Tensor, p: Scalar) -> Tensor:
    g.sizes.require((p > 0) & (p < 1), "the probability of geometric_ must be between 0 and 1")
    u = _open_uniform(g)
    trials = g.unary("math log1p", -u) / g.unary("math log1p", g.scalar(-p, u.dtype))
    return g.unary("math ceil", trials)


@lowers("_standard_gamma")
def _gamma(g: Context, alpha: Tensor, _generator: None = None) -> Tensor:
    """By Marsaglia and Tsang. A shape below 1 is raised by 1, and the result scaled back."""
    alpha = alpha.to(_wide(g))
    d = g.select(alpha < 1, alpha + 1, alpha) - 1 / 3
    c, chosen = 1 / g.unary("sqrt", d * 9), g.scalar(1, d.dtype)
    for _ in range(_GAMMA_ATTEMPTS):
        z = _draw(g, "normal", d.dtype)
        root = c * z + 1
        v = root * root * root
        limit = z * z * 0.5 + d * (g.unary("log", v) - v + 1)
        chosen = g.select((v > 0) & (g.unary("log", _open_uniform(g)) < limit), v, chosen)
    scale = g.select(alpha < 1, g.binary("pow", _open_uniform(g), 1 / alpha), 1)
    return g.binary("max", d * chosen * scale, torch.finfo(g.result.dtype).tiny)


@lowers("_sample_dirichlet")
def _dirichlet(g: Context, alpha: Tensor, _generator: None) -> Tensor:
    gammas, limits = _gamma(g, alpha), torch.finfo(g.result.dtype)
    shares = gammas / g.reduce("sum", gammas, [alpha.rank - 1])
    return g.binary("min", g.binary("max", shares, limits.tiny), 1 - limits.eps / 2)


# Whole numbers


def _between(g: Context, low: Scalar, high: Scalar) -> Tensor:
    g.sizes.require(low < high, "the lower bound of a random integer must be below the upper")
    bits = _draw(g, "bits", torch.uint64)
    offsets = bits if high - low == 2**64 else g.binary("rem", bits, high - low)
    return g.binary("add", offsets.to(torch.int64), low)


def _get_range(dtype: torch.dtype) -> tuple[int, int]:
    """Up to the second, the type holds every integer."""
    if dtype.is_floating_point:
        exact = round(2 / torch.finfo(dtype).eps)
        return -exact, exact + 1
    return (0, 2) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max + 1)


@lowers("random.from", "randint_like.low_dtype", "randint_like.low_generator_dtype")
def _fill_integers(g: Context, _: Any, low: Scalar, high: Scalar | None) -> Tensor:
    dtype = g.result.dtype
    least, end = _get_range(dtype)
    if high is not None and not dtype.is_floating_point and dtype.itemsize < 8:
        fits = (low >= least) & (high <= end)
        g.sizes.require(fits, f"a bound of a random integer does not fit {dtype}")
    return _between(g, low, end if high is None else high)


@lowers("random", "random.to", "randint_like", "randint_like.generator")
def _fill_naturals(g: Context, x: Tensor, high: Scalar | None = None) -> Tensor:
    return _fill_integers(g, x, 0, high)


@lowers("randint_like.Tensor", "randint_like.Tensor_generator")
def _fill_below_tensor(g: Context, x: Tensor, high: Tensor) -> Tensor:
    return _fill_integers(g, x, 0, g.sizes.read(high))


@lowers("randint", "randint.generator")
def _randint(g: Context, high: Scalar, shape: Shape) -> Tensor:
    return _fill_integers(g, shape, 0, high)


@lowers("randint.low", "randint.low_generator")
def _randint_from(g: Context, low: Scalar, high: Scalar, shape: Shape) -> Tensor:
    return _fill_integers(g, shape, low, high)


@lowers("randperm", "randperm.generator")
def _randperm(g: Context, count: Scalar) -> Tensor:
    return g.argsort(_draw(g, "bits", torch.uint64), 0, count, descending=False)


@lowers("multinomial")
def _multinomial(g: Context, weights: Tensor, count: Scalar, replacement: bool) -> Tensor:
    g.sizes.require(count > 0, "multinomial must draw at least one sample")
    rows = g.reshape(weights, (1, *weights.shape)) if weights.rank == 1 else weights
    type = TensorType((rows.shape[0], count), torch.int64)
    return g.op("composite.multinomial", [_key(g), rows, count], [type], replaces=replacement)[0]


# Masks


@lowers("bernoulli", "bernoulli.p", "bernoulli.Tensor")
def _bernoulli(g: Context, x: Tensor, p: Scalar | None = None) -> Tensor:
    p = x if p is None else p
    _require_within(g, p, 1, "a probability must be between 0 and 1")
    u = _draw(g, "uniform", _wide(g, p))
    return u < g.scalar(p, u.dtype)


@lowers("native_dropout")
def _dropout(g: Context, x: Tensor, p: Scalar, is_training: bool | None) -> list[Tensor]:
    if is_training is False:
        return [x, g.full(x.shape, True, torch.bool)]
    kept, wide = _bernoulli(g, x, 1 - p), _wide(g)
    return [x.to(wide) * g.select(kept, 1 / g.scalar(1 - p, wide), 0), kept]


@lowers("rrelu_with_noise_functional")
def _rrelu(
    g: Context, x: Tensor, noise: Tensor, low: Scalar, high: Scalar, is_training: bool, _: None
) -> list[Tensor]:
    wide = x.to(_wide(g))
    if not is_training:
        return [g.select(x > 0, wide, wide * ((low + high) / 2)), noise]
    slopes = g.select(x > 0, 1, _uniform(g, x, low, high).to(wide.dtype))
    return [wide * slopes, slopes]
