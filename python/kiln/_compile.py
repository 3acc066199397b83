"""`kiln.compile`: from a model's source to a loaded artifact."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.util import find_spec
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln._errors import Error
from kiln._files import SourceFiles
from kiln._model import Layer, Model, StrPath, check_path, check_run_options, check_seed
from kiln._node_definitions import NodeDefinitions
from kiln._options import Options, Shapes, Source
from kiln._protobuf import serialise
from kiln._specialise import SpecialisingModel, find_needs

if TYPE_CHECKING:
    import onnx
    import torch


def compile(
    source: "StrPath | onnx.ModelProto | Callable[..., Any] | torch.export.ExportedProgram",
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
    seed: int | None = None,
    operators: Mapping[Any, Any] | None = None,
    target_plugins: Sequence[StrPath] = (),
) -> Model:
    """Compiles an ONNX or MLIR file, an `onnx.ModelProto`, or a PyTorch module or program.

    With several targets, as in `target="avx2,avx512"` or a list, each load picks the best.
    `target_plugins` lists shared libraries that add targets.

    A function of PyTorch's tensors serves as a module. Either needs `example_inputs`: a tuple or
    dict of its arguments.

    `precision="f16"` or "bf16" runs the contractions of an f32 model in that type, and "tf32" lets
    a GPU use TF32 for them. Inputs and outputs keep their types.

    `quantize` is "int8", "fp8", "w8", "w4", "ternary" or "binary", and `Model.quantization` then
    reports on each layer. `calibration` holds dicts of typical inputs, from which int8 takes fixed
    ranges by "mse", "percentile" or "minmax". With `max_error`, the least accurate layers stay at
    a higher precision until the outputs' relative error is no greater.

    `seed` is that of the model's random numbers, and by default 0.

    `operators` defines operators that Kiln lacks, as in `{"com.acme.Mish": "mish.mlir"}`. A
    definition is an .mlir or .onnx file, an ONNX function or model, or a Python function.

    `shapes` overrides the dimensions of inputs, as in `{"input_ids": ("batch", 128)}`: a name is a
    dynamic size, and equal names are equal sizes. Other inputs follow where the model gives their
    dimensions the same names. "batch~8" also gives a typical value to choose schedules by, which
    otherwise comes from `example_inputs`.

    `opt_level=0` takes the plain path, and `winograd=False` computes every convolution and matmul
    directly. `tuning` is a file that `kiln tune` wrote, or "none"; by default, the records in the
    cache are used. The other options are those of `kiln.load`.
    """
    check_run_options(device, threads, entry)
    if seed is not None:
        check_seed(seed)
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
        operators,
        target_plugins,
    )
    check_shapes(shapes := shapes or {})
    with options.in_force():
        model = _compile(source, example_inputs, shapes, options, entry)
    if seed is not None:
        model.reseed(seed)
    return model


def _compile(
    source: Any, example_inputs: object, shapes: Shapes, options: Options, entry: str | None
) -> Model:
    if is_from_torch(source):
        from kiln._torch.definitions import Definitions
        from kiln._torch.module import compile_module

        with (defined := Definitions(options.operators)).in_force(), defined.inlining():
            model = compile_module(source, example_inputs, shapes, options)
        defined.check_all_used()
        return model
    contents = read_source(source)
    if example_inputs is not None:
        raise Error(
            f"{contents.name}: error: only a PyTorch module or function takes example_inputs"
        )

    definitions = NodeDefinitions(options.operators or {})

    def build(contents: Source, shapes: Shapes) -> Model:
        return definitions.supply(lambda found: load(contents._replace(operators=found), shapes))

    def load(contents: Source, shapes: Shapes) -> Model:
        report: list[Layer] = []
        with options.compile(contents, shapes, report) as fd:
            model = Model(fd, contents.name, options.device, options.threads, entry)
        model.quantization = tuple(report)
        if isinstance(source, str | os.PathLike):
            model._sources = find_source_files(source)
        return model

    try:
        return build(contents, shapes)
    except Error as error:
        needs = find_needs(error)
        if not needs or not find_spec("onnx"):
            raise
    import onnx

    proto: Any = source if contents.onnx else onnx.load(contents.name, format="protobuf")
    return SpecialisingModel(
        proto, needs, lambda data, fixed: build(Source(contents.name, data), {**shapes, **fixed})
    )


def is_from_torch(source: object) -> bool:
    torch = sys.modules.get("torch")
    is_function = callable(source) and not isinstance(source, type | Model)
    return torch is not None and (is_function or isinstance(source, torch.export.ExportedProgram))


def read_source(source: object) -> Source:
    if isinstance(source, str | os.PathLike):
        check_path("compile", source)
        return Source(os.fspath(source))
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
        return Source("model.onnx", onnx=serialise(source))
    raise Error(
        f"cannot compile a {type(source).__name__}; "
        "give a path, an onnx.ModelProto, a torch.nn.Module, an ExportedProgram "
        "or a function of PyTorch's tensors"
    )


def find_source_files(source: StrPath) -> SourceFiles:
    from kiln import _compiler

    # A pipe has nothing more to read.
    path = Path(source).absolute()
    files = _compiler.list_source_files(os.fsencode(path)) if path.is_file() else []
    return SourceFiles(Path(os.fsdecode(file)) for file in files)


def check_shapes(shapes: Shapes) -> None:
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must map input names to dimensions, not {shapes!r}")
    for name, dims in shapes.items():
        if not isinstance(dims, tuple | list) or not all(
            isinstance(dim, Integral | str) for dim in dims
        ):
            raise Error(f"the shape of {name!r} must be a tuple of sizes and names, not {dims!r}")
