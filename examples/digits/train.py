"""Trains the demo's classifier and writes digits.onnx.

Run it with `./dev python -m examples.digits.train`.
"""

from pathlib import Path

import torch
from torch import nn

from examples.digits.glyphs import SIZE, make_digits

SAMPLES = 12_000
EPOCHS = 3
BATCH = 64


def block(inputs: int, outputs: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()]


def train(network: nn.Module) -> None:
    images, labels = map(torch.from_numpy, make_digits(SAMPLES, seed=0))
    batches = [batch for _ in range(EPOCHS) for batch in torch.randperm(SAMPLES).split(BATCH)]
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=len(batches))
    for step, batch in enumerate(batches):
        loss = nn.functional.cross_entropy(network(images[batch]), labels[batch])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {len(batches)}: loss {loss.item():.3f}")


def main() -> None:
    torch.manual_seed(0)
    network = nn.Sequential(
        *block(1, 16),
        nn.MaxPool2d(2),
        *block(16, 32),
        nn.MaxPool2d(2),
        *block(32, 32),
        nn.Flatten(),
        nn.Linear(32 * (SIZE // 4) ** 2, 10),
    )
    train(network)
    torch.onnx.export(
        network.append(nn.Softmax(dim=1)).eval(),
        (torch.zeros(1, 1, SIZE, SIZE),),
        Path(__file__).with_name("digits.onnx"),
        input_names=["image"],
        output_names=["probabilities"],
        dynamic_axes={"image": {0: "batch"}, "probabilities": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


if __name__ == "__main__":
    main()
