"""Draws digits as pen strokes with random distortion and noise, in place of a data set."""

import numpy as np
from numpy.typing import NDArray

SIZE = 28

Point = tuple[float, float]


def arc(x: float, y: float, width: float, height: float, start: int, end: int) -> list[Point]:
    """Part of an ellipse around (x, y), with angles in degrees clockwise from the right."""
    angles = np.radians(np.linspace(start, end, 10))
    return list(zip(x + width * np.cos(angles), y + height * np.sin(angles), strict=True))


# Each digit is one unbroken line in the square from (-1, -1), top left, to (1, 1).
STROKES: list[list[Point]] = [
    arc(0, 0, 0.6, 1, 0, 360),
    [(-0.35, -0.6), (0.1, -1), (0.1, 1)],
    [*arc(0, -0.5, 0.55, 0.5, 190, 400), (-0.6, 1), (0.65, 1)],
    [*arc(0, -0.5, 0.5, 0.5, 210, 450), *arc(0, 0.5, 0.6, 0.5, 270, 510)],
    [(0.3, 1), (0.3, -1), (-0.7, 0.4), (0.7, 0.4)],
    [(0.55, -1), (-0.45, -1), *arc(0, 0.4, 0.6, 0.6, 225, 510)],
    [(0.4, -1), (-0.25, -0.5), *arc(0, 0.45, 0.55, 0.55, 180, -170)],
    [(-0.6, -1), (0.6, -1), (-0.2, 1)],
    [*arc(0, -0.52, 0.45, 0.48, 90, 450), *arc(0, 0.48, 0.58, 0.52, 270, -90)],
    [*arc(0, -0.45, 0.55, 0.55, 360, 10), (0.35, 0.5), (-0.3, 1)],
]


def draw(digit: int, rng: np.random.Generator) -> NDArray[np.float32]:
    points = np.array(STROKES[digit])
    points = points + rng.normal(0, 0.05, points.shape)
    distortion = np.eye(2) + rng.normal(0, 0.15, (2, 2))
    points = 0.62 * points @ distortion + rng.normal(0, 0.08, 2)

    # As complex numbers: the distance from each pixel to the nearest point of each segment.
    line = points[:, 0] + 1j * points[:, 1]
    axis = np.linspace(-1, 1, SIZE)
    offsets = (axis + 1j * axis[:, None])[..., None] - line[:-1]
    steps = np.diff(line)
    distance = np.abs(offsets - np.clip((offsets / steps).real, 0, 1) * steps).min(axis=-1)

    ink = np.clip((rng.uniform(0.09, 0.16) - distance) / 0.07, 0, 1)
    image: NDArray[np.float32] = np.clip(ink + rng.normal(0, 0.15, ink.shape), 0, 1)
    return image.astype(np.float32)


def make_digits(count: int, seed: int) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Images of shape (count, 1, SIZE, SIZE), and the digit in each."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 10, count)
    return np.stack([draw(label, rng) for label in labels])[:, None], labels
