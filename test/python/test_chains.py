"""Kernels that run as one, a band of rows at a time, against NumPy."""

import subprocess

import numpy as np
import pytest
from kernels import Program
from test_convolution import conv, relu
from test_matmul import matmul
from toys import ROOT, kiln_cli

import kiln


def chain(p, folder, cache_bytes, *flags):
    """A small cache lets small tensors stand in for large ones."""
    source, scheduled, tiled = (folder / f"{name}.mlir" for name in ("p", "scheduled", "tiled"))
    source.write_text(p.text())
    kiln_cli(
        "compile", source, "--no-winograd", "--stop-after", "schedule", "-o", scheduled, *flags
    )
    passes = ["--kiln-pack-operands", "--kiln-count-work"]
    passes += [f"--kiln-cpu-chain=cache-bytes={cache_bytes}", "-o", tiled]
    subprocess.run([ROOT / "build/bin/kiln-opt", scheduled, *passes], check=True)
    return [kiln.compile(tiled, threads=threads) for threads in (1, 3)]


def count_links(model):
    return max(kernel.name.count("_then_") for kernel in model.kernels) + 1


def inverted_residual(size, window=3, group=1, dynamic=(), **geometry):
    p, fixed = Program(size[1]), Program()
    x = p.input(p.random(size[0], 5, *size[1:]), dynamic)
    x = relu(p, conv(p, x, p.constant(fixed.random(20, 5, 1, 1)), 1, dynamic), dynamic)
    filters = p.constant(fixed.random(20, group, window, window))
    x = relu(p, conv(p, x, filters, 20 // group, dynamic, **geometry), dynamic)
    p.output(conv(p, x, p.constant(fixed.random(7, 20, 1, 1)), 1, dynamic), "y")
    return p


@pytest.mark.parametrize(
    "options",
    [
        {"pads": [1, 1, 1, 1]},
        {"pads": [0, 0, 1, 1], "strides": [2, 2]},
        {"window": 5, "pads": [2, 2, 2, 2], "strides": [2, 1]},
        {"pads": [7, 1, 6, 0], "dilations": [2, 1]},
        {"group": 4},
    ],
)
def test_an_expansion_a_window_and_a_projection(tmp_path, options):
    p = inverted_residual((5, 53, 31), **options)
    for model in chain(p, tmp_path, 50_000):
        assert count_links(model) == (2 if "strides" in options else 3)
        p.check(model)


def test_one_build_serves_every_image(tmp_path):
    def program(*size):
        return inverted_residual(size, dynamic={0, 2, 3}, pads=[1, 1, 1, 1], strides=[2, 2])

    for model in chain(program(1, 1, 1), tmp_path, 80_000, "--shape", "in0=n~9,5,h~60,w~50"):
        assert count_links(model) == 3
        for size in [(0, 4, 4), (1, 1, 1), (2, 2, 9), (3, 7, 1), (1, 61, 5), (2, 33, 90)]:
            program(*size).check(model)


@pytest.mark.parametrize("head", ["norm", "concat"])
def test_a_map_and_the_products_of_an_mlp(tmp_path, head):
    def program(rows):
        p, fixed = Program(rows), Program()
        x = p.input(p.random(rows, 24), {0})
        if head == "norm":
            y = x.data / np.sqrt(np.square(x.data).mean(1, keepdims=True) + np.float32(1e-5))
            x = p.op("rms_norm {0} axes [1] epsilon 1.0e-5", [x], y, {0}, same_type=True)
        else:
            halves = [x, relu(p, x, {0})]
            x = p.op("concat {0}, {1} axis 1", halves, np.hstack([v.data for v in halves]), {0})
        x = relu(p, matmul(p, x, p.constant(fixed.random(x.data.shape[1], 70)), {0}), {0})
        p.output(matmul(p, x, p.constant(fixed.random(70, 19)), {0}), "y")
        return p

    for model in chain(program(1), tmp_path, 120_000, "--shape", "in0=rows~5000,24"):
        assert count_links(model) == 3
        for rows in (0, 1, 7, 49, 1001):
            program(rows).check(model)


def test_a_large_image_is_chained_by_default_and_counted_once(tmp_path):
    p = inverted_residual((2, 300, 200), pads=[1, 1, 1, 1])
    model = p.run(tmp_path)
    assert count_links(model) == 3
    (kernel,) = (k for k in kiln.profile(model).kernels if "_then_" in k.name)
    assert kernel.flops == 2 * 300 * 200 * (2 * 20 * (5 + 9 + 7) + 2 * 20)
    assert all(kernel.seconds > 0 for kernel in kiln.estimate(tmp_path / "program.mlir").kernels)
