"""`kiln.jit`: a function that is launched on a grid, or called from another."""

import enum
import functools
import inspect
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from kiln import _runtime
from kiln._errors import Error
from kiln._jit import cuda, emitter, types
from kiln._jit.arguments import Arguments
from kiln._jit.compiled import CompiledKernel, LaunchOptions, Span
from kiln._jit.module import trace
from kiln._jit.overlaps import flatten, join_overlaps
from kiln._jit.pointers import NeedsFlatMemoryError
from kiln._jit.source import Source
from kiln._jit.tracer import Tracer

HINTS = frozenset(
    (
        "num_ctas",
        "maxnreg",
        "enable_fp_fusion",
        "debug",
        "launch_cooperative_grid",
        "launch_pdl",
        "sanitize_overflow",
        "waves_per_eu",
        "matrix_instr_nonkdim",
        "kpack",
    )
)
"""Triton's options of a launch that change nothing here."""

_OPTIONS = HINTS | {*LaunchOptions._fields}
_SYMBOLS = (int, str, type(None), enum.Enum, types.dtype)
"""The constexprs of which equal ones of one type give the same code."""

_defaults = ContextVar("launch options", default=LaunchOptions())  # noqa: B039


@contextmanager
def launch_options(
    *, target: str | None = None, device: str | None = None, threads: int | None = None
) -> Iterator[None]:
    """Sets these for the launches within that do not, such as those of a library."""
    token = _defaults.set(LaunchOptions(target, device, threads))
    try:
        yield
    finally:
        _defaults.reset(token)


def is_tracing() -> bool:
    """Whether PyTorch is making a graph of the caller, of which a launch then becomes a node."""
    torch = sys.modules.get("torch")
    return torch is not None and (
        torch.compiler.is_dynamo_compiling()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    )


