"""The tuning record that keeps a choice of `kiln.autotune` for later processes."""

import os
import platform
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from kiln._errors import Error
from kiln._isolation import run_compiler
from kiln._jit import environment, types
from kiln._jit.compiled import LaunchOptions
from kiln._jit.config import Config
from kiln._jit.function import JITFunction
from kiln._options import Options, Source


class Record:
    def __init__(
        self, kernel: JITFunction, configs: Sequence[Config], key: tuple[Any, ...], tuning: Any
    ) -> None:
        """`key` is the tuner's own, and `tuning` is as for `kiln.compile`."""
        options, *values = key
        request = Options(options.get_target(), tuning=tuning).request
        self._request = request(Source(kernel.__name__), {})
        self._signature = ", ".join(map(_spell, values))
        choices = list(map(_spell_config, configs))
        self._context = repr([_list_sources(kernel), choices, _describe_machine(options)])

    def read(self, configs: Sequence[Config]) -> Config | None:
        """The record only picks one of `configs`, so no damage to it can change a result."""
        _, choice = run_compiler("read_choice", self._request, self._signature, self._context)
        return next((c for c in configs if _spell_config(c).encode() == choice), None)

    def write(self, config: Config) -> None:
        arguments = self._signature, self._context, _spell_config(config)
        try:
            run_compiler("write_choice", self._request, *arguments)
        except Error as error:
            warnings.warn(str(error).replace(": error: ", ": warning: ", 1), stacklevel=1)


def _spell(value: Any) -> str:
    """The same in every process, so with no address in it."""
    value = types.unwrap(value)
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_spell, value))})"
    if isinstance(value, str):
        return ascii(value)[1:-1]
    if hasattr(value, "__name__") or " at 0x" in repr(value):
        return _spell(getattr(value, "__name__", type(value).__name__))
    return ascii(value)


def _spell_config(config: Config) -> str:
    parts = config.all_kwargs() | ({"pre_hook": config.pre_hook} if config.pre_hook else {})
    return ", ".join(f"{_spell(name)}={_spell(value)}" for name, value in parts.items())


def _list_sources(kernel: JITFunction) -> list[str]:
    """The text of a kernel and of those that it calls, and the values of their globals."""
    pending, found = [kernel], []
    token = environment.assumptions.set([])
    try:
        for each in pending:
            found.append("".join(each.source.lines))
            for name, value in sorted(environment.capture(each.source).items()):
                found.append(f"{name}={_spell(value)}")
                if isinstance(value, JITFunction) and value not in pending:
                    pending.append(value)
    finally:
        environment.assumptions.reset(token)
    return found


def _describe_machine(options: LaunchOptions) -> tuple[Any, ...]:
    """The compiler adds the target and this CPU. Only the host's name tells GPUs apart."""
    torch = sys.modules.get("torch")
    threads = options.threads or (
        torch.get_num_threads() if torch else len(os.sched_getaffinity(0))
    )
    is_on_cpu = options.device == "cpu" or not (options.device or options.target)
    return (threads,) if is_on_cpu else (threads, options.device, platform.node())
