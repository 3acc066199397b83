"""Kiln behind ONNX's standard backend interface, which the `onnx` package's tests drive."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, NDArray
from onnx import numpy_helper
from onnx.backend.base import Backend, BackendRep, namedtupledict

from kiln._compile import compile
from kiln._errors import Error
from kiln._model import Model

_NEEDS_VALUE = re.compile(r"must be known when compiling, but depends on input '(.*)';")


class Prepared(BackendRep):
    """A compiled model.

    Where an input's value decides a rank or an axis, the model is compiled when it runs, with that
    input as a constant. The latest few such builds are kept.
    """

    def __init__(self, model: onnx.ModelProto, options: Mapping[str, Any]) -> None:
        weights = {tensor.name for tensor in model.graph.initializer}
        self._names = [value.name for value in model.graph.input if value.name not in weights]
        self._source = model
        self._options = options
        self._fixed: list[str] = []
        self._compile = functools.lru_cache(maxsize=8)(self._compile_with)
        try:
            self._compile(())
        except Error as error:
            self._fix_inputs_or_raise(error)

    def run(
        self, inputs: Mapping[str, ArrayLike] | Sequence[ArrayLike], **_: object
    ) -> tuple[NDArray[Any], ...]:
        """Takes the inputs by name or in order. The outputs can be indexed in either way."""
        if not isinstance(inputs, Mapping):
            if len(inputs) != len(self._names):
                raise Error(f"got {len(inputs)} inputs, but the model takes {self._names}")
            inputs = dict(zip(self._names, inputs, strict=True))
        model = self._specialise(inputs)
        outputs = model.run({name: x for name, x in inputs.items() if name not in self._fixed})
        names = [output.name for output in self._source.graph.output]
        return namedtupledict("Outputs", names)(*(outputs[name] for name in names))

    def _specialise(self, inputs: Mapping[str, ArrayLike]) -> Model:
        # Fixing one input can uncover a later node that needs another.
        while True:
            if missing := [name for name in self._fixed if name not in inputs]:
                raise Error(f"input '{missing[0]}' is missing")
            tensors = [numpy_helper.from_array(np.asarray(inputs[n]), n) for n in self._fixed]
            try:
                return self._compile(tuple(tensor.SerializeToString() for tensor in tensors))
            except Error as error:
                self._fix_inputs_or_raise(error)

    def _fix_inputs_or_raise(self, error: Error) -> None:
        needed = sorted(set(_NEEDS_VALUE.findall(str(error))) - set(self._fixed))
        if not needed:
            raise error
        self._fixed += needed

    def _compile_with(self, constants: tuple[bytes, ...]) -> Model:
        model = self._source
        if constants:
            model = onnx.ModelProto()
            model.CopyFrom(self._source)
            model.graph.initializer.extend(map(onnx.TensorProto.FromString, constants))
        return compile(model, **self._options)


class KilnBackend(Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> Prepared:
        """`options` are those of `kiln.compile`."""
        return Prepared(model, {"device": device.lower(), **options})


prepare = KilnBackend.prepare
run_model = KilnBackend.run_model
supports_device = KilnBackend.supports_device
