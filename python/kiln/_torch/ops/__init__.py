"""The lowerings of ATen operators, a family to a file. Importing one registers it."""

from kiln._torch.lowering import LOWERINGS
from kiln._torch.ops import (
    distances,
    elementwise,
    floats,
    fractional_pooling,
    histograms,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    resizing,
    searches,
    segments,
    shapes,
    special,
    windows,
)

__all__ = [
    "LOWERINGS",
    "distances",
    "elementwise",
    "floats",
    "fractional_pooling",
    "histograms",
    "indexing",
    "layers",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "searches",
    "segments",
    "shapes",
    "special",
    "windows",
]