class Launchable:
    """`kernel[grid](*arguments)` is `kernel.run(*arguments, grid=grid)`."""

    arg_names: list[str]
    fn: Any

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel]:
        return functools.partial(self.run, grid=grid)

    def run(self, /, *positional: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        raise NotImplementedError

    def warmup(self, /, *positional: Any, grid: Any, **named: Any) -> Any:
        """Compiles for these arguments, and runs nothing."""
        return self.run(*positional, grid=grid, warmup=True, **named)


class JITFunction(Launchable):
    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn, self.source = fn, Source(fn)
        self.__name__, self.__doc__ = fn.__name__, fn.__doc__
        self.signature = inspect.signature(fn)
        parameters = self.signature.parameters.values()
        self.arg_names = [parameter.name for parameter in parameters]
        self.is_constant = ["constexpr" in str(p.annotation) for p in parameters]
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._compiled: dict[Any, CompiledKernel] = {}
        self._doubles = [name for name, t in self.source.scalar_types.items() if t.is_fp64()]
        self._reader = _runtime.ArgumentReader(self.is_constant, np.ndarray, _SYMBOLS)
        self._recent: dict[Any, CompiledKernel] = {}
        """The same kernels, by the reader's key."""

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}>"

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Within a kernel, inlines this one."""
        emitter.current()
        bound = self.signature.bind(*positional, **named)
        bound.apply_defaults()
        return Tracer(self.source, {k: types.unwrap(v) for k, v in bound.arguments.items()}).call()

    def bind(
        self, positional: tuple[Any, ...], named: dict[str, Any]
    ) -> tuple[list[Any], LaunchOptions]:
        """The value of each parameter, and the options among `named`, which it empties."""
        values = list(positional)
        for name in self.arg_names[len(values) :]:
            if name not in named and name not in self.defaults:
                raise Error(f"{self.__name__} is missing its argument '{name}'")
            values.append(named.pop(name) if name in named else self.defaults[name])
        if len(values) > len(self.arg_names):
            raise Error(f"{self.__name__} takes {len(self.arg_names)} arguments, not {len(values)}")
        options = _defaults.get()
        if not named:
            return values, options
        if not named.keys() <= _OPTIONS:
            unknown = min(named.keys() - _OPTIONS)
            if unknown in self.arg_names:
                raise Error(f"{self.__name__} is given its argument '{unknown}' twice")
            raise Error(f"{self.__name__} has no further argument or option '{unknown}'")
        return values, LaunchOptions._make(map(named.get, options._fields, options))

    def describe(
        self, values: list[Any], found: Arguments | None = None
    ) -> tuple[tuple[Any, ...], Arguments]:
        found = found or Arguments()
        kinds = []
        for name, value, is_constant in zip(self.arg_names, values, self.is_constant, strict=True):
            add = found.add_double if name in self._doubles else found.add
            kinds.append(found.add_constant(name, value) if is_constant else add(name, value))
        return tuple(kinds), found

    def run(self, /, *positional: Any, grid: Any, warmup: bool = False, **named: Any) -> Any:
        if is_tracing():
            from kiln._torch.launches import record_launch

            return None if warmup else record_launch(self, positional, named, grid)
        values, options = self.bind(positional, named)
        kernel, spans, numbers = self._find_kernel(values, options)
        if warmup:
            return kernel
        if callable(grid):
            grid = grid(dict(zip(self.arg_names, values, strict=True)))
        numbers = _read_grid(grid) + numbers
        if not kernel.module.is_flat:
            alignment = cuda.ALIGNMENT if kernel.gpu else 1
            is_aligned = not kernel.gpu or not any(address % alignment for address, _ in spans)
            if is_aligned and kernel.launch(spans, spans, numbers):
                return kernel
            groups, buffers, placements = join_overlaps(kernel.module, spans, alignment)
            kernel = self._compile(self.describe(values)[0], options, kernel.gpu, groups)
        if kernel.module.is_flat:
            buffers, placements = flatten(kernel.module, spans)
        if not kernel.launch(buffers, spans, numbers + placements):
            raise Error(f"{self.__name__} writes to tensors that overlap in an unexpected way")
        return kernel

    def _find_kernel(
        self, values: list[Any], options: LaunchOptions
    ) -> tuple[CompiledKernel, list[Span], list[int]]:
        """Also gives the tensors and the numbers that it is passed."""
        torch = sys.modules.get("torch")
        usual = self._reader.read(values, (torch.Tensor, torch.nn.Parameter) if torch else ())
        kernel = usual and self._recent.get((usual[0], options))
        if usual and kernel and kernel.is_current():
            return kernel, usual[1], usual[2]
        kinds, found = self.describe(values)
        kernel = self._compile(kinds, options, found.gpu, None)
        if usual and not self._doubles:
            self._recent[usual[0], options] = kernel
        return kernel, found.spans, found.numbers

    def _compile(
        self,
        kinds: tuple[Any, ...],
        options: LaunchOptions,
        gpu: str | None,
        groups: tuple[int, ...] | None,
    ) -> CompiledKernel:
        key = kinds, options, gpu, groups
        try:
            kernel = self._compiled.get(key)
        except TypeError as error:
            raise Error(f"a constexpr of {self.__name__} must not be mutable: {error}") from None
        if kernel is None or not kernel.is_current():
            if gpu and options.device not in (None, "cuda", gpu):
                raise Error(f"the tensors of {self.__name__} are on {gpu}, not on {options.device}")
            if gpu:
                options = options.move_to(gpu)
            arguments = dict(zip(self.arg_names, kinds, strict=True))
            run_trace = functools.partial(
                trace, self.source, arguments, groups, options.num_warps, options.num_stages
            )
            try:
                module = run_trace()
            except NeedsFlatMemoryError:
                if options.is_for_gpu():
                    raise
                module = run_trace(is_flat=True)
            kernel = self._compiled[key] = CompiledKernel(
                self.__name__, module, options, gpu, self.run
            )
        return kernel


def _read_grid(grid: Any) -> list[int]:
    try:
        x, y, z = sizes = [*map(operator.index, grid), *(1,) * (3 - len(grid))]
        if len(grid) and 0 <= x | y | z < 2**31:
            return sizes
    except (TypeError, ValueError):
        pass
    raise Error(f"a grid is a tuple of one to three sizes below 2**31, not {grid!r}")


def jit(fn: Callable[..., Any] | None = None, **hints: Any) -> Any:
    """Makes a kernel of a function. Triton's hints, such as `do_not_specialize`, change nothing."""
    return jit if fn is None else JITFunction(fn)
