"""Decorators that choose a kernel's constexprs: `heuristics` by a rule, `autotune` by timing."""

import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from kiln._errors import Error
from kiln._jit.config import Config
from kiln._jit.function import JITFunction, Launchable, is_tracing
from kiln._jit.trials import Trials
from kiln._options import Options


def do_bench(
    fn: Callable[[], Any],
    warmup: float = 25,
    rep: float = 100,
    grad_to_none: Iterable[Any] | None = None,
    quantiles: Sequence[float] | None = None,
    return_mode: str = "mean",
) -> Any:
    """The milliseconds that `fn` takes. It runs for `warmup` ms, and is then timed for `rep` ms."""

    def repeat(milliseconds: float) -> list[float]:
        times: list[float] = []
        end = time.perf_counter() + milliseconds / 1e3
        while not times or time.perf_counter() < end:
            for tensor in grad_to_none or ():
                tensor.grad = None
            start = time.perf_counter()
            fn()
            if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
                torch.cuda.synchronize()
            times.append(1e3 * (time.perf_counter() - start))
        return times

    repeat(warmup)
    times = repeat(rep)
    if quantiles is not None:
        found = np.quantile(times, quantiles).tolist()
        return found[0] if len(found) == 1 else found
    summaries: dict[str, Callable[[list[float]], Any]] = {
        "mean": statistics.fmean,
        "median": statistics.median,
        "min": min,
        "max": max,
        "all": list,
    }
    if return_mode not in summaries:
        raise Error(f"return_mode must be one of {', '.join(summaries)}, not {return_mode!r}")
    return summaries[return_mode](times)


class _Decorated(Launchable):
    def __init__(self, fn: Launchable) -> None:
        if not isinstance(fn, Launchable):
            raise Error("autotune and heuristics go above @kiln.jit")
        self.fn, self.arg_names = fn, fn.arg_names
        self.function: JITFunction = fn if isinstance(fn, JITFunction) else fn.function  # type: ignore[attr-defined]

    def name(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.arg_names, positional, strict=False)) | named


class Heuristics(_Decorated):
    def __init__(self, fn: Launchable, values: Mapping[str, Callable[[Any], Any]]) -> None:
        super().__init__(fn)
        self.values = values

    def extend(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        for name, rule in self.values.items():
            named = named | {name: rule(self.name(positional, named))}
        return named

    def run(self, /, *positional: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        return self.fn.run(*positional, grid=grid, warmup=warmup, **self.extend(positional, named))


class Autotuner(_Decorated):
    best_config: Config

    def __init__(
        self,
        fn: Launchable,
        configs: Sequence[Config],
        key: Sequence[str],
        prune_configs_by: Mapping[str, Any] | None = None,
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Callable[..., None] | None = None,
        post_hook: Callable[..., None] | None = None,
        **hints: Any,
    ) -> None:
        super().__init__(fn)
        self.configs, self.keys = list(configs) or [Config({})], key
        self.pruning = prune_configs_by or {}
        self.reset_to_zero, self.restore_value = reset_to_zero or (), restore_value or ()
        self.pre_hook, self.post_hook = pre_hook or self._reset, post_hook
        self.has_hooks = bool(pre_hook or post_hook)
        self.cache: dict[Any, Config] = {}
        if unknown := {*self.reset_to_zero, *self.restore_value} - {*self.arg_names}:
            raise Error(f"{self.function.__name__} has no argument '{min(unknown)}' to reset")

    def run(self, /, *positional: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        if is_tracing():
            from kiln._torch.launches import choose_config

            chosen = choose_config(self, positional, named, grid)
            return self.launch(chosen, positional, named, grid, warmup)
        key = self.get_key(positional, named)
        if (config := self.cache.get(key)) is None:
            trials = Trials(self, positional, named, lambda _: grid)
            config = self.cache[key] = trials.choose(Options())
            # As in Triton after tuning, and whether or not a record has spared us that.
            if len(self.configs) > 1 and not warmup:
                self.pre_hook(self.name(positional, named) | config.all_kwargs(), reset_only=True)
        self.best_config = config
        return self.launch(config, positional, named, grid, warmup)

    def choose_for_model(
        self,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        get_grid: Callable[[Config], Any],
        options: Options,
    ) -> Config:
        """The tensors are made up. A real launch knows better, and does not take this choice."""
        key = self.get_key(positional, named)
        own = key, options.tuning
        if key not in self.cache and own not in self.cache:
            trials = Trials(self, positional, named, get_grid, is_made_up=True)
            self.cache[own] = trials.choose(options)
        self.best_config = self.cache.get(key) or self.cache[own]
        return self.best_config

    def launch(
        self,
        config: Config,
        positional: tuple[Any, ...],
        named: dict[str, Any],
        grid: Any,
        warmup: bool = False,
    ) -> Any:
        chosen = config.all_kwargs()
        for name in config.kwargs:
            if name in named or name in self.arg_names[: len(positional)]:
                raise Error(f"'{name}' is given both by the launch and by a Config")
        if config.pre_hook:
            config.pre_hook(self.name(positional, named) | chosen)
        return self.fn.run(*positional, grid=grid, warmup=warmup, **(chosen | named))

    def get_key(self, positional: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        """The options of the launch, the values that `key` names, and the tensors' types."""
        given = self.name(positional, named)
        others = {name: value for name, value in named.items() if name not in self.arg_names}
        _, options = self.function.bind((None,) * len(self.arg_names), others)
        tensors = [x for x in given.values() if type(x) is not int and hasattr(x, "dtype")]
        if tensors and getattr(tensors[0], "is_cuda", False):
            options = options.move_to(str(tensors[0].device))
        return (options, *map(given.get, self.keys), *[x.dtype for x in tensors])

    def prune(self, positional: tuple[Any, ...], named: dict[str, Any]) -> list[Config]:
        configs, given = self.configs, self.name(positional, named)
        if len(configs) == 1:
            return configs
        if prune := self.pruning.get("early_config_prune"):
            configs = list(prune(configs, given, **named))
        if not configs:
            raise Error(f"every Config of {self.function.__name__} was pruned")
        if not (estimate := self.pruning.get("perf_model")):
            return configs
        count = self.pruning.get("top_k", 1.0)
        if isinstance(count, float) and count <= 1:
            count = max(1, int(count * len(configs)))
        if not isinstance(count, int) or count < 1:
            raise Error(f"top_k must be a number of Configs or a share up to 1.0, not {count!r}")
        if len(configs) <= count:
            return configs
        return sorted(configs, key=lambda config: estimate(**given | config.all_kwargs()))[:count]

    def _reset(self, given: dict[str, Any], reset_only: bool = False) -> None:
        for name in self.reset_to_zero:
            if (tensor := given.get(name)) is not None:
                (tensor.detach() if hasattr(tensor, "detach") else tensor)[...] = 0


def heuristics(values: Mapping[str, Callable[[Any], Any]]) -> Callable[[Launchable], Heuristics]:
    """Computes each of these arguments from a dict of the others."""
    return lambda fn: Heuristics(fn, values)


def autotune(
    configs: Sequence[Config], key: Sequence[str], **options: Any
) -> Callable[[Launchable], Autotuner]:
    """Times each Config whenever the arguments that `key` names have new values, unless a tuning
    record has the answer. The options are Triton's."""
    return lambda fn: Autotuner(fn, configs, key, **options)
