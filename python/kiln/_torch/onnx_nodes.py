"""Traces the Python function that defines an ONNX operator, for one node."""

import inspect
import json
from collections.abc import Callable
from typing import Any

import torch

from kiln._errors import Error
from kiln._options import Source
from kiln._torch.export import trace_module
from kiln._torch.module import import_function
from kiln._torch.types import DTYPES

# What a dynamic size is while tracing. It has many divisors, for a function that splits it.
_EXAMPLE_SIZE = 24


def trace_for_node(name: str, function: Callable[..., Any], node: str, number: int) -> Source:
    """`node` is the compiler's description of it, and `number` differs for each trace."""
    name = f"operator '{name}'"
    described = json.loads(node, object_hook=_read_float)
    inputs, attributes = described["inputs"], described["attributes"]
    try:
        inspect.signature(function).bind(*inputs, **attributes)
    except ValueError:
        pass  # A built-in function has no signature to check.
    except TypeError as error:
        raise Error(
            f"{name}: error: its function cannot take {len(inputs)} inputs and the attributes "
            f"{list(attributes)}: {error}"
        ) from None

    class Node(torch.nn.Module):
        def forward(self, *input: torch.Tensor) -> Any:
            tensors = iter(input)
            return function(*(given and next(tensors) for given in inputs), **attributes)

    present = [given for given in inputs if given]
    examples = tuple(
        torch.ones([_EXAMPLE_SIZE if isinstance(n, str) else n for n in shape], dtype=DTYPES[type])
        for type, shape in present
    )
    shapes = {f"input{position}": shape for position, (_, shape) in enumerate(present)}
    source = import_function(trace_module(Node(), examples, shapes, name), {})
    # One compile holds all the traces, so their weights need different keys.
    prefix = f"trace{number}_"
    return source._replace(
        mlir=str(source.mlir).replace("dense_resource<", f"dense_resource<{prefix}"),
        weights={prefix + key: value for key, value in source.weights.items()},
    )


def _read_float(entries: dict[str, Any]) -> Any:
    return float(entries["=float"]) if "=float" in entries else entries
