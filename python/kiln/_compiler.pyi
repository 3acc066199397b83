"""Types of the extension module that python/Compiler.cpp defines."""

import numpy as np
from numpy.typing import NDArray

def compile(
    name: bytes,
    onnx: bytes | None,
    mlir: str | None,
    weights: dict[str, NDArray[np.uint8]],
    *,
    target: str,
    shapes: dict[str, list[str]],
    optimize: bool,
    winograd: bool,
    precision: str,
    tuning: bytes,
) -> tuple[int, list[bytes]]: ...
