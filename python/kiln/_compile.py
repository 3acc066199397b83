"""`kiln.compile`: from a model's source to a loaded artifact."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kiln._errors import Error
from kiln._files import SourceFiles
from kiln._model import Input, Layer, Model, StrPath, as_input, check_path, check_run_options
from kiln._protobuf import serialise
from kiln._specialise import SpecialisingModel, find_deciding_inputs

if TYPE_CHECKING:
    import onnx
    import torch

Shapes = Mapping[str, Sequence[int | str]]
SCHEMES = ("int8", "fp8", "w8", "w4", "ternary", "binary")


class Source(NamedTuple):
    """What the compiler reads: one of the two kinds of contents, or else the file `name`."""

    name: str
    onnx: bytes | None = None
    mlir: str | None = None
    weights: Mapping[str, NDArray[np.uint8]] = {}
    """The elements of each `dense_resource` in `mlir`."""


@dataclass(frozen=True)
class Options:
    """The options that `kiln.compile` and the `torch.compile` backend share."""

    target: str | Sequence[str] = "native"
    device: str | None = None
    threads: int | None = None
    opt_level: int = 2
    winograd: bool = True
    tuning: StrPath | None = None
    precision: str | None = None
    quantize: str | None = None
    calibration: Iterable[Mapping[str, Any]] | None = None
    calibration_method: str = "mse"
    max_error: float | None = None

    def __post_init__(self) -> None:
        check_run_options(self.device, self.threads, None)
        names = self.target if isinstance(self.target, list | tuple) else [self.target]
        if not names or not all(isinstance(name, str) for name in names):
            raise Error(f"target must be a name such as 'avx2', or several, not {self.target!r}")
        if self.opt_level not in range(4):
            raise Error(f"opt_level must be 0 (the plain path) to 3, not {self.opt_level!r}")
        if self.precision not in (None, "f16", "bf16", "tf32"):
            raise Error(f"precision must be 'f16', 'bf16' or 'tf32', not {self.precision!r}")
        if self.tuning == "" or not isinstance(self.tuning, str | os.PathLike | None):
            raise Error(f"tuning must be the path of a file or 'none', not {self.tuning!r}")
        if self.quantize not in (None, *SCHEMES):
            raise Error(f"quantize must be one of {', '.join(SCHEMES)}, not {self.quantize!r}")
        if not self.quantize and (self.calibration is not None or self.max_error is not None):
            raise Error("calibration and max_error need a scheme, as in quantize='int8'")
        if not isinstance(self.max_error, Real | None):
            raise Error(f"max_error must be a number, not {self.max_error!r}")

    @cached_property
    def _samples(self) -> list[list[Input]] | None:
        """Goes through `calibration` once, as it may be a generator."""
        if self.calibration is None:
            return None
        given: object = self.calibration
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise Error(f"calibration must be an iterable of dicts, not a {type(given).__name__}")
        return [_read_sample(index, sample) for index, sample in enumerate(given)]

    @contextmanager
    def compile(
        self, source: Source, shapes: Shapes | None = None, report: list[Layer] | None = None
    ) -> Iterator[int]:
        """Gives the descriptor of a file that holds the artifact, and extends any `report`."""
        from kiln._isolation import run_compiler  # Running a saved model never needs it.

        fd, messages, layers = run_compiler(
            source.name,
            source.onnx,
            source.mlir,
            dict(source.weights),
            target=self.target if isinstance(self.target, str) else ",".join(self.target),
            shapes={str(name): list(map(str, dims)) for name, dims in (shapes or {}).items()},
            optimize=self.opt_level > 0,
            winograd=bool(self.winograd),
            precision=self.precision or "",
            tuning=os.fsencode(self.tuning or ""),
            quantization=(
                self.quantize or "",
                self._samples,
                str(self.calibration_method),
                None if self.max_error is None else float(self.max_error),
            ),
        )
        try:
            for message in messages:
                warnings.warn(os.fsdecode(message), stacklevel=1)
            if report is not None:
                report += [Layer(os.fsdecode(layer[0]), *layer[1:]) for layer in layers]
            yield fd
        finally:
            os.close(fd)


def compile(
    source: "StrPath | onnx.ModelProto | torch.nn.Module | torch.export.ExportedProgram",
    example_inputs: object = None,
    *,
    target: str | Sequence[str] = "native",
    device: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    precision: str | None = None,
    quantize: str | None = None,
    calibration: Iterable[Mapping[str, Any]] | None = None,
    calibration_method: str = "mse",
    max_error: float | None = None,
    opt_level: int = 2,
    winograd: bool = True,
    tuning: StrPath | None = None,
    entry: str | None = None,
) -> Model:
    """Compiles an ONNX or MLIR file, an `onnx.ModelProto`, or a PyTorch module or program.

    With several targets, as in `target="avx2,avx512"` or a list, each load picks the best.

    A module needs `example_inputs`: a tuple or dict of the arguments of its `forward`.

    `precision="f16"` or "bf16" runs the contractions of an f32 model in that type, and "tf32" lets
    a GPU use TF32 for them. Inputs and outputs keep their types.

    `quantize` is "int8", "fp8", "w8", "w4", "ternary" or "binary", and `Model.quantization` then
    reports on each layer. `calibration` holds dicts of typical inputs, from which int8 takes fixed
    ranges by "mse", "percentile" or "minmax". With `max_error`, the least accurate layers stay at
    a higher precision until the outputs' relative error is no greater.

    `shapes` overrides the dimensions of inputs, as in `{"input_ids": ("batch", 128)}`: a name is a
    dynamic size, and equal names are equal sizes. Other inputs follow where the model gives their
    dimensions the same names. `opt_level=0` takes the plain path, and
    `winograd=False` computes every 3x3 convolution directly. `tuning` is a file that `kiln tune`
    wrote, or "none"; by default, the records in the cache are used. The other options are those of
    `kiln.load`.
    """
    check_run_options(device, threads, entry)
    options = Options(
        target,
        device,
        threads,
        opt_level,
        winograd,
        tuning,
        precision,
        quantize,
        calibration,
        calibration_method,
        max_error,
    )
    _check_shapes(shapes := shapes or {})
    if _is_from_torch(source):
        from kiln._torch.module import compile_module

        return compile_module(source, example_inputs, shapes, options)
    contents = _read_source(source)
    if example_inputs is not None:
        raise Error(f"{contents.name}: error: only a PyTorch module takes example_inputs")

    def build(contents: Source) -> Model:
        report: list[Layer] = []
        with options.compile(contents, shapes, report) as fd:
            model = Model(fd, contents.name, device, threads, entry)
        model.quantization = tuple(report)
        if isinstance(source, str | os.PathLike):
            model._sources = SourceFiles(_list_source_files(Path(source).absolute()))
        return model

    try:
        return build(contents)
    except Error as error:
        deciding = find_deciding_inputs(error)
        if not deciding or not find_spec("onnx"):
            raise
    import onnx

    proto: Any = source if contents.onnx else onnx.load(contents.name, format="protobuf")
    return SpecialisingModel(proto, deciding, lambda data: build(Source(contents.name, data)))


def _is_from_torch(source: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(source, torch.nn.Module | torch.export.ExportedProgram)


def _read_source(source: object) -> Source:
    if isinstance(source, str | os.PathLike):
        check_path("compile", source)
        return Source(os.fspath(source))
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
        return Source("model.onnx", onnx=serialise(source))
    raise Error(
        f"cannot compile a {type(source).__name__}; "
        "give a path, an onnx.ModelProto, a torch.nn.Module or an ExportedProgram"
    )


def _list_source_files(path: Path) -> list[Path]:
    from kiln import _compiler

    # A pipe has nothing more to read.
    files = _compiler.list_source_files(os.fsencode(path)) if path.is_file() else []
    return [Path(os.fsdecode(file)) for file in files]


def _read_sample(index: int, sample: object) -> list[Input]:
    """Copies the arrays, as a loader may use the same ones for its next sample."""
    if not isinstance(sample, Mapping):
        kind = type(sample).__name__
        raise Error(f"calibration sample {index} must be a dict of arrays by name, not a {kind}")
    read: Callable[[str, Any], Input] = as_input
    if "torch" in sys.modules:
        from kiln._torch.tensors import as_host_input as read
    try:
        inputs = [read(name, value) for name, value in sample.items()]
    except Error as error:
        raise Error(f"calibration sample {index}: {error}") from None
    return [(name, code, array.copy()) for name, code, array in inputs]


def _check_shapes(shapes: Shapes) -> None:
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must map input names to dimensions, not {shapes!r}")
    for name, dims in shapes.items():
        if not isinstance(dims, tuple | list) or not all(
            isinstance(dim, Integral | str) for dim in dims
        ):
            raise Error(f"the shape of {name!r} must be a tuple of sizes and names, not {dims!r}")
