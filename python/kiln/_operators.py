"""Reads a value of the `operators` option: the user's own definition of an operator."""

import os
from typing import Any

from kiln._errors import Error
from kiln._model import check_path
from kiln._options import Source
from kiln._protobuf import serialise


def read_definition(name: str, given: Any) -> Source:
    """Of any kind but a Python function."""
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        check_path(f"operator '{name}'", given)
        return Source(os.fsdecode(given))
    kind = getattr(getattr(given, "DESCRIPTOR", None), "full_name", None)
    if kind == "onnx.ModelProto":
        return Source("definition.onnx", onnx=serialise(given))
    if kind == "onnx.FunctionProto":
        import onnx

        model = onnx.ModelProto(graph=onnx.GraphProto(name="none"), functions=[given])
        return Source(f"definition.onnx:{given.name}", onnx=serialise(model))
    raise Error(
        f"operator '{name}' cannot be defined by {given!r}; give the path of an .mlir or .onnx "
        "file, an ONNX function or model, or a Python function"
    )
