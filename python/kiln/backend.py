"""Kiln behind ONNX's standard backend interface, which the `onnx` package's tests drive."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx
from numpy.typing import ArrayLike, NDArray
from onnx.backend.base import Backend, BackendRep, namedtupledict

from kiln._compile import compile
from kiln._errors import Error
from kiln._model import Model


class Prepared(BackendRep):
    def __init__(self, model: Model) -> None:
        self._model = model

    def run(
        self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike], **_: object
    ) -> tuple[NDArray[Any], ...]:
        """Takes the inputs by name or in order. The outputs can be indexed in either way."""
        if not isinstance(inputs, Mapping):
            names = [info.name for info in self._model.inputs]
            if len(inputs) != len(names):
                raise Error(f"got {len(inputs)} inputs, but the model takes {names}")
            inputs = dict(zip(names, inputs, strict=True))
        outputs = self._model.run(inputs)
        names = [info.name for info in self._model.outputs]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))


class KilnBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`options` are those of `kiln.compile`."""
        return Prepared(compile(model, device=device.lower(), **options))


prepare = KilnBackend.prepare
run_model = KilnBackend.run_model
supports_device = KilnBackend.supports_device
