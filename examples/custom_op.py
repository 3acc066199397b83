"""Registers a convolution written in MLIR as a PyTorch operator, and times it beside nn.Conv2d."""

import argparse
import statistics
import timeit
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import kiln

kernel = kiln.compile(Path(__file__).with_name("convolution.mlir"))


def run(image: Tensor, filters: Tensor) -> Tensor:
    return kernel(image, filters)


def describe(image: Tensor, filters: Tensor) -> Tensor:
    """The result's type, with which torch.compile and torch.export trace the operator."""
    return image.new_empty(image.shape[0], *kernel.outputs[0].shape[1:])


conv_relu = torch.library.custom_op("example::conv_relu", run, mutates_args=())
conv_relu.register_fake(describe)


def microseconds(function: Callable[[], object], runs: int) -> float:
    return 1e6 * statistics.median(timeit.repeat(function, number=1, repeat=runs))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: ./dev python examples/custom_op.py --runs 50"
    )
    parser.add_argument("--runs", type=int, default=200, help="the calls to time")
    runs = parser.parse_args().runs

    conv = nn.Conv2d(16, 32, 3, stride=2, padding=1, bias=False)
    image = torch.randn(32, 16, 28, 28)
    candidates: dict[str, Callable[[], Tensor]] = {
        "example::conv_relu": lambda: torch.ops.example.conv_relu(image, conv.weight),
        "nn.Conv2d + ReLU": lambda: conv(image).relu(),
    }
    with torch.inference_mode():
        torch.testing.assert_close(*(function() for function in candidates.values()))
        for name, function in candidates.items():
            print(f"{name:20}{microseconds(function, runs):8.0f} us")


if __name__ == "__main__":
    main()
