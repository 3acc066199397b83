"""Trains a digit classifier with `BitLinear`, and compares it with f32, f16 and int8."""

import argparse
import statistics
import tempfile
import timeit
from pathlib import Path

import torch
from torch import Tensor, nn

import kiln
from examples.digits.glyphs import SIZE, make_digits
from kiln.nn import BitLinear

BATCH = 64


def train(
    layer: type[nn.Linear], width: int, steps: int, images: Tensor, labels: Tensor
) -> nn.Module:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten())
    for inputs in SIZE * SIZE, width:
        network.extend([layer(inputs, width), nn.LayerNorm(width), nn.ReLU()])
    network.append(layer(width, 10))
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=steps)
    for batch in torch.randint(len(images), (steps, BATCH)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()
    return network.eval()


def describe(model: kiln.Model, images: Tensor, labels: Tensor) -> str:
    singles = images.numpy()[:, None]
    right = sum(
        model(image).argmax() == label for image, label in zip(singles, labels, strict=True)
    )
    seconds = statistics.median(timeit.repeat(lambda: model(singles[0]), number=1, repeat=500))
    with tempfile.TemporaryDirectory() as folder:
        model.save(path := Path(folder) / "model.kiln")
        size = path.stat().st_size
    return f"{right / len(labels):10.1%}{size / 1e3:10.0f}{seconds * 1e6:12.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: ./dev python -m examples.bitlinear --width 512"
    )
    parser.add_argument("--width", type=int, default=1024, help="of the hidden layers")
    parser.add_argument("--steps", type=int, default=600, help="of training")
    parser.add_argument("--samples", type=int, default=8000, help="the digits to train on")
    arguments = parser.parse_args()

    images, labels = map(torch.from_numpy, make_digits(arguments.samples, seed=0))
    unseen, answers = map(torch.from_numpy, make_digits(arguments.samples // 8, seed=1))
    plain, ternary = (
        train(layer, arguments.width, arguments.steps, images, labels)
        for layer in (nn.Linear, BitLinear)
    )
    example = (images[:1],)
    samples = [{"input": image} for image in images[:100].split(1)]
    models = {
        "f32": kiln.compile(plain, example, threads=1),
        "f16": kiln.compile(plain, example, threads=1, precision="f16"),
        "int8": kiln.compile(plain, example, threads=1, quantize="int8", calibration=samples),
        "BitLinear": kiln.compile(ternary, example, threads=1),
    }
    print(f"{'':10}{'accuracy':>10}{'file, kB':>10}{'image, us':>12}")
    for name, model in models.items():
        print(f"{name:10}{describe(model, unseen, answers)}")


if __name__ == "__main__":
    main()
