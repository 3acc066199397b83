"""Describes a use of one operator, and builds its ONNX model and inputs."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

USUAL_OPSET = 21


@dataclass(frozen=True)
class Random:
    """A tensor of numbers from `low` up to `high`. A weight is stored in the model."""

    shape: tuple[int, ...]
    low: float
    high: float
    dtype: DTypeLike
    is_weight: bool = False

    def draw(self, rng: np.random.Generator) -> NDArray[Any]:
        values = rng.uniform(self.low, self.high, self.shape)
        is_float = np.issubdtype(self.dtype, np.floating)
        return np.asarray(values if is_float else np.floor(values), self.dtype)


def given(*shape: int, low: float = -3, high: float = 3, dtype: DTypeLike = np.float32) -> Random:
    return Random(shape, low, high, dtype)


def weight(
    *shape: int, low: float = -0.1, high: float = 0.1, dtype: DTypeLike = np.float32
) -> Random:
    return Random(shape, low, high, dtype, is_weight=True)


def indices(*shape: int, below: int, dtype: DTypeLike = np.int64) -> Random:
    return Random(shape, 0, below, dtype)


class Case:
    def __init__(
        self,
        operator: str,
        *operands: Any,
        note: str = "",
        outputs: int = 1,
        since: int = USUAL_OPSET,
        **attributes: Any,
    ) -> None:
        """An operand is a `Random`, None to omit it, or a constant. `since` is the opset."""
        self.operator, self.operands, self.attributes = operator, operands, attributes
        self.name = f"{operator}, {note}" if note else operator
        self.outputs, self.opset = outputs, since

    def build(self, is_dynamic: bool) -> tuple[onnx.ModelProto, dict[str, NDArray[Any]]]:
        """In a dynamic model, each dimension of each input has a name of its own."""
        rng = np.random.default_rng(0)
        names = [f"x{i}" if x is not None else "" for i, x in enumerate(self.operands)]
        feeds, stored = {}, []
        for name, operand in zip(names, self.operands, strict=True):
            if isinstance(operand, Random) and not operand.is_weight:
                feeds[name] = operand.draw(rng)
            elif operand is not None:
                value = operand.draw(rng) if isinstance(operand, Random) else np.asarray(operand)
                stored.append(numpy_helper.from_array(value, name))
        inputs = [
            helper.make_tensor_value_info(
                name,
                helper.np_dtype_to_tensor_dtype(x.dtype),
                [f"{name}_{axis}" for axis in range(x.ndim)] if is_dynamic else x.shape,
            )
            for name, x in feeds.items()
        ]
        results = [f"y{i}" for i in range(self.outputs)]
        domain, _, operator = self.operator.rpartition(".")
        node = helper.make_node(operator, names, results, domain=domain, **self.attributes)
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        opsets = {"": self.opset} | ({domain: 1} if domain else {})
        model = helper.make_model(
            helper.make_graph([node], operator, inputs, outputs, stored),
            opset_imports=[helper.make_opsetid(*entry) for entry in opsets.items()],
            ir_version=10,
        )
        return model, feeds
