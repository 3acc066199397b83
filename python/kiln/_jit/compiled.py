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
from kiln._jit import cuda, emulation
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

    def move_to(self, gpu: str) -> "LaunchOptions":
        """For tensors on that GPU."""
        return self._replace(device=gpu, target=self.target or cuda.get_target(gpu))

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
        self,
        name: str,
        module: Module,
        options: LaunchOptions,
        gpu: str | None,
        run: Callable[..., Any],
    ) -> None:
        """`gpu` is where its tensors are, unless that is the host."""
        self.gpu = gpu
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
        self._words: Any = None
        """On the GPU: the status, and then any log."""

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
            handle = self.model._model.handle()
            launcher = _runtime.Launcher(handle, self._order, threads, openmp, bool(self.gpu))
            self._launchers[team] = launcher
        self._latest = launcher
        try:
            if self.gpu:
                fault = self._launch_resident(launcher, self.gpu, buffers, numbers)
            elif self.module.prints:
                log = np.zeros(LOG_WORDS, np.int64)
                fault = launcher.launch([*buffers, (log.ctypes.data, LOG_WORDS)], numbers, None)
                self._print(log, numbers)
            else:
                fault = launcher.launch(buffers, numbers, None)
        except Error as error:
            _check_alignment(self.module, tensors)
            raise emulation.explain(error, self.name, self.module.places, numbers[:3]) from None
        if fault is None or fault[0] == _OVERLAP:
            return fault is None
        place, message, argument, _ = self.module.checks[fault[0] - 1]
        if argument is not None:
            length = tensors[argument][1]
            message = f"{self.name} {message} at element {fault[1]}, but it has {length}"
        raise place.blame(message)

    def _launch_resident(
        self, launcher: _runtime.Launcher, gpu: str, buffers: list[Span], numbers: list[int]
    ) -> tuple[int, int] | None:
        """Waits for the GPU only if the kernel asserts or prints."""
        prints = self.module.prints
        must_wait = prints or any(check.is_assertion for check in self.module.checks)
        if must_wait or self._words is None:
            self._words = cuda.create_words(gpu, 2 + LOG_WORDS * bool(prints))
        words = self._words
        log = [(words[2:].data_ptr(), LOG_WORDS)] if prints else []
        overlap = launcher.launch(buffers + log, numbers, (cuda.get_stream(gpu), words.data_ptr()))
        if overlap or not must_wait:
            return overlap
        found = words.cpu().numpy()
        if prints:
            self._print(found[2:], numbers)
        return (int(found[0]), int(found[1])) if found[0] else None

    def _print(self, log: Any, numbers: list[int]) -> None:
        for line in read_log(log, self.module.prints, numbers):
            print(line)


def _check_alignment(module: Module, tensors: list[Span]) -> None:
    """The runtime refuses these too, but cannot name them."""
    for argument, (address, _) in zip(module.tensors, tensors, strict=True):
        if address % argument.buffer.dtype.itemsize:
            raise Error(f"argument '{argument.name}' is not aligned to its elements") from None


@cache
def _import_get_team() -> Callable[[], Team | None]:
    from kiln._torch.tensors import get_team

    return get_team
