"""Makes a node of the launch of a kernel in Python, while PyTorch traces its caller.

Dynamo interprets these functions, and with them the user's grid, heuristics and hooks. Only those
marked `assume_constant_result` run as they are, so they take and give nothing but constants.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar, has_static_value, optimization_hint
from torch.utils._python_dispatch import _disable_current_modes

from kiln._errors import Error
from kiln._jit import types
from kiln._jit.config import Config
from kiln._options import Options
from kiln._torch import kernels  # noqa: F401  It defines the operator.
from kiln._torch.templates import FLOAT, INTEGER, TENSOR, fill, find, keep
from kiln.language.descriptors import TensorDescriptor

_INTEGERS = (int, torch.SymInt, np.integer, types.constexpr)
_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)


class _Call:
    """Takes a call apart into its tensors, its dynamic integers, and a template for the rest."""

    def __init__(self, function: Any, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.integers: list[Any] = []
        pairs = zip(function.arg_names, function.is_constant, strict=True)
        variable = [name for name, is_constant in pairs if not is_constant]
        names = [*function.arg_names, *[""] * len(positional)][: len(positional)] + list(named)
        values = zip(names, [*positional, *named.values()], strict=True)
        self.template = keep((*(self._add(x, name in variable) for name, x in values),))
        self.keywords = keep(tuple(named))

    def _add(self, value: Any, may_vary: bool) -> Any:
        value = types.unwrap(value)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
            return TENSOR
        if isinstance(value, np.ndarray):
            raise Error("in a model, a kernel takes PyTorch's tensors, not NumPy's arrays")
        if isinstance(value, TensorDescriptor):
            parts = [self._add(x, may_vary) for x in (value.base, value.shape, value.strides)]
            fixed = [self._add(x, False) for x in (value.block_shape, value.padding)]
            return (keep(TensorDescriptor), *parts, *fixed)
        if isinstance(value, tuple | list):
            kind = type(value) if hasattr(value, "_fields") else tuple
            return (keep(kind), *(self._add(item, may_vary) for item in value))
        if not isinstance(value, _NUMBERS):
            return keep(value)
        if not may_vary or isinstance(value, bool | torch.SymBool) or has_static_value(value):
            return keep(guard_scalar(value))  # The model serves only the sizes that give it.
        if isinstance(value, int | torch.SymInt):
            self.integers.append(value)
            return INTEGER
        self.tensors.append(torch.scalar_tensor(value, dtype=torch.float64))
        return FLOAT


def _get_grid(
    kernel: Any, positional: tuple[Any, ...], named: dict[str, Any], grid: Any
) -> list[Any]:
    if callable(grid):
        while hasattr(kernel, "extend"):
            kernel, named = kernel.fn, kernel.extend(positional, named)
        given = dict(zip(kernel.arg_names, positional, strict=False))
        grid = grid(getattr(kernel, "defaults", {}) | given | named)
    sizes = list(grid) if isinstance(grid, tuple | list) else []
    if not 1 <= len(sizes) <= 3 or not all(isinstance(n, _INTEGERS) for n in sizes):
        raise Error(f"a grid is a tuple of one to three sizes, not {grid!r}")
    return [*(n if isinstance(n, int | torch.SymInt) else int(n) for n in sizes), 1, 1][:3]


def record_launch(
    function: Any, positional: tuple[Any, ...], named: dict[str, Any], grid: Any
) -> None:
    call = _Call(function, positional, named)
    if not call.tensors:
        raise Error(f"in a model, {function.__name__} needs a tensor among its arguments")
    key = keep((keep(function), call.template, call.keywords))
    strides = [stride for x in call.tensors for stride in x.stride()]
    sizes = _get_grid(function, positional, named, grid) + call.integers
    torch.ops.kiln.launch(key, call.tensors, strides, sizes)


# Tuning


def choose_config(
    tuner: Any, positional: tuple[Any, ...], named: dict[str, Any], grid: Any
) -> Config:
    """The one for the sizes of the example."""
    configs: list[Config] = tuner.configs
    if len(configs) == 1:
        return configs[0]
    call = _Call(tuner.function, positional, named)
    # With the example's numbers, the Configs that lose assume nothing of a dynamic size.
    examples = tuple(map(_get_example, positional))
    keywords = {name: _get_example(value) for name, value in named.items()}
    grids = [
        _get_examples(_get_grid(tuner.fn, examples, config.all_kwargs() | keywords, grid))
        for config in configs
    ]
    layouts = [(x.dtype, _get_examples(x.shape), _get_examples(x.stride())) for x in call.tensors]
    integers = _get_examples(call.integers)
    config: Config = _tune(tuner, call.template, call.keywords, layouts, integers, grids)
    # A Config may be wrong where it would be pruned. What pruning asks of a size becomes a guard.
    sizes = [*call.integers, *(size for x in call.tensors for size in x.shape)]
    prune = tuner.pruning.get("early_config_prune")
    if prune and not all(has_static_value(size) for size in sizes):
        prune([config], tuner.name(positional, named), **named)
    return config


def _get_example(value: Any) -> Any:
    is_size = isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
    return optimization_hint(value) if is_size else value


def _get_examples(sizes: Sequence[Any]) -> tuple[int, ...]:
    return tuple(optimization_hint(size) for size in sizes)


@torch.compiler.assume_constant_result
def _tune(
    tuner: Any,
    template: str,
    keywords: str,
    layouts: list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]],
    integers: tuple[int, ...],
    grids: list[tuple[int, ...]],
) -> Config:
    options = Options.current()
    target = (options.target.split(",") if isinstance(options.target, str) else options.target)[0]
    device = options.device or ("emulator" if target.startswith("sm_") else None)
    where = {"target": None if target == "native" else target, "device": device}

    def get_grid(config: Config) -> tuple[int, ...]:
        if config not in tuner.configs:
            raise Error("a Config that pruning has made has no grid here")
        return grids[int(tuner.configs.index(config))]

    with _disable_current_modes(), torch._C.DisableTorchFunction():
        tensors = [_make_zeros(*layout) for layout in layouts]
        positional, named = fill(find(template), find(keywords), tensors, integers)
        named |= where | {"threads": options.threads}
        config: Config = tuner.choose_for_model(positional, named, get_grid, options)
    return config


def _make_zeros(dtype: torch.dtype, shape: Sequence[int], strides: Sequence[int]) -> torch.Tensor:
    zeros = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    zeros.untyped_storage().fill_(0)
    return zeros
