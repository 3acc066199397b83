"""Lets PyTorch trace the operators for which it knows no result shape, or that branch on data.

Dynamo meets them before it calls a backend, so these rules hold for the whole process. They apply
only to tracing, and change nothing in eager.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import DispatchKey

aten = torch.ops.aten


def register() -> None:
    torch.library.register_fake(aten.histogram.bin_ct, _histogram_of_equal_bins)
    torch.library.register_fake(aten.histogram.bins_tensor, _histogram)
    for draw in (aten._standard_gamma.default, aten._sample_dirichlet.default):
        torch.library.register_fake(draw, lambda alpha, generator=None: torch.empty_like(alpha))
    aten.cov.default.py_impl(DispatchKey.CompositeImplicitAutograd)(_covariance)


def _histogram(
    x: Tensor, bins: Tensor, *, weight: Tensor | None = None, density: bool = False
) -> tuple[Tensor, Tensor]:
    torch._check(x.is_floating_point(), lambda: "a histogram needs floats")
    torch._check(bins.dim() == 1 and bins.dtype == x.dtype, lambda: f"bins must list {x.dtype}")
    torch._check(bins.numel() > 1, lambda: "a histogram needs at least one bin")
    if weight is not None:
        fits = weight.dtype == x.dtype and weight.numel() == x.numel()
        torch._check(fits, lambda: "the weights must have the input's type and size")
    return x.new_empty(bins.numel() - 1), x.new_empty(bins.numel())


def _histogram_of_equal_bins(
    x: Tensor,
    bins: int = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> tuple[Tensor, Tensor]:
    torch._check(range is None or len(range) == 2, lambda: "the range must have two ends")
    return _histogram(x, x.new_empty(bins + 1), weight=weight)


def _covariance(
    x: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """Each row is a variable. The weights count the observations, and rate them."""
    torch._check(x.dim() <= 2, lambda: "the input must have at most two dimensions")
    torch._check(x.dtype != torch.bool, lambda: "booleans have no covariance")
    x = x if x.dim() == 2 else x.reshape(1, x.numel())
    weights = None
    for given, is_float in ((fweights, False), (aweights, True)):
        if given is not None:
            _check_weights(given, is_float, x.shape[1])
            weights = given if weights is None else weights * given
    total = x.new_full((), x.shape[1], dtype=torch.int64) if weights is None else weights.sum()
    if weights is not None:
        torch._assert_async(total != 0, "the weights must not add up to 0")

    centred = x - (x if weights is None else x * weights).sum(1, keepdim=True) / total
    products = centred @ (centred if weights is None else centred * weights).T.conj()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    return (products / (total - lost).clamp(min=0)).squeeze()


def _check_weights(weights: Tensor, is_float: bool, count: int) -> None:
    name, kind = ("aweights", "floats") if is_float else ("fweights", "integers")
    fits = weights.dim() <= 1 and weights.is_floating_point() == is_float
    torch._check(fits, lambda: f"{name} must be a list of {kind}")
    torch._check(weights.numel() == count, lambda: f"{name} must have one for each observation")
    torch._assert_async((weights >= 0).all(), f"{name} must not be negative")
