"""The edges at which a lowering could part from eager: bounds, storage, pixels and 16 bits."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as fn
from torch_support import ROUTES, Function, assert_same, build, check

import kiln

BYTES = torch.tensor([-128, -3, 0, 44, 127], dtype=torch.int8)
EXACT = {"rtol": 0, "atol": 0}


# Numbers that do not fit


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.clamp(-1000, 1000),
        lambda x: x.clamp(0, 255),
        lambda x: x.byte().clamp_max(300),
        lambda x: fn.hardtanh(x, -300, 300),
        lambda x: fn.threshold(x, 300, 1),
        lambda x: x.masked_fill(x > 0, -math.inf),
        lambda x: torch.where(x > 0, x, 300),
        lambda x: torch.full_like(x, 300),
        lambda x: fn.pad(x, (1, 0), value=300),
        lambda x: x.add(x, alpha=300),
        lambda x: x.scatter(0, torch.tensor([0]), 300),
        lambda x: x**300,
    ],
)
def test_a_bound_or_filler_beyond_the_type_is_an_error(function):
    with pytest.raises(RuntimeError, match="without overflow"):
        function(BYTES)
    with pytest.raises(kiln.Error, match=r"without overflow|cannot trace"):
        kiln.compile(Function(function), (BYTES,))


def test_the_backend_leaves_that_error_to_eager():
    compiled = torch.compile(lambda x: x.clamp(max=300), backend="kiln")
    with pytest.warns(UserWarning), pytest.raises(RuntimeError, match="without overflow"):
        compiled(BYTES)


def test_a_bound_that_is_a_size_is_checked_in_each_run():
    module = Function(lambda x: x.clamp(max=x.shape[0]))
    model = kiln.compile(module, (BYTES,), shapes={"x0": ("n",)})
    assert_same(model(BYTES), module(BYTES))
    with pytest.raises(kiln.Error, match="without overflow"):
        model(BYTES.repeat(30))


@pytest.mark.parametrize("route", ROUTES)
def test_other_numbers_wrap_as_in_eager(route):
    def cases(x, u):
        return (
            x < 300,
            u == -1,
            u > -1,
            x + 300,
            x // 300,
            u % -3,
            u.clamp(-1, 5),
            x.clamp(0.5, 300),
        )

    check(cases, BYTES, BYTES.byte(), route=route)


def test_arithmetic_at_its_edges():
    def cases(powers, flags, x):
        logarithms = powers.log2(), powers.double().log2(), (10 ** x[2:3].double().add(3)).log10()
        return logarithms, flags.sum(dtype=torch.bool), fn.threshold(x, -0.5, 1), x[:0] // x[2]

    powers = 2.0 ** torch.arange(-40, 40)
    check(cases, powers, torch.ones(256, dtype=torch.bool), BYTES, **EXACT)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x.amax(), "no maximum"), (lambda x: torch.arange(3) // x.shape[0], "by zero")],
)
def test_errors_of_an_empty_dynamic_size(function, message):
    program = torch.export.export(
        Function(function), (torch.ones(3),), dynamic_shapes=(({0: torch.export.Dim("n")},),)
    )
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(program)(torch.ones(0))


@pytest.mark.parametrize("route", ROUTES)
def test_large_values_stay_where_they_are(route):
    def cases(image, grid, x):
        ways = [("bilinear", "zeros"), ("nearest", "zeros"), ("bicubic", "reflection")]
        return [fn.grid_sample(image, grid, *way, align_corners=False) for way in ways], x.std()

    image, grid = torch.rand(1, 2, 4, 5), torch.tensor([[[[0.1, 0.2], [5, 5], [-0.7, -0.6]]]])
    image[0, :, 0, 0] = torch.tensor([math.nan, 7])
    check(cases, image, grid, torch.tensor([0, 1e20, 3]), route=route)


@pytest.mark.parametrize("update", [torch.index_add, torch.index_copy])
def test_rows_to_update_must_exist_and_fit(update):
    module, x = Function(lambda x, rows, new: update(x, 0, rows, new)), torch.rand(3, 2)
    with pytest.raises(kiln.Error, match="shape"):
        kiln.compile(module, (x, torch.tensor([0, 1]), x[:2, :1]))
    model = kiln.compile(module, (x, torch.tensor([0, 1]), x[:2]))
    with pytest.raises(kiln.Error, match="index -1 is out of range"):
        model(x, torch.tensor([0, -1]), x[:2])


def test_sizes_round_as_python_does():
    module = Function(lambda x: x.new_ones(torch.sym_int(x.shape[0] / 49 * 49)))
    model = kiln.compile(module, (torch.ones(5),), shapes={"x0": ("n",)})
    assert [len(model(torch.ones(n))) for n in (3, 4, 5)] == [int(n / 49 * 49) for n in (3, 4, 5)]


# 16-bit floats


@pytest.mark.parametrize("route", ROUTES)
def test_the_steps_of_one_operator_do_not_overflow(route):
    def cases(x, big):
        products = (
            torch.addmm(big[:4], x, x.T, alpha=2**-6, beta=1e-8),
            torch.baddbmm(big[:4], x[None], x.T[None], alpha=2**-6, beta=0),
            fn.linear(x[:, :300], x[:, :300], -big[:4]),
            fn.conv1d(x[None, :, :75], x[None, :, :75], -big[:1]),
        )
        image = big.view(1, 1, 2, 4)
        means = fn.avg_pool2d(image, 2), fn.interpolate(image, (3, 5), mode="bilinear"), big.mean()
        sums = torch.lerp(-big, big, 0.75), big.addcmul(big, big, value=1e-6)
        return products, means, sums, fn.layer_norm(big, [8]), big.std(), (big / 8).norm()

    big = torch.linspace(5e4, 6e4, 8).half()
    check(cases, torch.full((4, 768), 16.0).half(), big, route=route, rtol=2e-3, atol=2e-3)


def test_operands_are_rounded_where_eager_rounds_them():
    def cases(x, n):
        return x % 0.1, x.fmod(0.1), n - x, (x + 1) - x

    check(cases, torch.tensor([1, 2048, 6e4]).half(), torch.tensor([3, 2049, 70000]), **EXACT)


# as_strided

BASE = torch.arange(60.0)


def windows(offset):
    return lambda x: x.as_strided((3, 4), (2, 1), offset) * 2 + x.sum()


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("function", "x"),
    [
        (windows(None), BASE[5:25]),
        (windows(7), BASE[5:25]),
        (windows(0), BASE[5:25]),
        (windows(None), BASE[:3]),
        (windows(None), BASE[1::3]),
        (windows(None), BASE.view(6, 10).T),
        (lambda x: windows(None)(x[2:]), BASE[5:25]),
        (lambda x: windows(None)((x + 1)[4:10]), BASE[5:]),
        (lambda x: windows(None)(x + 1), BASE.view(6, 10).T),
        (lambda x: x.as_strided((2, 2), (x.stride(0),) * 2) + 1, BASE[1::3]),
    ],
)
def test_as_strided_reads_the_storage(route, function, x):
    check(function, x, route=route)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("offset", [None, 7])
def test_as_strided_on_another_slice_in_a_later_call(route, offset):
    function = windows(offset)
    model = build(route, function, (BASE[:20],))
    for x in (BASE[:20], BASE[9:29]):
        if route == "kiln.compile" and offset and x.storage_offset():
            with pytest.raises(kiln.Error, match="input 'x0' must lie in memory as its example"):
                model(x)
        else:
            assert_same(model(x), function(x))


@pytest.mark.parametrize("function", [windows(None), lambda x: windows(None)(x + 1)])
def test_as_strided_on_another_layout_is_an_error(function, tmp_path):
    model = kiln.compile(Function(function), (BASE.view(10, 6),))
    model.save(tmp_path / "model.kiln")
    with pytest.raises(kiln.Error, match="must lie in memory as its example"):
        model(BASE.view(6, 10).T)


def test_as_strided_beyond_an_input(tmp_path):
    model = kiln.compile(Function(windows(None)), (BASE[:3],))
    with pytest.raises(kiln.Error, match="beyond the storage of input 'x0'"):
        model(torch.ones(3))
    with pytest.raises(kiln.Error, match="a saved model cannot"):
        model.save(tmp_path / "model.kiln")


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("offset", [None, 7])
def test_as_strided_on_a_slice_that_changes(route, offset):
    def function(x):
        x.add_(100)
        x.as_strided((2,), (3,), offset).mul_(2)
        return windows(offset)(x)

    with pytest.raises(kiln.Error, match=r"in place and reads .* with as_strided"):
        build(route, function, (BASE.clone()[5:25],))(BASE.clone()[5:25])
    if route == "kiln.compile":
        model = kiln.compile(Function(function), (BASE,))
        assert_same(model(BASE.clone()), function(BASE.clone()))
    else:
        torch.compiler.reset()
        with pytest.warns(UserWarning, match="runs in eager"):
            result = torch.compile(function, backend="kiln")(BASE.clone()[5:25])
        assert_same(result, function(BASE.clone()[5:25]))


# Resizing

SCALES = [0.3, 0.7, 1.01, 1.1, 1.3, 2.01, 2.2, 3.3]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear"])
def test_fractional_scales_pick_the_pixels_of_eager(route, mode):
    def cases(*images):
        return [
            fn.interpolate(x, scale_factor=scale, mode=mode) for x in images for scale in SCALES
        ]

    small, wide = torch.rand(1, 1, 5, 23), torch.rand(1, 1, 9, 190)
    check(cases, small, wide, route=route, rtol=0, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_resizing_dynamic_sizes(dtype):
    sizes = [(1.1, "nearest"), (2.2, "nearest"), (0.7, "nearest-exact"), (1.1, "bilinear")]
    module = Function(lambda x: [fn.interpolate(x, None, *size) for size in sizes])
    model = kiln.compile(
        module, torch.ones(1, 1, 20, 30).to(dtype), shapes={"x0": (1, 1, "h", "w")}
    )
    for size in [(4, 9), (4, 170), (10, 47)]:
        x = torch.rand(1, 1, *size, dtype=dtype)
        assert_same(model(x), module(x), rtol=0, atol=1e-4)


def test_resizing_channels_last_and_other_ranks():
    def cases(last, line, volume):
        nearest = [fn.interpolate(x, scale_factor=1.1) for x in (last, line, volume)]
        return nearest, fn.interpolate(volume, scale_factor=1.3, mode="trilinear")

    last = torch.rand(1, 4, 130, 5).to(memory_format=torch.channels_last)
    check(cases, last, torch.rand(1, 2, 5), torch.rand(1, 1, 3, 5, 12), route="torch.compile")


def test_resizing_bytes_and_infinities():
    def cases(*images):
        sizes = [((13, 5), False), ((4, 20), True), ((7, 18), False)]
        return [fn.interpolate(x, n, None, "bilinear", ends) for x in images for n, ends in sizes]

    image = torch.rand(1, 3, 7, 9)
    image[..., 3, 4], image[..., 5, 6:8] = math.inf, torch.tensor([3e38, -3e38])
    check(cases, torch.randint(256, image.shape, dtype=torch.uint8), image, rtol=1e-4, atol=1e-5)


def test_tracing_leaves_the_kernels_of_pytorch_as_they_were():
    op = torch.ops.aten.upsample_nearest2d.vec
    before = dict(op.py_kernels)
    check(nn.Upsample(scale_factor=2), torch.rand(1, 1, 2, 2))
    assert op.py_kernels == before
