"""Searches for a digit classifier that is both accurate and fast on this machine.

Optuna picks the widths, depths, windows and bits. Each candidate is trained, and its latency comes
from `kiln.estimate`, which does not run it. The plot sets that beside the measured latency.
"""

import argparse
import statistics
import timeit
from pathlib import Path

import optuna
import torch
from matplotlib.figure import Figure
from torch import nn

import kiln
from examples.digits.glyphs import make_digits

BATCH = 64
SCHEMES = {32: None, 8: "w8", 4: "w4"}
Data = tuple[torch.Tensor, torch.Tensor]


def suggest_network(trial: optuna.Trial) -> nn.Module:
    layers: list[nn.Module] = []
    channels = 1
    for stage in range(trial.suggest_int("depth", 2, 4)):
        width = trial.suggest_int(f"width{stage}", 8, 16 << stage, step=8)
        window = trial.suggest_int(f"window{stage}", 3, 5, step=2)
        stride = 2 if stage < 3 else 1
        layers += [nn.Conv2d(channels, width, window, stride, window // 2), nn.BatchNorm2d(width)]
        layers.append(nn.ReLU())
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.LazyLinear(10))


def train(network: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    network(images[:2])  # The last layer learns its size.
    batches = torch.randperm(len(labels)).split(BATCH)
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(network(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()


def evaluate(trial: optuna.Trial, training: Data, test: Data) -> tuple[float, float]:
    """The accuracy of the compiled model, and the predicted milliseconds for a batch."""
    network = suggest_network(trial)
    scheme = SCHEMES[trial.suggest_categorical("bits", list(SCHEMES))]
    train(network, *training)
    images, labels = test
    program = torch.export.export(network.eval(), (images[:BATCH],))
    predicted = kiln.estimate(program, quantize=scheme, threads=1).seconds

    model = kiln.compile(program, quantize=scheme, threads=1)
    scores = torch.cat([model(batch) for batch in images.split(BATCH)])
    times = timeit.repeat(lambda: model(images[:BATCH]), number=1, repeat=50)
    trial.set_user_attr("measured", 1e3 * statistics.median(times))
    return float((scores.argmax(1) == labels).float().mean()), 1e3 * predicted


def plot(study: optuna.Study, path: Path) -> None:
    figure = Figure(layout="tight")
    axes = figure.subplots()
    accuracy, predicted = zip(*(trial.values for trial in study.trials), strict=True)
    measured = [trial.user_attrs["measured"] for trial in study.trials]
    axes.hlines(accuracy, predicted, measured, color="lightgrey", zorder=0)
    axes.scatter(predicted, accuracy, marker="o", label="predicted")
    axes.scatter(measured, accuracy, marker="x", label="measured")
    axes.set(xlabel=f"ms for {BATCH} images, on one thread", ylabel="accuracy", xscale="log")
    axes.legend()
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="example: ./dev python -m examples.search --trials 30"
    )
    parser.add_argument("--trials", type=int, default=20, help="default: 20")
    parser.add_argument("--samples", type=int, default=6400, help="to train on (default: 6400)")
    parser.add_argument("--plot", type=Path, default="search.png", help="default: search.png")
    arguments = parser.parse_args()
    if arguments.trials < 1 or arguments.samples < 4 * BATCH:
        parser.error(f"there must be at least 1 trial and {4 * BATCH} samples")

    def draw(count: int, seed: int) -> Data:
        images, labels = make_digits(count // BATCH * BATCH, seed)
        return torch.from_numpy(images), torch.from_numpy(labels)

    torch.manual_seed(0)
    training, test = draw(arguments.samples, seed=0), draw(arguments.samples // 4, seed=1)
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    sampler = optuna.samplers.TPESampler(seed=0)
    study = optuna.create_study(directions=["maximize", "minimize"], sampler=sampler)
    study.optimize(lambda trial: evaluate(trial, training, test), arguments.trials)
    print("accuracy  predicted  measured  (ms; no other candidate beats these in both)")
    for trial in sorted(study.best_trials, key=lambda trial: trial.values[1]):
        accuracy, predicted = trial.values
        print(
            f"{accuracy:8.1%} {predicted:10.3f} {trial.user_attrs['measured']:9.3f} ", trial.params
        )
    plot(study, arguments.plot)


if __name__ == "__main__":
    main()
