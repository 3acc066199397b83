"""Finds the fastest `Config` for the arguments of one launch."""

import ctypes
import functools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from kiln._errors import Error
from kiln._jit import cuda
from kiln._jit.arguments import Arguments
from kiln._jit.compiled import CompiledKernel
from kiln._jit.config import Config
from kiln._jit.records import Record
from kiln._options import Options

_SECONDS = 0.05
"""For each Config, which runs at least twice."""


@dataclass
class Trials:
    tuner: Any
    """The `Autotuner` that asks."""
    positional: tuple[Any, ...]
    named: dict[str, Any]
    get_grid: Callable[[Config], Any]
    is_made_up: bool = False
    """Whether the tensors are zeros that stand for a model's. A kernel may fail on those, and a
    `while` may never end, so it then gets the first Config that compiles."""

    def choose(self, options: Options) -> Config:
        """Each trial starts from the caller's tensors as they were, and leaves them so."""
        configs: list[Config] = self.tuner.prune(self.positional, self.named)
        if len(configs) == 1:
            return configs[0]
        key = self.tuner.get_key(self.positional, self.named)
        record = Record(self.tuner.function, self.tuner.configs, key, options.tuning)
        with _restoring(self._list_hooked()) as restore:
            recorded = None if key[0].device == "emulator" else record.read(configs)
            if recorded and isinstance(self._compile(recorded), CompiledKernel):
                return recorded
            times, refusals = {}, []
            for config in configs:
                kernel = self._compile(config)
                restore()
                if isinstance(kernel, Error):
                    refusals.append(kernel)
                elif options.tuning or not self._can_time(kernel):
                    return config
                else:
                    times[config] = self._time(config, kernel, restore)
        if not times and not self.is_made_up:
            raise refusals[-1]
        best = min(times, key=times.__getitem__, default=configs[0])
        if times.get(best, math.inf) < math.inf:
            record.write(best)
        return best

    @property
    def _given(self) -> dict[str, Any]:
        return dict(self.tuner.name(self.positional, self.named))

    def _compile(self, config: Config) -> CompiledKernel | Error:
        try:
            kernel: CompiledKernel = self.tuner.launch(
                config, self.positional, self.named, None, warmup=True
            )
        except Error as error:
            return error
        return kernel

    def _can_time(self, kernel: CompiledKernel) -> bool:
        may_hang = self.is_made_up and "scf.while" in kernel.module.text
        return kernel.model.device != "emulator" and not may_hang

    def _time(self, config: Config, kernel: CompiledKernel, restore: Callable[[], None]) -> float:
        written = {tensor.name for tensor in kernel.module.tensors if tensor.buffer.is_written}
        times: list[float] = []
        end = time.perf_counter() + _SECONDS
        with _restoring(self._select(written)) as restore_written:
            while len(times) < 2 or time.perf_counter() < end:
                try:
                    times.append(self._run(config, kernel.gpu))
                except Error:
                    if self.is_made_up:
                        return math.inf
                    raise
                restore_written()
                restore()
        return min(times)

    def _run(self, config: Config, gpu: str | None) -> float:
        tuner, given = self.tuner, self._given | config.all_kwargs()
        if config.pre_hook:
            config.pre_hook(given)
        tuner.pre_hook(given)
        named, failure = config.all_kwargs() | self.named, None
        wait: Callable[[], None] = functools.partial(cuda.synchronize, gpu) if gpu else lambda: None
        try:
            wait()
            start = time.perf_counter()
            tuner.fn.run(*self.positional, grid=self.get_grid(config), **named)
            wait()
            return time.perf_counter() - start
        except Exception as error:
            failure = error
            raise
        finally:
            if tuner.post_hook:
                tuner.post_hook(given, exception=failure)

    def _list_hooked(self) -> list[Any]:
        """What may change besides the tensors that the kernel writes."""
        tuner = self.tuner
        if tuner.has_hooks or any(config.pre_hook for config in tuner.configs):
            return self._select({*tuner.arg_names})
        return self._select({*tuner.reset_to_zero, *tuner.restore_value})

    def _select(self, names: set[str]) -> list[Any]:
        return [value for name, value in self._given.items() if name in names]


def _find_tensors(value: Any) -> Iterator[Any]:
    """Those in an argument."""
    if hasattr(value, "as_kernel_argument"):
        value = value.as_kernel_argument()
    if isinstance(value, tuple | list):
        for item in value:
            yield from _find_tensors(item)
    elif hasattr(value, "itemsize") and hasattr(value, "shape"):
        yield value


def _save(tensor: Any) -> Callable[[], object]:
    """Gives a function that puts back all from its first element to its last."""
    found = Arguments()
    if not getattr(found.add("tensor", tensor), "is_writable", False) or not found.spans[0][1]:
        return lambda: None
    address, length = found.spans[0]
    if found.gpu:
        memory = tensor.data.as_strided((length,), (1,))
        return functools.partial(memory.copy_, memory.clone())
    data = bytes((ctypes.c_char * (length * tensor.itemsize)).from_address(address))
    return functools.partial(ctypes.memmove, address, data, len(data))


@contextmanager
def _restoring(arguments: list[Any]) -> Iterator[Callable[[], None]]:
    """Gives a function that puts back what the tensors among `arguments` hold now."""
    restorers = list(map(_save, _find_tensors(arguments)))

    def restore() -> None:
        for restorer in restorers:
            restorer()

    try:
        yield restore
    finally:
        restore()
