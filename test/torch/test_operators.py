"""Each family of operators against eager PyTorch. One model computes a whole dict of cases."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from torch_support import ROUTES, check

SPECIAL = [-math.inf, -2.5, -1.0, -0.5, -0.0, 0.0, 0.3, 0.5, 1.0, 1.5, 7.0, math.inf, math.nan]


def test_functions_of_one_float():
    names = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor frac
        isfinite isinf isnan log log10 log1p log2 logical_not nan_to_num neg reciprocal relu round
        rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc"""
    check(lambda x: {n: getattr(torch, n)(x) for n in names.split()}, torch.tensor(SPECIAL))


def test_activations():
    names = """celu elu gelu glu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid
        mish relu6 selu silu softplus softshrink softsign tanhshrink"""

    def cases(x):
        results = {name: getattr(fn, name)(x) for name in names.split()}
        return results, fn.gelu(x, approximate="tanh"), fn.prelu(x, x[0]), x.clamp(x[0], x[1])

    check(cases, 3 * torch.randn(5, 6))


def test_arithmetic_on_special_floats():
    names = "add sub mul div atan2 maximum minimum fmax fmod remainder pow eq ne lt ge logical_xor"
    x = torch.tensor(SPECIAL)
    check(lambda a, b: {n: getattr(torch, n)(a, b) for n in names.split()}, x[:, None], x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.int8, torch.float32])
def test_division_rounds_as_pytorch_does(dtype):
    def cases(a, b):
        return (
            a / b,
            a // b,
            a % b,
            a.fmod(b),
            a.div(b, rounding_mode="trunc"),
            a // -2,
            7 % b,
            a**3,
        )

    check(cases, torch.arange(-7, 8, dtype=dtype)[:, None], torch.tensor([-3, -1, 2, 5]).to(dtype))


def test_integers_and_booleans():
    def cases(a, b, p, q):
        bits = a & b, a | 3, a ^ b, ~a, a << b, a >> 1, a**b, 2**b, a.abs(), a.sign(), a.floor()
        logic = p + q, p * q, ~p, p ^ q, p > q, torch.maximum(p, q), p.sum(), p.any(), p.all(0)
        return bits, logic, torch.where(p, a, 0.5), fn.pad(p, (1, 2), value=1)

    a = torch.arange(-3, 4, dtype=torch.int32)[:, None]
    check(cases, a, torch.tensor([0, 1, 5], dtype=torch.int32), a > 0, torch.tensor([True, False]))


@pytest.mark.parametrize("route", ROUTES)
def test_type_promotion(route):
    def cases(u8, i64, f16, bf16, f64):
        sums = u8 + i64, u8 + 1.5, u8 * 3, f16 + bf16, f16 * f64, i64 / 2, f16 + i64, bf16 * 0.1
        others = u8 > 1.5, i64 == f16, u8.sum(), i64.sin(), torch.cat([u8, f16]), (-f16).byte()
        return sums, others, bf16.float(), f64 + u8, torch.add(i64, u8, alpha=2), 1 - bf16

    values = torch.tensor([0, 1, 2, 200])
    halves = values.half(), values.bfloat16()
    check(cases, values.byte(), values - 1, *halves, torch.tensor(0.1).double(), route=route)


def test_reductions():
    def cases(x, ties):
        sums = x.sum(), x.sum((0, -1), True), x.mean(1), x.prod(2), x.amax((0, 1)), x.min()
        spreads = x.var(1), x.std((0, 2), correction=0), torch.var_mean(x), x.norm(dim=1), x.norm(1)
        firsts = ties.argmax(), ties.argmin(1), tuple(ties.max(0, True)), tuple(ties.min(1))
        return sums, spreads, firsts, x.logsumexp(1), x[0, 0, 0].sum(0), x[:0].sum(0), x.all(())

    check(cases, torch.randn(3, 4, 5), torch.tensor([[1, 3, 3], [0, math.nan, 0], [2, 2, -1]]))


