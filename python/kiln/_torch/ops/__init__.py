"""The lowerings of ATen operators, a family to a file. Importing one registers it."""

from kiln._torch.lowering import LOWERINGS
from kiln._torch.ops import (
    elementwise,
    indexing,
    layers,
    quantization,
    recurrent,
    reductions,
    resizing,
    shapes,
    windows,
)

__all__ = [
    "LOWERINGS",
    "elementwise",
    "indexing",
    "layers",
    "quantization",
    "recurrent",
    "reductions",
    "resizing",
    "shapes",
    "windows",
]
