"""Totals on the PyTorch routes neither drift nor overflow where eager PyTorch's do not."""

import torch
from torch.nn import functional as fn
from torch_support import assert_same, build, check


def test_phase_of_a_long_tone():
    steps = torch.full((240_000,), 440 / 24_000)
    check(lambda x: torch.sin(2 * torch.pi * x.cumsum(0)), steps, rtol=0, atol=5e-3)


def test_half_products_that_fit_once_scaled_or_biased():
    def cases(x, bias):
        return [
            torch.addmm(bias, x, x.T, alpha=2**-6, beta=0),
            torch.addmm(bias, x, x.T, alpha=2**-26, beta=0),
            torch.addmm(bias, x, x.T, beta=3),
            torch.baddbmm(bias, x[None], x.T[None], alpha=0.5),
            fn.linear(x, x / 2, bias),
            fn.conv1d(x[..., None], x[..., None] / 2, bias),
            (x * 2048).mean(1),
        ]

    x, bias = torch.full((4, 768), 16.0), torch.full((4,), -49152.0)
    exact = [y.half() for y in cases(x.double(), bias.double())]
    halves = x.half(), bias.half()
    assert_same(build("kiln.compile", cases, halves)(*halves), exact, rtol=0, atol=0)
