"""ONNX models in which the value of an input decides a rank or an axis, or its shape a rank."""

import functools
import itertools
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from kiln._errors import Error
from kiln._inputs import Input
from kiln._model import Kernel, Model, StrPath, Team, TensorInfo, check_seed
from kiln._options import Shapes
from kiln._protobuf import serialise
from kiln._samples import read_inputs

if TYPE_CHECKING:
    import onnx

_NEEDS_VALUE = re.compile(r"must be known when compiling, but depends on input '(.*)';")
_NEEDS_SHAPES = re.compile(r"differ in rank must be known when compiling, but depends on a dynamic")
_BUILDS_KEPT = 8
_SEED_STEP = 0x9E3779B97F4A7C15
"""Between the seeds of builds, which must not repeat each other's random numbers."""


class Needs(NamedTuple):
    """What the compiler asks to know of the inputs."""

    values: frozenset[str]
    shapes: bool

    def __str__(self) -> str:
        return f"value of input '{min(self.values)}'" if self.values else "shape of its inputs"


def find_needs(error: Error) -> Needs | None:
    """None if the compiler has any other complaint."""
    lines = str(error).splitlines()
    found = [_NEEDS_VALUE.search(x) or _NEEDS_SHAPES.search(x) for x in lines[1:] or lines]
    if not all(found):
        return None
    values = [match[1] for match in found if match and match.re is _NEEDS_VALUE]
    return Needs(frozenset(values), shapes=len(values) < len(found))


class SpecialisingModel(Model):
    """Compiles when it runs, with what it needs of the inputs fixed, and keeps a few builds."""

    def __init__(
        self, source: "onnx.ModelProto", needs: Needs, compile: Callable[[bytes, Shapes], Model]
    ) -> None:
        weights = {tensor.name for tensor in source.graph.initializer}
        self.inputs = [_describe(v) for v in source.graph.input if v.name not in weights]
        self._input_names = [info.name for info in self.inputs]
        self._latest: Model | None = None
        self._needs = needs
        # Protobuf merges messages that are joined, so a build needs no copy of the parsed model.
        contents = serialise(source)
        self._build = functools.lru_cache(_BUILDS_KEPT)(
            lambda extra, shapes: compile(contents + extra, dict(shapes))
        )
        self.reseed(0)

    @property
    def seed(self) -> int:
        return self._seed

    def reseed(self, seed: int) -> None:
        self._seed = check_seed(seed)
        self._seeds = itertools.count(self._seed, _SEED_STEP)
        self._seeded: WeakSet[Model] = WeakSet()

    def reset_state(self) -> None:
        """An ONNX model has none."""

    @property
    def outputs(self) -> list[TensorInfo]:
        return self._latest_build().outputs

    @property
    def device(self) -> str:
        return self._latest_build().device

    @property
    def kernels(self) -> list[Kernel]:
        return self._latest_build().kernels

    def _latest_build(self) -> Model:
        if self._latest is None:
            raise Error(f"the model depends on the {self._needs}; run it first")
        return self._latest

    def save(self, path: StrPath) -> None:
        remedy = "make that input an initializer" if self._needs.values else "give fixed shapes"
        raise Error(f"cannot save a model that is compiled anew for each {self._needs}; {remedy}")

    def _execute_on_device(self, inputs: list[Any], stream: int | None, allocate: Any) -> NoReturn:
        raise Error(
            f"the model is compiled anew for each {self._needs}, so its inputs must be on the CPU"
        )

    def _read_inputs(self, given: Any) -> tuple[Model, list[Input]]:
        if given is None:
            raise Error(f"the model is compiled anew for each {self._needs}, so it needs inputs")
        return self._specialise(read_inputs(self._name_inputs(given)))

    def _execute(self, inputs: list[Input], team: Team | None = None) -> list[NDArray[Any]]:
        model, others = self._specialise(inputs)
        return model._execute(others, team)

    def _specialise(self, inputs: list[Input]) -> tuple[Model, list[Input]]:
        """The build for `inputs`, and those of them that it still takes."""
        needs = self._needs
        # Fixing one input can uncover a later node that needs another.
        while True:
            constants = self._as_initializers(needs.values, inputs)
            others = [given for given in inputs if given[0] not in needs.values]
            shapes = tuple((name, array.shape) for name, _, array in others if needs.shapes)
            try:
                model = self._build(constants, shapes)
                break
            except Error as error:
                more = find_needs(error) or needs
                wider = Needs(needs.values | more.values, needs.shapes or more.shapes)
                if wider == needs:
                    raise
                needs = self._needs = wider
        if model not in self._seeded:
            model.reseed(next(self._seeds) % 2**64)
            self._seeded.add(model)
        self._latest, self._output_types = model, model._output_types
        return model, others

    def _as_initializers(self, names: frozenset[str], inputs: list[Input]) -> bytes:
        import onnx

        arrays = {name: array for name, _, array in inputs}
        extra = onnx.ModelProto()
        for name, dtype, _ in (info for info in self.inputs if info.name in names):
            if name not in arrays:
                raise Error(f"input '{name}' is missing")
            if arrays[name].dtype != dtype:
                raise Error(f"input '{name}' must be {dtype}, not {arrays[name].dtype}")
            extra.graph.initializer.append(onnx.numpy_helper.from_array(arrays[name], name))
        return bytes(extra.SerializeToString())


def _describe(value: "onnx.ValueInfoProto") -> TensorInfo:
    import onnx

    tensor = value.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type))
    return TensorInfo(value.name, dtype, shape)
