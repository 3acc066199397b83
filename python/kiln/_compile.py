"""`kiln.compile`: from a model's source to a loaded artifact."""

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from kiln._errors import Error
from kiln._model import Model, StrPath, check_run_options

if TYPE_CHECKING:
    import onnx

Shapes = Mapping[str, Sequence[int | str]]


def compile(
    source: "StrPath | onnx.ModelProto",
    *,
    target: str = "native",
    device: str | None = None,
    threads: int | None = None,
    shapes: Shapes | None = None,
    opt_level: int = 2,
    winograd: bool = True,
    entry: str | None = None,
) -> Model:
    """Compiles an .onnx or .mlir file, or an `onnx.ModelProto`.

    `shapes` overrides the dimensions of inputs, as in `{"input_ids": ("batch", 128)}`: a name is a
    dynamic size, and equal names are equal sizes. `opt_level=0` takes the plain path, and
    `winograd=False` computes every 3x3 convolution directly. The other options are those of
    `kiln.load`.
    """
    from kiln import _compiler  # Loads LLVM, which running a saved model never needs.

    check_run_options(device, threads, entry)
    if not isinstance(target, str):
        raise Error(f"target must be a name such as 'avx2', not {target!r}")
    if opt_level not in range(4):
        raise Error(f"opt_level must be 0 (the plain path) to 3, not {opt_level!r}")
    name, contents = _read_source(source)
    fd = _compiler.compile(
        os.fsencode(name),
        contents,
        target=target,
        shapes=_shapes_as_text(shapes or {}),
        optimize=opt_level > 0,
        winograd=bool(winograd),
    )
    try:
        return Model(fd, name, threads, entry)
    finally:
        os.close(fd)


def _read_source(source: object) -> tuple[str, bytes | None]:
    """The model's name, and its contents unless the name is a path to them."""
    if isinstance(source, str | os.PathLike):
        return os.fspath(source), None
    if getattr(getattr(source, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
        return "model.onnx", source.SerializeToString()  # type: ignore[attr-defined]
    raise Error(f"cannot compile a {type(source).__name__}; give a path or an onnx.ModelProto")


def _shapes_as_text(shapes: Shapes) -> dict[str, list[str]]:
    if not isinstance(shapes, Mapping):
        raise Error(f"shapes must map input names to dimensions, not {shapes!r}")
    for name, dims in shapes.items():
        if not isinstance(dims, tuple | list) or not all(
            isinstance(dim, Integral | str) for dim in dims
        ):
            raise Error(f"the shape of {name!r} must be a tuple of sizes and names, not {dims!r}")
    return {str(name): [str(dim) for dim in dims] for name, dims in shapes.items()}
