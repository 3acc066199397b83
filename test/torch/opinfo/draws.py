"""Compares a random operator with eager's, whose numbers it cannot equal, over many calls."""

import math

import torch

CALLS = 200


def compare_draws(actual, expected):
    """Each list holds the results and inputs of every call. Says how they differ, if they do."""
    places = zip(zip(*actual, strict=True), zip(*expected, strict=True), strict=True)
    for place, (got, wanted) in enumerate(places):
        if {(x.dtype, x.shape) for x in got} != {(x.dtype, x.shape) for x in wanted}:
            return f"result {place} is a {got[0].dtype}{list(got[0].shape)}"
        got, wanted = (torch.stack([*map(_as_row, calls)], 1) for calls in (got, wanted))
        for quality in (torch.isfinite, lambda x: x == x.round()):
            if quality(wanted).all() and not quality(got).all():
                return f"result {place} holds {got[~quality(got)][0]}"
        if got.numel() and not _are_alike(torch.cat([got, wanted], 1).nan_to_num()):
            return f"result {place} has another distribution"
    return None


def _as_row(x):
    return (torch.view_as_real(x) if x.is_complex() else x).flatten().double()


def _are_alike(both):
    """Rows are elements, with Kiln's calls first. Ranks within a row stand in for moments, which a
    Cauchy variable lacks, and their sums over a call show a small bias in all elements."""
    ordered = both.sort(1).values
    # Values within rounding of each other share a rank, as do 0 and the subnormal numbers.
    slack = 0.02 * both.abs() + 2e-38
    below = torch.searchsorted(ordered, both - slack)
    ranks = (below + torch.searchsorted(ordered, both + slack, right=True)).double()
    spread = (ranks - ranks.mean(1, keepdim=True)).abs()
    features = torch.cat([ranks, ranks.mean(0, keepdim=True), spread.mean(0, keepdim=True)])
    got, wanted = features.chunk(2, 1)
    error = features.std(1) * math.sqrt(2 / CALLS)
    return bool(((got.mean(1) - wanted.mean(1)).abs() <= 6 * error).all())