def test_scans_and_sorting():
    def cases(x, n):
        sorts = tuple(x.topk(2)), tuple(x.topk(3, 0, largest=False)), tuple(n.sort(stable=True))
        return sorts, x.cumsum(0), x.cumprod(-1), (x > 0).cumsum(1), x.argsort(0, descending=True)

    check(cases, torch.randn(4, 7), torch.randint(3, (2, 9)))


def test_views_and_copies():
    def cases(x):
        slices = x[1], x[:, -1], x[..., 1:-1:2], x[5:], x[:, -9:2], x.narrow(2, 1, 2), x.unbind(1)
        views = x.permute(2, 0, 1).reshape(-1, 4), x[:, None].expand(-1, 2, -1, -1), x.chunk(2, 2)
        windows = x.unfold(2, 3, 2), x.diagonal(1, 1, 2), x.diagonal(-1, 2, 0)
        strided = (x + 1).transpose(0, 2)[1:].as_strided((2, 3), (7, 2), 1)
        copies = (
            x.flip(0, 2),
            x.roll(2, 1),
            x.repeat(2, 1, 2, 1),
            x.tril(),
            x.repeat_interleave(2, 1),
        )
        joined = torch.cat([x, x[:, :0], x * 2], 1), torch.stack([x, x], -1)
        pads = [fn.pad(x, (2, -1), mode) for mode in ("constant", "reflect", "replicate")]
        return slices, views, windows, strided, copies, joined, pads, fn.pixel_shuffle(x[None], 1)

    check(cases, torch.randn(3, 4, 5))


def test_new_tensors():
    def cases(x):
        ranges = torch.arange(5), torch.arange(1, 0, -0.3), torch.linspace(-1, 2, 7), torch.eye(3)
        filled = torch.full((2, 3), -math.inf), x.new_ones(2), torch.zeros_like(x, dtype=torch.bool)
        return ranges, filled, x + torch.tensor([1.0, 2.0]), fn.one_hot((x > 0).long(), 3)

    check(cases, torch.randn(2))


def test_indexing():
    def cases(x, i, j):
        advanced = x[i], x[:, i, j], x[i, :, j], x[i[:, None], j], x[j, i[:, None]], x[..., -j]
        along = x.gather(1, j.expand(2, 2, 3)), x.index_select(2, j), fn.embedding(j[None], x[0])
        return advanced, along, x.take(i)

    check(cases, torch.randn(3, 4, 5), torch.tensor([2, -1, 0]), torch.tensor([1, 2, 0]))


def test_updates():
    def assign(x, index, value):
        x = x.clone()
        x[index] = value
        return x

    def cases(x, i, repeated):
        everything = slice(None)
        assigned = [
            assign(x, index, 2.0)
            for index in (
                1,
                (..., slice(1, 3)),
                (..., slice(0, 5, 2)),
                i,
                (i, everything, i),
                x > 0,
            )
        ]
        spread = repeated.expand(2, 4, 3)
        scattered = [
            x.scatter_reduce(2, spread, x, how, include_self=with_self)
            for how, with_self in (("sum", True), ("amax", False), ("mean", False), ("prod", True))
        ]
        added = x.index_add(1, repeated, x[:, :3]), x.index_put((repeated,), x, accumulate=True)
        added += (x.diagonal_scatter(x[0, :, :2], 3, 0, 2),)
        return assigned, scattered, added, x.scatter(2, spread, 1.0), x.index_fill(1, i, -1)

    check(cases, torch.randn(3, 4, 5), torch.tensor([2, 0]), torch.tensor([1, 1, 0]))


def test_sizes_that_depend_on_data():
    def cases(x):
        count = (x > 0).sum().item()
        return x[x > 0], (x > 0).nonzero(), x[x[:, 0] > 0].sum(0), x * x.max().item(), count

    check(cases, torch.randn(5, 3))


def test_masked_select():
    def cases(x):
        return x.masked_select(x > 0), x.masked_select(x[0] > 0), x[0].masked_select(x > 9)

    check(cases, torch.randn(5, 3))


