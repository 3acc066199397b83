"""A kernel that is compiled for one kind of arguments."""

import operator
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from kiln import _runtime
from kiln._errors import Error
from kiln._jit import emulation
from kiln._jit.module import Module
from kiln._jit.printing import LOG_WORDS, read_log
from kiln._model import Model, Team, check_run_options
from kiln._options import Options, Source

Span = tuple[int, int]
"""An address, and a number of elements."""

_OVERLAP = -1


class LaunchOptions(NamedTuple):
    target: str | None = None
    device: str | None = None
    threads: int | None = None
    num_warps: int = 4
    num_stages: int = 3

    def is_for_gpu(self) -> bool:
        return self.device == "emulator" or str(self.device).startswith("cuda")

    def get_target(self) -> str:
        return self.target or ("sm_80" if self.is_for_gpu() else "native")


class _Stages(Mapping[str, str]):
    """The kernel's text after each stage, which is made when it is asked for."""

    _FLAGS = (
        *(("--stop-after", stage) for stage in ("tile", "loops", "host")),
        *(("--emit", form) for form in ("llvm", "asm")),
    )

    def __init__(self, text: str, target: str) -> None:
        self._text, self._target = text, target

    def __iter__(self) -> Iterator[str]:
        return (name for _, name in self._FLAGS)

    def __len__(self) -> int:
        return len(self._FLAGS)

    def __getitem__(self, name: str) -> str:
        from kiln._tools import run_command

        flag = {stage: flag for flag, stage in self._FLAGS}["asm" if name == "ptx" else name]
        with tempfile.TemporaryDirectory() as folder:
            source, result = Path(folder, "kernel.mlir"), Path(folder, "result")
            source.write_text(self._text)
            run_command("compile", source, "--target", self._target, flag, name, "-o", result)
            return result.read_text()


class CompiledKernel:
    """What a launch returns. `asm` maps "tile", "loops", "host", "llvm" and "asm" to its text."""

    def __init__(
        self, name: str, module: Module, options: LaunchOptions, run: Callable[..., Any]
    ) -> None:
        self._run = partial(run, **options._asdict())
        check_run_options(options.device, options.threads, None)
        self.name, self.module, self.threads = name, module, options.threads
        self.asm: Mapping[str, str] = _Stages(module.text, options.get_target())
        with Options(options.get_target()).compile(Source(name, mlir=module.text)) as fd:
            self.model = Model(fd, name, options.device, options.threads, None)
        buffers = module.buffers
        self._order = sorted(range(len(buffers)), key=lambda i: buffers[i].is_written)
        self._launchers: dict[Team | None, _runtime.Launcher] = {}
        self._latest: _runtime.Launcher | None = None

    def __getitem__(self, grid: Any) -> Callable[..., "CompiledKernel"]:
        """Launches its function again, with the same options."""
        return partial(self._run, grid=grid)

    @property
    def traffic(self) -> emulation.Traffic:
        """The accesses to memory of each line, in the latest launch on the emulator."""
        if not self._latest or self.model.device != "emulator":
            raise Error(f'{self.name} has counts only after a launch with device="emulator"')
        return emulation.read_traffic(self._latest.traffic(), self.module.places)

    def is_current(self) -> bool:
        """Whether the globals that it was traced with are still the same."""
        return all(map(operator.call, self.module.assumptions))

    def launch(self, buffers: list[Span], tensors: list[Span], numbers: list[int]) -> bool:
        """Returns False, and runs nothing, if a buffer that is written overlaps another."""
        team = None if self.threads or "torch" not in sys.modules else _import_get_team()()
        if (launcher := self._launchers.get(team)) is None:
            openmp, threads = team or (None, self.threads or 0)
            launcher = _runtime.Launcher(self.model._model.handle(), self._order, threads, openmp)
            self._launchers[team] = launcher
        self._latest = launcher
        try:
            if self.module.prints:
                log = np.zeros(LOG_WORDS, np.int64)
                fault = launcher.launch([*buffers, (log.ctypes.data, LOG_WORDS)], numbers)
                for line in read_log(log, self.module.prints, numbers):
                    print(line)
            else:
                fault = launcher.launch(buffers, numbers)
        except Error as error:
            raise emulation.explain(error, self.name, self.module.places, numbers[:3]) from None
        if fault is None or fault[0] == _OVERLAP:
            return fault is None
        place, message, argument = self.module.checks[fault[0] - 1]
        if argument is not None:
            length = tensors[argument][1]
            message = f"{self.name} {message} at element {fault[1]}, but it has {length}"
        raise place.blame(message)


@cache
def _import_get_team() -> Callable[[], Team | None]:
    from kiln._torch.tensors import get_team

    return get_team
