"""The user's own definitions of PyTorch operators.

A Python function is a decomposition, which tracing applies. An operator that a file defines stays
whole and becomes a `composite.call`, into which the compiler inlines the file's function.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any
from unittest import mock

import sympy
import torch
from torch._export.utils import _is_cia_op, _special_op_to_preserve_cia
from torch._guards import detect_fake_mode
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.export.exported_program import _override_composite_implicit_decomp
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from kiln._errors import Error
from kiln._operators import read_definition
from kiln._options import Source
from kiln._torch import complexes, nodes
from kiln._torch.builder import Tensor
from kiln._torch.lowering import Context
from kiln._torch.types import UnsupportedError, is_static, scalar_dtype, type_of

Rule = Callable[..., Any]

_CURRENT: ContextVar["Definitions"] = ContextVar("definitions")


class Definitions:
    def __init__(self, given: Mapping[Any, Any] | None = None) -> None:
        self._rules: dict[OpOverload, Rule] = {}
        self._kernels: set[OpOverload] = set()
        self.sources: dict[OpOverload, Source] = {}
        self._used: set[OpOverload] = set()
        for name, value in (given or {}).items():
            op = _find_operator(name)
            if callable(value):
                self._rules[op] = self._as_rule(op, value)
                # Tracing meets these as kernels, before it looks at its table.
                if op.namespace != "aten" or _is_cia_op(op):
                    self._kernels.add(op)
            elif any(argument.alias_info for argument in op._schema.arguments):
                raise Error(
                    f"operator '{op.name()}' changes or views an argument, "
                    "so only a Python function can define it"
                )
            else:
                self.sources[op] = read_definition(op.name(), value)

    @staticmethod
    def current() -> "Definitions":
        return _CURRENT.get(None) or Definitions()

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Tracing and importing follow these definitions meanwhile."""
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)

    def amend_table(self, rules: Mapping[Any, Any]) -> dict[Any, Any]:
        """A table of decompositions, with these definitions in place of its own."""
        return {op: rule for op, rule in rules.items() if op not in self.sources} | self._rules

    def amend_kernels(self, rules: Mapping[Any, Any]) -> dict[Any, Any]:
        """The same for the rules of `overriding`."""
        amended = self.amend_table(rules).items()
        return {op: rule for op, rule in amended if op in rules or op in self._kernels}

    def keeping_whole(self) -> AbstractContextManager[None]:
        """Does for AOTAutograd what `torch.export` does for an operator that has no rule."""
        kept = dict.fromkeys(filter(_is_cia_op, self.sources), _special_op_to_preserve_cia)
        context: AbstractContextManager[None] = _override_composite_implicit_decomp(kept)
        return context

    def inlining(self) -> AbstractContextManager[Any]:
        """Has `torch.export` trace the functions as part of the module, with their weights."""
        rules = {op: self._rules[op] for op in self._kernels if op.namespace != "aten"}
        return _Inlining(rules) if rules else nullcontext()

    def use(self, op: OpOverload) -> Source:
        self._used.add(op)
        return self.sources[op]

    def check_all_used(self) -> None:
        for op in (*self._rules, *self.sources):
            if op not in self._used:
                raise Error(f"a definition is given for '{op.name()}', which the model never calls")

    def _as_rule(self, op: OpOverload, function: Rule) -> Rule:
        is_running = False

        def rule(*positional: Any, **named: Any) -> Any:
            nonlocal is_running
            is_kernel = op in self._kernels
            if is_running and not is_kernel:
                return NotImplemented  # Within its own definition, it stays the original.
            if is_running:
                raise UnsupportedError(f"the function for '{op.name()}' uses that operator itself")
            self._used.add(op)
            positional, named = _fit_arguments(op, function, positional, named)
            is_running = True
            try:
                # The table applies once the graph is functional, which it must stay.
                traced = function if is_kernel else dispatch_functionalize(function)
                with _taking_constants():
                    results = traced(*positional, **named)
            finally:
                is_running = False
            _check_results(op, results)
            return results

        return rule


class _Inlining(TorchFunctionMode):
    def __init__(self, rules: Mapping[OpOverload, Rule]) -> None:
        super().__init__()
        self._rules = dict(rules)
        self._rules |= {
            op.overloadpacket: rule
            for op, rule in rules.items()
            if len(op.overloadpacket.overloads()) == 1
        }

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._rules.get(func, func)(*args, **kwargs or {})


def _taking_constants() -> AbstractContextManager[Any]:
    """Lets a function that is being traced use real tensors of its own."""
    mode = detect_fake_mode()
    return mock.patch.object(mode, "allow_non_fake_inputs", True) if mode else nullcontext()


