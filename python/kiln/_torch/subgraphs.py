"""What tracing must mind in a branch or loop, whose functions become graphs of their own."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from itertools import count
from threading import get_ident
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._dynamo import config
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import unpack_iterable
from torch._dynamo.variables.higher_order_ops import (
    CondHigherOrderVariable,
    MapHigherOrderVariable,
    ScanHigherOrderVariable,
    WhileLoopHigherOrderVariable,
)
from torch._functorch._aot_autograd.functional_utils import from_fun
from torch._higher_order_ops.scan import ScanOp
from torch._higher_order_ops.while_loop import WhileLoopOp
from torch._subclasses.fake_tensor import is_fake
from torch.export import ExportedProgram

from kiln._torch.overrides import Rule, set_kernels

_LOOPS = [(ScanOp, ScanHigherOrderVariable, 1), (WhileLoopOp, WhileLoopHigherOrderVariable, 2)]
"""Each operator, what stands for it in Dynamo, and the position of its carries."""
_TRIPS = 16
_KEY = DispatchKey.CompositeExplicitAutograd


def decompose(program: ExportedProgram, rules: dict[Any, Rule]) -> ExportedProgram:
    """A subgraph holds a literal such as `torch.tensor(0)` as a buffer, which breaks tracing."""
    with ExitStack() as stack:
        for subgraph in list(program.graph_module.modules())[1:]:
            stack.enter_context(patch.dict(vars(subgraph), subgraph._buffers, _buffers={}))
        return program.run_decompositions(rules)


@contextmanager
def varying_carries() -> Iterator[None]:
    """Makes PyTorch forget what it knows of the values of the tensors that a loop starts with.

    It would take `i.item()` in every step, and after the loop, to be that of the first `i`.
    """
    with compile_lock, ExitStack() as stack:
        for op, variable, position in _LOOPS:
            call = partialmethod(_call_op, op.__call__, position)
            stack.enter_context(patch.object(op, "__call__", call))
            trace = partialmethod(_trace_in_dynamo, variable._call_function, position)
            stack.enter_context(patch.object(variable, "_call_function", trace))
        yield


def _call_op(op: Any, call: Rule, position: int, *arguments: Any, **named: Any) -> Any:
    _forget_values(arguments[position])
    return call(op, *arguments, **named)


def _trace_in_dynamo(
    variable: Any, trace: Rule, position: int, tracer: Any, arguments: list[Any], named: Any
) -> Any:
    carries = (x for x in unpack_iterable(tracer, arguments[position]) if x.is_tensor())
    _forget_values(x.as_proxy().node.meta["example_value"] for x in carries)
    return trace(variable, tracer, arguments, named)


def _forget_values(carries: Iterable[Any]) -> None:
    for x in map(from_fun, filter(is_fake, carries)):
        x.constant = x.item_memo = x.nonzero_memo = None
        x.unique_memo = x.unique_consecutive_memo = None


@contextmanager
def fixed_floats() -> Iterator[None]:
    """Makes a constant of each Python float that Dynamo first meets in a branch or loop.

    With `dynamic=True` it would be a symbol, which PyTorch cannot give to a norm as its `eps`.
    """
    variables = CondHigherOrderVariable, MapHigherOrderVariable, *(loop[1] for loop in _LOOPS)
    with compile_lock, ExitStack() as stack:
        for variable in variables:
            trace = partialmethod(_trace_with_fixed_floats, variable._call_function)
            stack.enter_context(patch.object(variable, "_call_function", trace))
        yield


def _trace_with_fixed_floats(variable: Any, trace: Rule, *arguments: Any) -> Any:
    with config.patch(specialize_float=True):
        return trace(variable, *arguments)


@contextmanager
def bounded_loops() -> Iterator[None]:
    """Cuts this thread's `while_loop`s short, for trials on inputs that the user never gave.

    `while x.sum() < 1` never ends if `x` is empty.
    """
    op, thread = torch.ops.higher_order.while_loop, get_ident()

    def run(goes_on: Rule, *arguments: Any, **named: Any) -> Any:
        trips = count()

        def is_early(*states: Any) -> Any:
            return next(trips) < _TRIPS and goes_on(*states)

        return saved[_KEY](is_early if get_ident() == thread else goes_on, *arguments, **named)

    with compile_lock:
        saved = op.py_kernels
        try:
            set_kernels(op, saved | {_KEY: run})
            yield
        finally:
            set_kernels(op, saved)
