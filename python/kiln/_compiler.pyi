"""Types of the extension module that python/Compiler.cpp defines."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kiln._model import Input

class Cancellation:
    def request(self) -> None: ...

def hash(data: NDArray[np.uint8], /) -> tuple[int, int]: ...
def abort_when_out_of_memory() -> None: ...
def run_kiln(words: list[bytes], /) -> int: ...
def run_kiln_opt(words: list[bytes], /) -> int: ...
def list_source_files(path: bytes, /) -> list[bytes]: ...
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
    quantization: tuple[str, Sequence[Sequence[Input]] | None, str, float | None],
    cancellation: Cancellation,
) -> tuple[int, list[bytes], list[tuple[bytes, str, int, int, int, float, float]]]: ...