def _find_operator(name: Any) -> OpOverload:
    """Takes "mylib::op", "aten.add.Tensor" or the like, or PyTorch's own object."""
    found = getattr(name, "_opoverload", name)
    if isinstance(name, str) and (parts := re.fullmatch(r"(\w+)(?:::|\.)(\w+)(?:\.(\w+))?", name)):
        found = getattr(getattr(torch.ops, parts[1]), parts[2], None)
        found = getattr(found, parts[3], None) if parts[3] else found
    if isinstance(found, OpOverloadPacket) and "default" not in found.overloads():
        choices = ", ".join(f"{found}.{overload}" for overload in found.overloads())
        raise Error(f"operator '{name}' has several overloads; name one of {choices}")
    if isinstance(found, OpOverloadPacket):
        found = found.default
    if not isinstance(found, OpOverload):
        raise Error(
            f"PyTorch has no operator {name!r}; give one from torch.ops, or a name such as "
            "'mylib::op' after importing its library"
        )
    return found


def _fit_arguments(
    op: OpOverload, function: Rule, positional: tuple[Any, ...], named: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The dispatcher drops the arguments that are at their defaults. A function may take them."""
    try:
        signature = inspect.signature(function)
    except ValueError:
        return positional, named  # A built-in function has no signature.
    dropped = [a for a in op._schema.arguments[len(positional) :] if a.name not in named]
    defaults = [a.default_value for a in dropped if not a.kwarg_only]
    keywords = {a.name: a.default_value for a in dropped if a.kwarg_only}
    named = named | {key: value for key, value in keywords.items() if key in signature.parameters}
    for count in range(len(defaults), -1, -1):
        try:
            signature.bind(*positional, *defaults[:count], **named)
            return (*positional, *defaults[:count]), named
        except TypeError:
            continue
    raise UnsupportedError(f"a function that takes {signature} cannot stand for {op._schema}")


def _check_results(op: OpOverload, results: Any) -> None:
    kinds = [result.type.kind() for result in op._schema.returns]
    given = results if isinstance(results, tuple | list) else [results]
    is_right = len(given) == len(kinds) and all(isinstance(x, torch.Tensor) for x in given)
    if set(kinds) == {"TensorType"} and not is_right:
        found = ", ".join(type(result).__name__ for result in given)
        raise UnsupportedError(f"a function that returns ({found}) cannot stand for {op._schema}")


def lower_call(g: Context, read: Callable[[Any], Any]) -> Any:
    """A `composite.call` for the current node. `read` gives the value of an argument."""
    op, example = g.node.target, nodes.example(g.node)
    if complexes.is_involved(g.node):
        raise UnsupportedError("it has complex tensors, so it needs a Python function")
    given = dict(zip((a.name for a in op._schema.arguments), g.node.args, strict=False))
    inputs: dict[str, Tensor] = {}
    strings, numbers, defaults, positional = {}, [], [], 0
    is_in_place = True
    for formal in op._schema.arguments:
        name = formal.name
        value = read(given.get(name, g.node.kwargs.get(name, formal.default_value)))
        items = value if isinstance(value, list) else [value]
        is_in_place &= value is not None and not formal.kwarg_only
        if value is None:
            continue
        if any(isinstance(item, Tensor) for item in items):
            if not all(isinstance(item, Tensor) for item in items):
                raise UnsupportedError(f"'{name}' holds None, so it needs a Python function")
            listed = {f"{name}{position}": item for position, item in enumerate(items)}
            inputs |= listed if value is items else {name: value}
        elif all(isinstance(item, int | float | sympy.Basic) for item in items):
            inputs[name] = _as_vector(g, items) if value is items else _as_scalar(g, value)
            numbers.append(name)
        else:
            strings[name] = str(value)
        if (name in numbers or name in strings) and value == formal.default_value:
            defaults.append(name)
        positional = len(inputs) if is_in_place else positional

    if not all(isinstance(result, torch.Tensor) for result in tree_leaves([example])):
        raise UnsupportedError("it returns more than tensors, so it needs a Python function")
    results = g.op(
        "composite.call",
        list(inputs.values()),
        map(type_of, tree_leaves(example)),
        callee=op.name(),
        names=list(inputs),
        keywords=len(inputs) - positional,
        strings=strings,
        numbers=numbers,
        defaults=defaults,
    )
    for result in results:
        _check_sizes(g, result)
    return results[0] if isinstance(example, torch.Tensor) else results


def _as_scalar(g: Context, number: Any) -> Tensor:
    return g.scalar(number, scalar_dtype(number))


def _as_vector(g: Context, numbers: list[Any]) -> Tensor:
    if not numbers:
        return g.full((0,), 0, torch.int64)
    dtype = torch.float64 if torch.float64 in map(scalar_dtype, numbers) else torch.int64
    return g.concat([g.reshape(g.scalar(number, dtype), (1,)) for number in numbers], 0)


def _check_sizes(g: Context, result: Tensor) -> None:
    """Later nodes were traced for the sizes that PyTorch expects, which the function must keep."""
    for axis, size in enumerate(result.shape):
        if not is_static(size) and all(map(g.sizes.knows, size.free_symbols)):
            actual = sympy.Dummy(integer=True)
            g.sizes.bind_dimension(actual, result, axis)
            message = "the operator's function gives size {0} where PyTorch expects {1}"
            g.sizes.require(sympy.Eq(actual, size), message, actual, size)
