"""Order statistics, searches, histograms and segments: one compile serves several sizes."""

import math

import pytest
import torch
from torch.nn import functional as fn
from torch_support import BUILDS, ROUTES, Function, assert_same, build, check, check_sizes

import kiln


def ties(*shape, nans=0.1):
    return torch.randint(-4, 5, shape).float().masked_fill(torch.rand(shape) < nans, math.nan)


def test_order_statistics():
    def cases(x, y):
        medians = x.median(1), x.nanmedian(0), x.median(), x.nanmedian(), y.int().median()
        running = x.cummax(1), x.cummin(0), (y > 0).cummax(1), x.logcumsumexp(1)
        mode, place = y.mode(1, keepdim=True)
        chosen = mode, y.gather(1, place), y.kthvalue(1).values, x.nanquantile(0.3, 1)
        return medians, running, chosen

    def make(*shape):
        return ties(*shape), ties(*shape, nans=0)

    check_sizes(cases, [("m", "n")] * 2, make, [(3, 6), (1, 1), (9, 41)])


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_searches(options):
    def cases(rows, edges, x):
        found = torch.searchsorted(rows, x, side="right"), torch.bucketize(x, edges)
        return found, torch.isin(x, edges), edges.unique_consecutive(return_counts=True)

    def make(m, n, k):
        return ties(m, n).sort().values, ties(n).sort().values, ties(m, k)

    sizes = [(3, 6, 5), (1, 1, 1), (2, 0, 4), (2, 3, 0), (4, 130, 33)]
    check_sizes(cases, [("m", "n"), ("n",), ("m", "k")], make, sizes, **options)


def test_distinct_values_and_histograms():
    def cases(x, y, counts):
        both = {"return_inverse": True, "return_counts": True}
        distinct = x.unique(**both), (x > 0).int().unique(dim=0, **both)
        edges = torch.tensor([-3.0, -1, 0, 0.5, 4])
        bins = x.histc(5), y.histc(7, -1, 1), x.histogram(4), x.histogram(edges, weight=y)
        return distinct, bins, counts.bincount(), counts.bincount(y[:, 0], minlength=3)

    def make(n):
        return ties(n, 3, nans=0), torch.randn(n, 3), torch.randint(9, (n,))

    check_sizes(cases, [("n", 3), ("n", 3), ("n",)], make, [(6,), (1,), (300,)])


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_bags_and_repeats(options):
    table = torch.randn(10, 5)

    def cases(ids, offsets, weights, matrix):
        return (
            fn.embedding_bag(ids, table, offsets, mode="sum", per_sample_weights=weights),
            fn.embedding_bag(ids, table, offsets, mode="max", padding_idx=3),
            fn.embedding_bag(matrix, table, padding_idx=2),
            weights.repeat_interleave(ids),
        )

    def make(count, bags):
        offsets = fn.pad(torch.randint(count + 1, (bags - 1,)).sort().values, (1, 0))
        return torch.randint(10, (count,)), offsets, torch.randn(count), torch.randint(4, (bags, 3))

    shapes, sizes = [("n",), ("bags",), ("n",), ("bags", 3)], [(9, 4), (1, 1), (0, 2), (70, 31)]
    check_sizes(cases, shapes, make, sizes, **options)


def test_scatters_and_distances():
    def cases(x, y, ids):
        reduced = [
            x.index_reduce(0, ids, y, how, include_self=how < "mean")
            for how in ("amax", "mean", "prod")
        ]
        moved = x.put(-ids, y[:, 0], True), x.masked_scatter(x > 0, x * 2), x.nonzero_static(size=9)
        distances = fn.pdist(x), fn.pdist(y, 3), torch.cdist(x, y, 1), torch.cdist(x, y, math.inf)
        return reduced, moved, distances, torch.cdist(x, y + 9), torch.cov(x.T)

    def make(m, n):
        return ties(m, 4, nans=0), torch.randn(n, 4), torch.randint(m, (n,))

    check_sizes(cases, [("m", 4), ("n", 4), ("n",)], make, [(3, 5), (2, 1), (40, 29)])


def test_sizes_that_depend_on_data_under_torch_compile():
    def cases(x, ids):
        bags = fn.embedding_bag(ids.view(2, 3), x), x.histogram(3), x.corrcoef()
        return x.repeat_interleave(ids, 0), ids.unique(), ids.bincount(), bags

    inputs = torch.randn(6, 4), torch.tensor([2, 0, 5, 2, 1, 1])
    assert_same(build("torch.compile", cases, inputs, fullgraph=True)(*inputs), cases(*inputs))


@pytest.mark.parametrize("route", ROUTES)
def test_fractional_pooling(route):
    def cases(x, samples):
        flat = fn.fractional_max_pool2d(x[:, :, 0], (2, 3), (4, 3), None, True, samples[..., :2])
        return flat, fn.fractional_max_pool3d(x, 2, (1, 5, 4), None, True, samples)

    check(cases, ties(2, 3, 4, 9, 11, nans=0.05), torch.rand(2, 3, 3), route=route)


@pytest.mark.parametrize(
    ("function", "faults"),
    [
        (
            lambda x, ids: fn.embedding_bag(torch.arange(4), x, ids),
            {"must be 0": [1, 1, 2], "must ascend": [0, 2, 1], "not pass the last": [0, 1, 5]},
        ),
        (
            lambda x, ids: fn.embedding_bag(ids[None], x),
            {"index -1 is out of range": [0, -1, 1], "index 4 is out of range": [0, 4, 1]},
        ),
        (
            lambda x, ids: x[:3].repeat_interleave(ids, 0, output_size=3),
            {"must not be negative": [2, -1, 2], "add up to 4": [1, 1, 2]},
        ),
        (
            lambda x, ids: (ids.bincount(), x[0].masked_scatter(ids > 0, x[1, :2])),
            {"must not be negative": [0, -1, 2], "has only 2": [1, 1, 2]},
        ),
        (
            lambda x, ids: (torch.searchsorted(x[0], x, sorter=ids), (1 / (ids.sum() - x)).histc()),
            {"sorter is out of range": [0, -1, 2], "must be finite": [0, 0, 1]},
        ),
    ],
)
def test_bad_inputs_are_errors(function, faults):
    x, good = torch.ones(4, 3), torch.tensor([0, 1, 2])
    model = kiln.compile(Function(function), (x, good))
    for message, ids in faults.items():
        with pytest.raises(kiln.Error, match=message):
            model(x, torch.tensor(ids))
    assert_same(model(x, good), function(x, good))
