"""What `kiln.check`, `profile`, `estimate` and `tune` share: any model, and its inputs."""

import dataclasses
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kiln._compile import check_shapes, find_source_files, is_from_torch, read_source
from kiln._errors import Error
from kiln._files import SourceFiles, is_artifact
from kiln._inputs import Input
from kiln._model import Model, check_run_options, check_seed, loaded_drivers
from kiln._node_definitions import NodeDefinitions
from kiln._options import Options, Source
from kiln._samples import read_inputs

if TYPE_CHECKING:
    from kiln._torch.subject import TorchSubject

_RUN_OPTIONS = {"device", "threads", "entry", "seed", "shapes"}
_COMPILE_OPTIONS = {field.name for field in dataclasses.fields(Options)} - _RUN_OPTIONS


class Subject:
    """Takes a source of `kiln.compile`, a .kiln file or a `Model`, and that function's options."""

    def __init__(self, function: str, given: Any, inputs: Any, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - _RUN_OPTIONS - _COMPILE_OPTIONS:
            raise TypeError(f"{function}() got an unexpected keyword argument '{min(unknown)}'")
        self._function, options = function, dict(options)
        self._entry, self._seed = options.pop("entry", None), options.pop("seed", None)
        self._shapes = options.pop("shapes", None) or {}
        self.options = Options(**options)
        check_run_options(None, None, self._entry)
        check_shapes(self._shapes)

        self.is_artifact = False
        self.files = SourceFiles()
        self.torch: TorchSubject | None = None
        self._artifact: bytes | None = None
        self._inputs: list[Input] | None
        if isinstance(given, Model):
            self._take_model(given, inputs)
        elif is_from_torch(given):
            self._take_torch(given, inputs)
        else:
            self._take_onnx_or_file(given, inputs)
        if self.is_artifact and (late := options.keys() & _COMPILE_OPTIONS):
            raise Error(f"{self.name} is already compiled, so it takes no '{min(late)}'")

    @property
    def name(self) -> str:
        return self._source.name

    def run(self, *arguments: Any) -> dict[str, str]:
        """Gives the forms of the report: "text", "json" and any others."""
        from kiln._isolation import run_compiler  # Running a saved model never needs it.

        def attempt(operators: Mapping[str, Source]) -> dict[str, str]:
            source = self._source if self.torch else self._source._replace(operators=operators)
            request = self.options.request(source, self._shapes) | {
                "is_artifact": self.is_artifact,
                "artifact": self._artifact,
                "inputs": self._inputs,
                "entry": self._entry or "",
                "device": self.options.device or "",
                "drivers": loaded_drivers,
                "threads": int(self.options.threads or 0),
                "seed": None if self._seed is None else check_seed(self._seed),
            }
            _, forms = run_compiler(self._function, request, *arguments)
            return {form: text.decode(errors="replace") for form, text in forms.items()}

        definitions = NodeDefinitions({} if self.torch else self.options.operators or {})
        with self.options.in_force():
            return definitions.supply(attempt)

    def _take_model(self, given: Model, inputs: Any) -> None:
        model, self._inputs = given._read_inputs(inputs)
        self._source, self.files, self.is_artifact = Source(model._name), model._sources, True
        self._artifact = b"".join(model._serialise())
        self._entry = self._entry or model._entry
        self.options = dataclasses.replace(
            self.options,
            device=self.options.device or model.device,
            threads=self.options.threads or model._threads or None,
        )

    def _take_torch(self, given: Any, inputs: Any) -> None:
        from kiln._torch.subject import TorchSubject

        self.torch = TorchSubject(given, inputs, self._shapes, self.options)
        self._source, self._inputs, self._shapes = self.torch.source, self.torch.inputs, {}

    def _take_onnx_or_file(self, given: Any, inputs: Any) -> None:
        self._source = given if isinstance(given, Source) else read_source(given)
        self._inputs = None if inputs is None else read_arrays(inputs)
        if isinstance(given, str | os.PathLike):
            self.is_artifact = is_artifact(Path(given))
            self.files = (
                SourceFiles([Path(given)]) if self.is_artifact else find_source_files(given)
            )


def read_arrays(given: Any) -> list[Input]:
    """From a mapping, or else without names from a sequence or from one array."""
    if isinstance(given, Mapping):
        return read_inputs(given)
    values = given if isinstance(given, tuple | list) else [given]
    numbered = read_inputs({str(position): value for position, value in enumerate(values)})
    return [("", code, array) for _, code, array in numbered]


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Prints as the command does. Its fields are the keys of the command's JSON."""

    _forms: Mapping[str, str] = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return self._forms["text"].rstrip()

    def to_dict(self) -> dict[str, Any]:
        """What the command prints with `--json`."""
        return dict(json.loads(self._forms["json"]))
