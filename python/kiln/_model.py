"""A loaded model: describing, running and saving it."""

import os
import sys
import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kiln import _dlpack, _runtime
from kiln._errors import Error
from kiln._files import SourceFiles
from kiln._inputs import ML_TYPES, Input, as_array, as_input, has_no_type, numpy_type
from kiln._samples import read_inputs

StrPath = str | os.PathLike[str]
Team = tuple[_runtime.OpenMP, int]
"""Another library's threads, and how many it has."""


class TensorInfo(NamedTuple):
    """An input or output. A dynamic dimension is its name, or None if it has no name."""

    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | str | None, ...]


class Kernel(NamedTuple):
    """One launch, and the nodes of the source model that it computes."""

    name: str
    nodes: tuple[str, ...]
    schedule: str


class Layer(NamedTuple):
    """What `quantize=` made of one weight. An error is the norm of a change over the tensor's."""

    name: str
    scheme: str
    """Is "float" if the weight stays as it was."""
    weights: int
    float_bytes: int
    bytes: int
    weight_error: float
    input_error: float
    """0 unless calibration has fixed the input's range."""


class Model:
    """Comes from `kiln.compile` or `kiln.load`. Any number of threads may run it at once."""

    quantization: tuple[Layer, ...] = ()
    """The quantiser's report, if `kiln.compile` has just run it."""
    _direct: _runtime.Runner | None = None
    """Takes calls on plain arrays without `_run`, where that would add nothing."""
    _device_runner: _runtime.Runner | None = None
    _keeper: _runtime.Runner | None = None
    """The runner whose context holds the state."""
    _is_on_cuda = False
    _sources = SourceFiles()

    def __init__(
        self,
        fd: int,
        name: str,
        device: str | None,
        threads: int | None,
        entry: str | None,
        mmap: bool = False,
        verify: bool = False,
    ) -> None:
        try:
            self._model = _runtime.Model(fd, device, entry, mmap)
            if mmap and verify:
                self._model.verify_weights()
        except Error as error:
            raise Error(f"{name}: error: {error}") from None
        self._name, self._entry, self._threads = name, entry, int(threads or 0)
        self._is_on_cuda = self.device.startswith("cuda")
        self._runners: dict[Team | None, _runtime.Runner] = {}
        self._input_names = [name for name, _, _ in self._model.inputs()]
        self._output_types = [type for _, type, _ in self._model.outputs()]
        # There is one copy of the state, so all calls take turns.
        self._has_state = self._model.has_state()
        self._turn: AbstractContextManager[Any] = (
            threading.Lock() if self._has_state else nullcontext()
        )
        if ML_TYPES.keys().isdisjoint(self._output_types) and not self._has_state:
            self._direct = self._get_runner(None)

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        return [TensorInfo(n, numpy_type(t), s) for n, t, s in self._model.inputs()]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        return [TensorInfo(n, numpy_type(t), s) for n, t, s in self._model.outputs()]

    @property
    def device(self) -> str:
        """Where the model runs: "cpu", "cuda:N" or "emulator"."""
        return self._model.device()

    @property
    def kernels(self) -> list[Kernel]:
        """The launches of one run, in order."""
        return [Kernel(*launch) for launch in self._model.kernels()]

    @property
    def seed(self) -> int:
        """Of the model's random numbers."""
        return self._model.seed

    def reseed(self, seed: int) -> None:
        """Starts the random numbers afresh: the same seed gives the same sequence of runs."""
        self._model.seed = check_seed(seed)

    def reset_state(self) -> None:
        """Gives the state the value that it had when compiling. Random numbers go on."""
        if self._has_state:
            with self._turn:
                self._keeper = self._keeper or self._get_runner(None)
                self._keeper.reset_state()

    def run(self, inputs: Mapping[str, ArrayLike]) -> dict[str, NDArray[Any]]:
        """Returns new arrays, in the order of `outputs`. Arrays keep their element types."""
        if self._direct and (outputs := self._direct.try_run(inputs)) is not None:
            return outputs
        if not isinstance(inputs, Mapping):
            raise Error(f"run takes a dict of arrays by name, not a {type(inputs).__name__}")
        arrays = self._run(self._convert_lists(inputs))
        return {info.name: array for info, array in zip(self.outputs, arrays, strict=True)}

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Returns the only output, or a tuple of them: PyTorch's tensors if any input is one."""
        outputs = self._direct.try_call(positional, named) if self._direct else None
        if outputs is None:
            outputs = self._call(positional, named)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def save(self, path: StrPath) -> None:
        """Writes the artifact, its seed and its present state. A failure harms no existing file."""
        check_path("save", path)
        self._sources.save_beside(path, *self._serialise())

    def __repr__(self) -> str:
        def signature(tensors: list[TensorInfo]) -> str:
            return ", ".join(f"{name}: {dtype}{list(shape)}" for name, dtype, shape in tensors)

        return f"<kiln.Model ({signature(self.inputs)}) -> ({signature(self.outputs)})>"

    def _serialise(self) -> tuple[memoryview, memoryview]:
        """The parts of the artifact, which must not outlive the model."""
        with self._turn:
            start, rest = self._model.save(self._keeper)
        return memoryview(start), rest

    def _read_inputs(self, given: Any) -> "tuple[Model, list[Input] | None]":
        """The model whose artifact serves a call with `given`, and that artifact's inputs."""
        return self, None if given is None else read_inputs(self._name_inputs(given))

    def _name_inputs(self, given: Any) -> dict[str, Any]:
        if not isinstance(given, Mapping):
            values = given if isinstance(given, tuple | list) else [given]
            if len(values) > len(self._input_names):
                raise Error(f"got {len(values)} inputs, but the model takes {self._input_names}")
            given = dict(zip(self._input_names, values, strict=False))
        return self._convert_lists(given)

    def _call(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Any]:
        if len(positional) > len(self._input_names):
            raise Error(f"got {len(positional)} inputs, but the model takes {self._input_names}")
        for name, value in zip(self._input_names, positional, strict=False):
            if name in named:
                raise Error(f"input '{name}' is given both by position and by name")
            named[name] = value
        named = self._convert_lists(named)
        torch = sys.modules.get("torch")
        if torch and any(isinstance(value, torch.Tensor) for value in named.values()):
            from kiln._torch import tensors

            return tensors.run(self, named)
        return self._run(named)

    def _convert_lists(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Python's lists and numbers have no element type, so they take their input's."""
        converted = dict(inputs)
        for name, value in inputs.items():
            if has_no_type(value) and name in self._input_names:
                dtype = self.inputs[self._input_names.index(name)].dtype
                converted[name] = as_array(name, dtype, value)
        return converted

    def _run(self, inputs: Mapping[str, ArrayLike]) -> list[NDArray[Any]]:
        if self._is_on_cuda and any(map(_dlpack.is_on_gpu, inputs.values())):
            return _dlpack.run_on_gpu(self._model, self._execute_on_device, inputs)
        arrays = self._execute([as_input(name, value) for name, value in inputs.items()])
        return [
            array if array.dtype == info.dtype else array.view(info.dtype, _dlpack.Array)
            for info, array in zip(self.outputs, arrays, strict=True)
        ]

    def _execute(self, inputs: list[Input], team: Team | None = None) -> list[NDArray[Any]]:
        """Runs on the threads of `team`, unless the model was given a number of its own."""
        with self._turn:
            return self._hand_state_to(self._get_runner(None if self._threads else team)).run(
                inputs
            )

    def _execute_on_device(self, inputs: list[Any], stream: int | None, allocate: Any) -> list[Any]:
        """Takes tensors that are in the GPU's memory."""
        with self._turn:
            if self._device_runner is None:
                self._device_runner = _runtime.Runner(
                    self._model, self._threads, None, on_device=True
                )
            return self._hand_state_to(self._device_runner).run_on_device(inputs, stream, allocate)

    def _hand_state_to(self, runner: _runtime.Runner) -> _runtime.Runner:
        if self._has_state and runner is not self._keeper:
            if self._keeper:
                runner.take_state(self._keeper)
            self._keeper = runner
        return runner

    def _get_runner(self, team: Team | None) -> _runtime.Runner:
        if team not in self._runners:
            openmp, threads = team or (None, self._threads)
            self._runners[team] = _runtime.Runner(self._model, threads, openmp)
        return self._runners[team]


def load(
    path: StrPath,
    device: str | None = None,
    threads: int | None = None,
    *,
    entry: str | None = None,
    mmap: bool = False,
    verify: bool = False,
    seed: int | None = None,
) -> Model:
    """Loads a .kiln file, which is native code: load only those you trust.

    `device` is "cpu", "cuda", "cuda:N" or "emulator", and by default follows the model's target.
    `threads` defaults to the CPUs that the process may use. `entry` picks an entry point in a model
    that has several and no `main`. `seed` replaces the file's seed of random numbers.

    The model checks the weights and keeps its own copy. With `mmap` they stay in the file, which
    processes then share and nobody may write to, and they are checked only with `verify`.
    """
    check_run_options(device, threads, entry)
    check_path("load", path)
    try:
        with Path(path).open("rb") as file:
            model = Model(file.fileno(), os.fspath(path), device, threads, entry, mmap, verify)
    except OSError as error:
        raise Error(f"{os.fspath(path)}: error: {error.strerror}") from None
    if seed is not None:
        model.reseed(seed)
    return model


loaded_drivers: list[bytes] = []
"""For the compiler's module, which runs models with a runtime of its own."""


def load_driver(path: StrPath) -> None:
    """Adds the devices of a driver plug-in to this process. It is native code: trust it first."""
    check_path("load_driver", path)
    file = os.fsencode(Path(path).absolute())
    _runtime.load_driver(file)
    loaded_drivers.append(file)


def check_seed(seed: object) -> int:
    if not (isinstance(seed, Integral) and 0 <= int(seed) < 2**64):
        raise Error(f"seed must be an integer from 0 to 2**64 - 1, not {seed!r}")
    return int(seed)


def check_path(taker: str, path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise Error(f"{taker} takes a path, not a {type(path).__name__}")
    if "\0" in os.fsdecode(path):
        raise Error(f"{taker} takes a path, which cannot hold a null character")


def check_run_options(device: object, threads: object, entry: object) -> None:
    if not isinstance(device, str | None):
        raise Error(f"device must be a name such as 'cuda:0', not {device!r}")
    _runtime.check_device_name(device)
    if threads is not None and not (isinstance(threads, Integral) and 0 < int(threads) < 2**31):
        raise Error(f"threads must be a positive integer, not {threads!r}")
    if not isinstance(entry, str | None):
        raise Error(f"entry must be a name, not {entry!r}")
