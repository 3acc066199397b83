"""The two operators by which a kernel in Python becomes a `kiln.launch`.

`kiln::launch` stands for the user's launch, and changes its tensors in place. It decomposes into
`kiln::run_kernel`, which takes flat buffers and gives new ones for those that the kernel writes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import sympy
import torch
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext, detect_fake_mode
from torch._subclasses.fake_tensor import is_fake
from torch._subclasses.functional_tensor import FunctionalTensor

from kiln._errors import Error
from kiln._jit import types
from kiln._jit.arguments import Arguments, Memory, Number, TensorWrapper
from kiln._jit.emitter import Check
from kiln._jit.module import Module, Stored, trace
from kiln._torch import nodes
from kiln._torch.builder import Tensor
from kiln._torch.kernel_memory import Placement, place, share_storage
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.shapes import is_uninitialised
from kiln._torch.templates import fill, find, keep
from kiln._torch.types import Size, TensorType, UnsupportedError, expression

_GRID = 3
"""The first sizes of either operator. The dynamic integers among the arguments follow."""
_INT32 = 2**31

_library = torch.library.Library("kiln", "FRAGMENT")
_library.define("launch(str key, Tensor(a!)[] tensors, SymInt[] strides, SymInt[] sizes) -> ()")
_library.define("run_kernel(str key, Tensor[] buffers, SymInt[] sizes) -> Tensor[]")


class _Float(NamedTuple):
    tensor: torch.Tensor


class _TracedArguments(Arguments):
    """Has None among its numbers for each dynamic integer."""

    def __init__(self) -> None:
        super().__init__()
        self.types: list[types.dtype] = []

    def add(self, name: str, value: Any) -> Any:
        if isinstance(value, _Float):
            return Stored(Memory(value.tensor.dtype), types.float32)
        if isinstance(value, TensorWrapper):
            raise Error(f"in a model, '{name}' cannot be reinterpreted; cast its pointer instead")
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided:
                raise Error(f"argument '{name}' must be a dense tensor")
            return Memory(value.dtype)
        if isinstance(value, _Integer):
            self.numbers.append(None)  # type: ignore[arg-type]
            self.types.append(types.int32 if abs(value.example) < _INT32 else types.int64)
            return Number(self.types[-1])
        return super().add(name, value)

    def add_double(self, name: str, value: Any) -> Any:
        if isinstance(value, _Float):
            return Stored(Memory(value.tensor.dtype), types.float64)
        return super().add_double(name, value)


@dataclass
class _Integer:
    example: int


@dataclass(eq=False)
class _Kernel:
    """Traced for one kind of arguments."""

    launch: str
    name: str
    module: Module
    groups: tuple[int, ...] | None
    """For each tensor, the first that has its buffer. The last sizes then place each in that."""
    arguments: _TracedArguments

    def select_written(self, items: Sequence[Any], is_written: bool = True) -> list[Any]:
        pairs = zip(items, self.module.buffers, strict=True)
        return [item for item, buffer in pairs if buffer.is_written == is_written]

    def is_current(self) -> bool:
        return all(holds() for holds in self.module.assumptions)


_modules: dict[Any, Module] = {}
_kernels: dict[Any, _Kernel] = {}


def _run_now(key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[int]) -> None:
    function, templates, keywords = map(find, find(key))
    positional, named = fill(templates, keywords, tensors, sizes[_GRID:])
    function.run(*positional, grid=sizes[:_GRID], **named)


def _trace(
    key: str, tensors: Sequence[torch.Tensor], sizes: Sequence[Any], groups: tuple[int, ...] | None
) -> _Kernel:
    function, templates, keywords = map(find, find(key))
    integers = [_Integer(nodes.hint(size)) for size in sizes[_GRID:]]
    values, options = function.bind(*fill(templates, keywords, tensors, integers, _Float))
    found = _TracedArguments()
    kinds, _ = function.describe(values, found)
    identity = function, kinds, groups, options.num_warps, options.num_stages
    module = _modules.get(identity)
    if not module or not all(holds() for holds in module.assumptions):
        arguments = dict(zip(function.arg_names, kinds, strict=True))
        module = trace(
            function.source,
            arguments,
            groups,
            options.num_warps,
            options.num_stages,
            is_wrapped=False,
        )
        _modules[identity] = module
    kernel = _Kernel(key, function.__name__, module, groups, found)
    return _kernels.setdefault((key, id(module)), kernel)


def _launch(
    key: str, tensors: list[torch.Tensor], strides: Sequence[Any], sizes: Sequence[Any]
) -> None:
    if not detect_fake_mode(tensors):
        return _run_now(key, tensors, sizes)
    # Dynamo needs nothing from here, and would bury an error in its own.
    if not torch.compiler.is_exporting() and not isinstance(tensors[0], FunctionalTensor):
        return None
    placements = place(tensors, strides)
    owners = [placement.region for placement in placements]
    regions = list(dict.fromkeys(owners))
    is_simple = len(regions) == len(tensors) and all(p.is_whole for p in placements)
    try:
        kernel = _trace(
            key, tensors, sizes, None if is_simple else tuple(map(owners.index, owners))
        )
    except Error as error:
        raise UnsupportedError(str(error)) from None
    _check_writes(kernel, placements)
    _recompile_when_stale(kernel)
    if not is_simple:
        sizes = [*sizes, *(size for p in placements for size in (p.start, p.length))]
    with torch.no_grad():
        results = torch.ops.kiln.run_kernel(keep(kernel), [r.read() for r in regions], sizes)
        for region, result in zip(kernel.select_written(regions), results, strict=True):
            region.write(result)
    return None


def _check_writes(kernel: _Kernel, placements: list[Placement]) -> None:
    pairs = zip(kernel.module.tensors, placements, strict=True)
    regions = [(argument, placement.region) for argument, placement in pairs]
    for argument, region in regions:
        if argument.buffer.is_written and not is_fake(region.owner):
            raise UnsupportedError(
                f"{kernel.name} writes to '{argument.name}', which is neither an input nor a "
                "buffer of the module; register that tensor as a buffer"
            )
    for (a, first), (b, second) in combinations(regions, 2):
        is_written = a.buffer.is_written or b.buffer.is_written
        if is_written and first is not second and share_storage(first, second):
            raise UnsupportedError(
                f"{kernel.name} writes to the memory that '{a.name}' and '{b.name}' share, so in "
                "a model they must be views, of one type, of one contiguous tensor"
            )


def _recompile_when_stale(kernel: _Kernel) -> None:
    """Has `torch.compile` check the globals that the kernel reads, as a launch does."""
    context = TracingContext.try_get()
    if not context or torch.compiler.is_exporting():
        return

    def check(builder: Any, guard: Any) -> None:
        reason = [f"the globals of {kernel.name}"]
        builder.guard_manager.root.add_lambda_guard(lambda _: kernel.is_current(), reason, None)

    context.guards_context.dynamo_guards.add(GlobalStateSource().make_guard(check))


def _run_kernel(key: str, buffers: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    """Serves only checks of a graph against its module."""
    kernel: _Kernel = find(key)
    pairs = zip(buffers, kernel.module.buffers, strict=True)
    tensors = copies = [x.clone() if b.is_written else x.contiguous() for x, b in pairs]
    if kernel.groups:
        count = 2 * len(kernel.groups)
        sizes, starts, lengths = sizes[:-count], sizes[-count::2], sizes[1 - count :: 2]
        owned = dict(zip(dict.fromkeys(kernel.groups), copies, strict=True))
        parts = zip(kernel.groups, starts, lengths, strict=True)
        tensors = [owned[group][start : start + length] for group, start, length in parts]
    _run_now(kernel.launch, tensors, sizes)
    return kernel.select_written(copies)


def _describe(key: str, buffers: list[torch.Tensor], _: object) -> list[torch.Tensor]:
    return [x.new_empty(x.shape) for x in find(key).select_written(buffers)]


_library.impl("launch", _launch, "CompositeImplicitAutograd")
_library.impl("run_kernel", _run_kernel, "CompositeExplicitAutograd")
torch.library.register_fake("kiln::run_kernel", _describe, lib=_library)
# A kernel that writes nothing may still fail.
torch.fx.has_side_effect(torch.ops.kiln.run_kernel.default)


# Lowering


@lowers("kiln::run_kernel")
def _lower(g: Context, key: str, buffers: list[Tensor], sizes: list[Size]) -> list[Tensor]:
    kernel: _Kernel = find(key)
    grid, rest = sizes[:_GRID], iter(sizes[_GRID:])
    for size in grid:
        _require_within(g, size, 0, f"the grid of {kernel.name} cannot have the size {{0}}")
    for size, type in zip(sizes[_GRID:], kernel.arguments.types, strict=False):
        if type == types.int32:
            message = f"{kernel.name} was compiled for 32-bit integers, but is given {{0}}"
            _require_within(g, size, -_INT32, message)
    numbers = [next(rest) if n is None else n for n in kernel.arguments.numbers]
    placements = list(rest)

    written = kernel.select_written(buffers)
    is_new = map(is_uninitialised, kernel.select_written(g.node.args[1]))
    status = g.full((2,), 0, torch.int64)
    initial = [*map(_as_buffer, [g] * len(written), written, is_new), _as_buffer(g, status)]
    read = [_as_buffer(g, x) for x in kernel.select_written(buffers, False)]
    lengths = [x.count for x in (*written, status)]
    operands = [*initial, *read, *grid, *numbers, *placements]
    results = g.op(
        "kiln.launch",
        [operands, lengths, sympy.prod(grid), None, []],
        initial,
        kernel=g.ir.kernel(kernel.module.text),
        updates=True,
    )
    *results, status = (g.reshape(x, [n]) for x, n in zip(results, lengths, strict=True))
    own = placements[1::2] if kernel.groups else [x.count for x in buffers]
    _report_faults(g, kernel, status, own)
    return results


def _require_within(g: Context, size: Size, least: int, message: str) -> None:
    g.sizes.require(sympy.And(sympy.Ge(size, least), sympy.Lt(size, _INT32)), message, size)


def _as_buffer(g: Context, x: Tensor, is_new: bool = False) -> Tensor:
    """A kernel's buffers have a dynamic size. A new one needs no elements."""
    type = TensorType((sympy.Dummy(integer=True),), x.dtype)
    if is_new:
        return g.op("tensor.empty", [[x.count]], [type])[0]
    return x if x.static_shape == type.static_shape else g.op("tensor.cast", [x], [type])[0]


def _report_faults(g: Context, kernel: _Kernel, status: Tensor, lengths: Sequence[Size]) -> None:
    """The status holds the number of a check that has failed, and the element that it found."""
    element = g.ir.type(torch.int64)
    failed, found = (
        g.sizes.name(g.ir.op("arith.index_cast", value, [g.ir.index])[0])
        for i in range(2)
        for value in [g.ir.op("tensor.extract", [status.value, g.sizes.index(i)], [element])]
    )
    numbers: dict[Check, list[int]] = defaultdict(list)
    for number, check in enumerate(kernel.module.checks, 1):
        numbers[check].append(number)
    for check, own in numbers.items():
        message, values = check.message, []
        if check.argument is not None:
            message = f"{kernel.name} {message} at element {{0}}, but it has {{1}}"
            values = [found, expression(lengths[check.argument])]
        holds = sympy.And(*(sympy.Ne(failed, number, evaluate=False) for number in own))
        g.sizes.require(holds, str(check.place.blame(message)), *values)
