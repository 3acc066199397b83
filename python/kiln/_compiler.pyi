"""Types of the extension module that python/Compiler.cpp defines."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kiln._inputs import Input

DYNAMIC: int

class Type: ...
class Attribute: ...
class Value: ...

class Block:
    def add_argument(self, type: Type, /) -> Value: ...

class Builder:
    block: Block
    def scalar_type(self, name: str, /) -> Type: ...
    @staticmethod
    def tensor_type(shape: Sequence[int], element: Type, /) -> Type: ...
    def number(self, type: Type, value: float, /) -> Attribute: ...
    def attributes(self, op: str, values: dict[str, Any], /) -> Attribute: ...
    def create(
        self,
        op: str,
        operands: Sequence[Sequence[Value]],
        types: Sequence[Type],
        attributes: Attribute,
        regions: Sequence[Block],
        location: str,
        /,
    ) -> list[Value]: ...
    def resource(self, key: str, type: Type, /) -> Attribute: ...
    def weight(self, resource: Attribute, location: str, /) -> Value: ...
    def add_block(self) -> Block: ...
    def add_argument(self, type: Type, attributes: dict[str, Any], /) -> Value: ...
    def finish(
        self,
        results: Sequence[Value],
        result_attributes: Sequence[dict[str, Any]],
        module_attributes: dict[str, Any],
        /,
    ) -> str: ...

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
    operators: dict[str, tuple[bytes, bytes | None, str | None, dict[str, NDArray[np.uint8]]]],
    target: str,
    shapes: dict[str, list[str]],
    optimize: bool,
    winograd: bool,
    precision: str,
    tuning: bytes,
    quantization: tuple[str, Sequence[Sequence[Input]] | None, str, float | None],
    cancellation: Cancellation,
) -> tuple[int, list[bytes], list[tuple[bytes, str, int, int, int, float, float]]]: ...
