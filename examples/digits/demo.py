"""Compiles a small digit classifier and runs it on digits it has not seen: `./dev demo`."""

import statistics
import time
import timeit
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kiln
from examples.digits.glyphs import SIZE, make_digits

SHADES = np.array(list("  .+#@"))


def print_predictions(images: NDArray[np.float32], probabilities: NDArray[np.float32]) -> None:
    """Draws the images side by side at half size, each above what the model makes of it."""
    half = SIZE // 2
    small = images.reshape(-1, half, 2, half, 2).mean(axis=(2, 4))
    for row in np.hstack(list(small)):
        print("".join(SHADES[(row * (len(SHADES) - 1)).round().astype(int)]).rstrip())
    print("".join(f"{p.argmax()} ({p.max():.0%})".center(half) for p in probabilities).rstrip())


def median_milliseconds(model: kiln.Model, images: NDArray[np.float32]) -> float:
    return 1e3 * statistics.median(timeit.repeat(lambda: model(images), number=1, repeat=100))


def main() -> None:
    path = Path(__file__).with_name("digits.onnx")
    start = time.perf_counter()
    model = kiln.compile(path)
    print(f"Compiled {path.name} in {time.perf_counter() - start:.2f} s")
    print(model)

    print("\nKernels")
    for kernel in model.kernels:
        print(f"  {kernel.name:<28} {', '.join(kernel.nodes)}")

    images, labels = make_digits(1000, seed=1)  # Training used seed 0.
    probabilities = model(images)
    print("\nPredictions")
    print_predictions(images[:5], probabilities[:5])
    accuracy = np.mean(probabilities.argmax(axis=1) == labels)
    print(f"\nAccuracy  {accuracy:.1%} on {len(labels)} newly drawn digits")
    for batch in (1, 64):
        print(f"Latency   {median_milliseconds(model, images[:batch]):.3f} ms at batch {batch}")


if __name__ == "__main__":
    main()