@pytest.mark.parametrize("route", ROUTES)
def test_products_and_norms(route):
    def cases(x, w, v):
        products = (
            x @ w,
            x @ v,
            v @ w,
            v @ v,
            fn.linear(x, w.T, w[0]),
            torch.einsum("bij,bkj->ik", x, x),
        )
        scaled = (
            torch.addmm(w[0], x[0], w, beta=2, alpha=0.5),
            torch.baddbmm(x, x, x.mT @ x, beta=0),
        )
        norms = fn.layer_norm(x, [6], v, v), fn.layer_norm(x, [4, 6]), fn.rms_norm(x, [6], v)
        groups = fn.group_norm(x, 2, v[:4], v[2:]), fn.instance_norm(x), fn.normalize(x)
        batch = fn.batch_norm(x, v[:4], v[:4].abs())
        return products, scaled, norms, groups, batch, x.softmax(1), x.log_softmax(-1)

    check(cases, torch.randn(2, 4, 6), torch.randn(6, 3), torch.randn(6), route=route)


@pytest.mark.parametrize("route", ROUTES)
def test_attention(route):
    def cases(q, k, v, mask):
        attend = fn.scaled_dot_product_attention
        masked = attend(q, k, v, mask), attend(q, k, v, q[:, :1, :, :7], scale=0.3)
        grouped = attend(q, k[:, :2], v[:, :2], enable_gqa=True)
        ranks = attend(q[0], k[0], v[0, ..., :3], mask), attend(q[None], k[None], v[None])
        return masked, grouped, ranks, attend(q, k, v, is_causal=True)

    mask = torch.rand(5, 7) > 0.4
    mask[2] = False
    check(cases, torch.randn(2, 4, 5, 8), *torch.randn(2, 2, 4, 7, 8), mask, route=route)


class Each(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def test_convolutions():
    layers = [
        nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2),
        nn.Conv2d(4, 4, 3, padding="same", padding_mode="circular", groups=4, bias=False),
        nn.ConvTranspose2d(4, 6, 3, stride=2, padding=1, output_padding=1, groups=2),
        nn.ConvTranspose2d(4, 2, 2, stride=(3, 1), padding=2, dilation=2),
        nn.Conv3d(2, 3, 2),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, stride=3)),
    ]
    check(Each(layers), torch.randn(2, 4, 7, 9))


def test_pooling():
    layers = [
        nn.MaxPool2d(3, 2, 1),
        nn.MaxPool2d(2, 3, 1, dilation=2, ceil_mode=True),
        nn.MaxPool3d(2),
        nn.AvgPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1, count_include_pad=False),
        nn.AvgPool2d(2, divisor_override=3),
        nn.AdaptiveAvgPool2d((4, 4)),
        nn.AdaptiveMaxPool2d((3, 2)),
        nn.Sequential(nn.Flatten(2), nn.MaxPool1d(4), nn.AvgPool1d(2)),
    ]
    check(Each(layers), torch.randn(2, 3, 8, 9))


def test_resampling():
    def cases(x, grid):
        modes = ("nearest", "nearest-exact", "bilinear", "bicubic", "area")
        resized = [fn.interpolate(x, (7, 4), mode=mode) for mode in modes]
        doubled = fn.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True)
        return resized, doubled, fn.grid_sample(x, grid, align_corners=False), fn.unfold(x, 2)

    check(cases, torch.randn(1, 2, 5, 6), torch.randn(1, 3, 3, 2))


def test_recurrent_layers():
    check(Each([nn.LSTM(3, 4), nn.GRU(3, 4)]), torch.randn(3, 2, 3))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_other_floats(dtype):
    layers = nn.Sequential(nn.Linear(8, 80), nn.LayerNorm(80), nn.GELU(), nn.Softmax(-1))
    # Rounding may fall either way after each of the four layers.
    limit = {"rtol": 8 * torch.finfo(dtype).eps, "atol": 1e-12}
    check(layers.to(dtype), torch.randn(3, 8, dtype=dtype), **limit)
