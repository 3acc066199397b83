"""Transposed convolution, resizing, grid sampling and pooling, which ONNX models share."""

import math
from itertools import product

import pytest
import torch
from torch.nn import functional as fn
from torch_support import Function, assert_same, check

import kiln

BUILDS = [{}, {"opt_level": 0}, {"target": "sm_80", "device": "emulator"}]


def test_transposed_convolutions():
    """An infinity reaches only the outputs whose windows hold it."""

    def cases(line, image, volume):
        weight = torch.arange(1.0, 97).sin()
        # The window, stride, padding, output padding, groups and dilation.
        lines = [(8, 4, 2, 0, 1, 1), (7, 3, 0, 2, 2, 1), (2, 5, 1, 4, 4, 1), (5, 4, 3, 1, 1, 6)]
        return (
            [fn.conv_transpose1d(line, weight[: 8 * k].view(4, 2, k), None, *r) for k, *r in lines],
            fn.conv_transpose2d(
                image, weight[:36].view(2, 3, 3, 2), weight[:3], 2, 1, 1, 1, (1, 3)
            ),
            fn.conv_transpose3d(volume, weight[:24].view(2, 1, 2, 3, 2), None, (1, 2, 2)),
        )

    inputs = torch.randn(2, 4, 6), torch.randn(1, 2, 4, 5), torch.randn(1, 2, 2, 3, 2)
    inputs[0][0, 1, 3] = inputs[1][0, 0, 2, 2] = math.inf
    check(cases, *inputs)


def test_weights_of_dynamic_shape():
    def cases(x, w):
        return fn.conv_transpose1d(x, w, None, 3, 1, groups=2), fn.conv1d(x, w, groups=2)

    shapes = {"x0": (1, 4, "n"), "x1": (4, 2, "k")}
    model = kiln.compile(Function(cases), (torch.ones(1, 4, 9), torch.ones(4, 2, 4)), shapes=shapes)
    for length, window in [(9, 4), (6, 2)]:
        x, w = torch.randn(1, 4, length), torch.randn(4, 2, window)
        assert_same(model(x, w), cases(x, w))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
def test_cubic_and_antialiased_resizing(dtype):
    def cases(x):
        ways = [("bicubic", False), ("bicubic", True), ("bilinear", True), ("lanczos", True)]
        return [
            (
                fn.interpolate(x, (4, 29), None, mode, mode != "lanczos", antialias=antialias),
                fn.interpolate(x, None, (1.05, 0.4), mode, antialias=antialias),
            )
            for mode, antialias in ways
        ]

    x = torch.rand(1, 2, 13, 17)
    if dtype == torch.uint8:
        check(cases, (x * 256).to(dtype))
    else:
        x[0, 0, 5, 9] = math.nan
        check(cases, x)


@pytest.mark.filterwarnings("ignore:.*unit-size grids")
def test_grids():
    def cases(image, volume, flat, deep):
        paddings = ["zeros", "border", "reflection"]
        plane = fn.affine_grid(flat, [2, 1, 1, 9], True)
        space = fn.affine_grid(deep, [2, 1, 2, 3, 4], False)
        return [
            fn.grid_sample(x, grid, mode, padding, i % 2 == 0)
            for x, grid, modes in [
                (image, plane, ["bilinear", "nearest", "bicubic"]),
                (volume, space, ["bilinear"]),
            ]
            for i, (mode, padding) in enumerate(product(modes, paddings))
        ]

    images = torch.rand(2, 3, 4, 5), torch.rand(2, 2, 3, 4, 5)
    check(cases, *images, 2 * torch.randn(2, 2, 3), torch.randn(2, 3, 4))


def test_pooling_indices():
    def cases(image, volume):
        pooled = fn.max_pool2d(image, 2, return_indices=True)
        return (
            fn.max_unpool2d(*pooled, 2, output_size=image.shape),
            fn.max_pool1d(image[0], 3, 2, 1, 2, True, True),
            fn.max_pool2d(image[0], (3, 2), 2, 1, 1, True, True),
            fn.max_pool3d(volume, 2, 1, 1, return_indices=True),
            fn.adaptive_max_pool1d(image[0], 4, True),
            fn.adaptive_max_pool2d(image, (3, 9), True),
            fn.adaptive_max_pool3d(volume, 2, True),
        )

    # Few values, so that there are ties.
    image, volume = torch.randint(3, (1, 2, 7, 6)).float(), torch.randn(2, 3, 4, 5)
    image[0, 0, 2, 2:4], image[0, 1, :3, :3] = math.nan, -math.inf
    check(cases, image, volume)


def test_unpooling_checks_its_indices():
    x, indices = torch.ones(2, 1, 1), torch.tensor([4, 0]).view(2, 1, 1)
    model = kiln.compile(Function(lambda x, i: fn.max_unpool2d(x, i, 2)), (x, indices))
    with pytest.raises(kiln.Error, match="index 4 is out of range"):
        model(x, indices)


@pytest.mark.parametrize("options", BUILDS, ids=str)
def test_dynamic_images(options):
    weight = torch.randn(2, 3, 3, 4)

    def cases(x, grid):
        return (
            fn.conv_transpose2d(x, weight, stride=2, padding=1),
            fn.interpolate(x, (5, 4), mode="bicubic", antialias=True),
            fn.grid_sample(x, grid, padding_mode="reflection", align_corners=False),
            fn.max_pool2d(x, 3, 2, 1, return_indices=True),
            fn.adaptive_max_pool2d(x, 2, True),
        )

    shapes = {"x0": ("n", 2, "h", "w"), "x1": ("n", 3, 2, 2)}
    examples = torch.ones(2, 2, 8, 9), torch.ones(2, 3, 2, 2)
    model = kiln.compile(Function(cases), examples, shapes=shapes, **options)
    for batch, *size in [(2, 5, 23), (1, 11, 3), (0, 6, 6)]:
        inputs = torch.randn(batch, 2, *size), torch.randn(batch, 3, 2, 2)
        assert_same(model(*inputs), cases(*inputs))
