"""What every front end gives the compiler: a source, and the options of the compile."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kiln._errors import Error
from kiln._inputs import Input
from kiln._model import Layer, StrPath, check_path, check_run_options
from kiln._samples import read_inputs

Shapes = Mapping[str, Sequence[int | str]]
SCHEMES = ("int8", "fp8", "w8", "w4", "ternary", "binary")


class Source(NamedTuple):
    """What the compiler reads: one of the two kinds of contents, or else the file `name`."""

    name: str
    onnx: bytes | None = None
    mlir: str | None = None
    weights: Mapping[str, NDArray[np.uint8]] = {}
    """The elements of each `dense_resource` in `mlir`."""
    operators: Mapping[str, "Source"] = {}
    """The definitions of the user's own operators."""

    def flatten(self) -> tuple[Any, ...]:
        return os.fsencode(self.name), self.onnx, self.mlir, dict(self.weights)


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
    operators: Mapping[Any, Any] | None = None
    target_plugins: Sequence[StrPath] = ()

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
        if not isinstance(self.operators, Mapping | None):
            raise Error(f"operators must map names to definitions, not {self.operators!r}")
        if not isinstance(self.target_plugins, list | tuple):
            raise Error(f"target_plugins must be a list of paths, not {self.target_plugins!r}")
        for path in self.target_plugins:
            check_path("target_plugins", path)

    @staticmethod
    def current() -> "Options":
        """Those of the model that is being traced, for which its kernels are tuned."""
        return _current.get(None) or Options()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @cached_property
    def _samples(self) -> list[list[Input]] | None:
        """Goes through `calibration` once, as it may be a generator."""
        if self.calibration is None:
            return None
        given: object = self.calibration
        if isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise Error(f"calibration must be an iterable of dicts, not a {type(given).__name__}")
        return [_read_sample(index, sample) for index, sample in enumerate(given)]

    def spell_targets(self) -> str:
        """With commas between them, as on the command line."""
        return self.target if isinstance(self.target, str) else ",".join(self.target)

    def request(self, source: Source, shapes: Shapes) -> dict[str, Any]:
        """What python/Request.cpp reads."""
        return {
            "source": source.flatten(),
            "operators": {name: given.flatten() for name, given in source.operators.items()},
            "target": self.spell_targets(),
            "target_plugins": list(map(os.fsencode, self.target_plugins)),
            "shapes": {str(name): list(map(str, dims)) for name, dims in shapes.items()},
            "optimize": bool(self.opt_level > 0),
            "winograd": bool(self.winograd),
            "precision": self.precision or "",
            "tuning": os.fsencode(self.tuning or ""),
            "quantize": self.quantize or "",
            "calibration": self._samples,
            "calibration_method": str(self.calibration_method),
            "max_error": None if self.max_error is None else float(self.max_error),
        }

    @contextmanager
    def compile(
        self, source: Source, shapes: Shapes | None = None, report: list[Layer] | None = None
    ) -> Iterator[int]:
        """Gives the descriptor of a file that holds the artifact, and extends any `report`."""
        from kiln._isolation import run_compiler  # Running a saved model never needs it.

        fd, layers = run_compiler("compile", self.request(source, shapes or {}))
        try:
            if report is not None:
                report += [Layer(os.fsdecode(layer[0]), *layer[1:]) for layer in layers]
            yield fd
        finally:
            os.close(fd)


_current: ContextVar[Options] = ContextVar("options")


def _read_sample(index: int, sample: object) -> list[Input]:
    """Copies the arrays, as a loader may use the same ones for its next sample."""
    if not isinstance(sample, Mapping):
        kind = type(sample).__name__
        raise Error(f"calibration sample {index} must be a dict of arrays by name, not a {kind}")
    try:
        inputs = read_inputs(sample)
    except Error as error:
        raise Error(f"calibration sample {index}: {error}") from None
    return [(name, code, array.copy()) for name, code, array in inputs]
