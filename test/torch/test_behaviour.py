"""What eager PyTorch does besides computing values, by both routes."""

import copy

import pytest
import torch
from torch import nn
from torch_support import ROUTES, assert_same, build, check

import kiln

pytestmark = pytest.mark.parametrize("route", ROUTES)


def test_inputs_change_in_place(route):
    def step(x, y):
        x.mul_(2)
        y[1:, 0] += x[1:, 1]
        return x + y

    inputs = torch.randn(3, 4), torch.randn(4, 3).T
    copies = copy.deepcopy(inputs)
    model = build(route, step, inputs)
    for _ in range(2):
        assert_same((model(*inputs), inputs), (step(*copies), copies))


def test_buffers_change_in_place(route):
    module = nn.BatchNorm1d(3).train()
    reference = copy.deepcopy(module)

    class Running(nn.Module):
        def __init__(self, norm):
            super().__init__()
            self.norm = norm

        def forward(self, x):
            return self.norm(x) + self.norm.running_mean * self.norm.num_batches_tracked

    model = build(route, Running(module), (torch.randn(5, 3),))
    for x in torch.randn(3, 5, 3):
        assert_same(model(x), Running(reference)(x).detach())


def test_outputs_alias_what_they_do_in_eager(route):
    def views(x):
        y = x + 1
        return x, x[1:].T, y, y, y.view(-1)[2:], x.clone(), y.clone()

    x = torch.randn(3, 4)
    other = x.clone()
    actual, expected = build(route, views, (x,))(x), views(other)
    for position in range(len(expected)):
        actual[position].add_(1)
        expected[position].add_(1)
        assert_same((actual, x), (expected, other))


def test_inputs_of_any_layout(route):
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    big = torch.randn(2, 3, 9, 12)
    dense = big[..., :6].contiguous()
    model = build(route, module, (dense,))
    for x in (
        dense,
        dense.to(memory_format=torch.channels_last),
        big[..., 1::2],
        dense[:1].expand_as(dense),
    ):
        assert_same(model(x), module(x).detach())


def test_one_tensor_given_twice(route):
    x, y = torch.randn(2, 4)
    assert_same(build(route, torch.sub, (x, x))(x, y), x - y)


def test_empty_and_rank_0(route):
    check(lambda x, y: (x * y, x.sum(0), y + 1), torch.randn(0, 3), torch.tensor(2.0), route=route)


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_an_error(route, index):
    module, good = nn.Embedding(5, 3), torch.tensor([0, 4])
    model = build(route, module, (good,))
    with pytest.raises(kiln.Error, match=f"index {index} is out of range"):
        model(torch.tensor([1, index]))
    assert_same(model(good), module(good).detach())


def test_every_refusal_is_listed_with_its_line(route):
    class Unsupported(nn.Module):
        def forward(self, x):
            y = torch.special.bessel_j0(x)
            return torch.poisson(torch.matrix_exp(y) + 1)

    with pytest.raises(kiln.Error, match=r"3 of \d+ nodes cannot be compiled") as error:
        build(route, Unsupported(), (torch.rand(3, 3),))(torch.rand(3, 3))
    rows = str(error.value).splitlines()[1:]
    assert "aten.special_bessel_j0" in rows[0] and "matrix_exp" in rows[1] and "poisson" in rows[2]
    assert f"test_behaviour.py:{Unsupported.forward.__code__.co_firstlineno + 1}" in rows[0]
