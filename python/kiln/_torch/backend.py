"""The backend of `torch.compile(module, backend="kiln")`.

AOTAutograd hands over a functional graph whose inputs include the parameters, and itself applies
mutations and restores aliases. Each run of nodes that Kiln can lower becomes one model, and the
rest run in eager.
"""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import fields
from functools import cache, partial
from typing import Any
from unittest.mock import patch

from torch._dynamo import config
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import TracingContext
from torch.fx import GraphModule, Node
from torch.utils import _triton

from kiln._errors import Error
from kiln._options import Options
from kiln._torch.decompositions import decompositions
from kiln._torch.definitions import Definitions
from kiln._torch.importer import refuse
from kiln._torch.layouts import (
    NESTED_STRIDES,
    find_strided_inputs,
    has_nested_strides,
    reads_input_storage,
)
from kiln._torch.overrides import overriding
from kiln._torch.partition import find_refusals, partition
from kiln._torch.subgraphs import fixed_floats, varying_carries
from kiln._torch.types import UnsupportedError
from kiln._torch.vision import traceable_vision

Compiled = Callable[..., Any]

_NAME = "torch.compile"
# Why a whole graph cannot be compiled, and the way out.
_GRADIENTS = (
    "this call needs gradients, which Kiln does not compute",
    "call the model under torch.inference_mode()",
)
_STORAGE = (
    "this call changes a tensor in place and reads an input's storage with as_strided",
    "clone the input first",
)


def compile_graph(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Compiled:
    """Errors wait for the first call, as Dynamo would wrap or suppress them here."""
    try:
        strict, settings = _read_options(dict(options or {}), mode)
        definitions = Definitions(settings.operators)
    except Error as error:
        return partial(_raise, str(error))
    if _needs_gradients(graph):
        return _run_in_eager(graph, strict, *_GRADIENTS)
    if has_nested_strides(graph.graph):
        return _run_in_eager(graph, strict, *NESTED_STRIDES)
    reads_storage = reads_input_storage(graph.graph)
    changes_inputs = False

    def compile_forward(forward: GraphModule, _: Sequence[Any]) -> Compiled:
        return _boxed(lambda: _run_in_eager(forward, strict, *_GRADIENTS))

    def compile_inference(forward: GraphModule, _: Sequence[Any]) -> Compiled:
        nonlocal changes_inputs
        metadata = TracingContext.get().fw_metadata
        changed = set(metadata.mutated_inp_runtime_indices)
        changes_inputs = bool(changed)
        inputs = forward.graph.find_nodes(op="placeholder")
        own = {inputs[i] for i in set(metadata.static_input_indices) - changed}
        return _boxed(lambda: _compile_inference(forward, strict, settings, reads_storage, own))

    with (
        definitions.in_force(),
        overriding(),
        varying_carries(),
        traceable_vision(),
        definitions.keeping_whole(),
    ):
        compiler = aot_autograd(
            fw_compiler=compile_forward,
            bw_compiler=lambda backward, _: _boxed(lambda: backward),
            inference_compiler=compile_inference,
            decompositions=decompositions(),
        )
        try:
            compiled: Compiled = compiler(graph, examples)
        except UnsupportedError as error:
            return partial(_raise, f"{_NAME}: error: {error.reason}")
    if reads_storage and changes_inputs:
        return _run_in_eager(graph, strict, *_STORAGE)
    return compiled


_trace_frame = InstructionTranslator.run


def _trace_with_recurrences(tracer: InstructionTranslator) -> Any:
    """Dynamo leaves recurrent layers to eager, as it would unroll them. For Kiln it need not."""
    if getattr(tracer.output.compiler_fn, "_compiler_name", None) != "kiln":
        return _trace_frame(tracer)
    with (
        overriding(),
        varying_carries(),
        fixed_floats(),
        traceable_vision(),
        config.patch(allow_rnn=True),
        _find_options(tracer.output.compiler_fn).in_force(),
        _hiding_triton(),
    ):
        return _trace_frame(tracer)


def _find_options(compiler: Any) -> Options:
    """`compile_graph` reports what is wrong with them."""
    given = getattr(compiler, "kwargs", {}).get("options", {})
    try:
        return _read_options(dict(given), None)[1]
    except Error:
        return Options()


def _hiding_triton() -> Any:
    """Where Kiln stands in for Triton, Dynamo would hand its kernels to Triton's own compiler."""
    language = sys.modules.get("kiln.language")
    if not language or sys.modules.get("triton.language") is not language:
        return nullcontext()
    questions = ("has_triton", "has_triton_tensor_descriptor_host_tma")
    return patch.dict(vars(_triton), dict.fromkeys(questions, lambda: False))


# Dynamo has no hook that tells a backend when tracing starts.
InstructionTranslator.run = _trace_with_recurrences


def _read_options(options: dict[str, Any], mode: str | None) -> tuple[bool, Options]:
    known = ["strict", *(field.name for field in fields(Options))]
    if mode is not None:
        raise Error(f"the kiln backend has no mode {mode!r}; use options")
    if unknown := [name for name in options if name not in known]:
        raise Error(f"unknown option {unknown[0]!r}; the options are {', '.join(known)}")
    if options.get("calibration") is not None:
        raise Error("calibration needs kiln.compile, as torch.compile sees only parts of a model")
    return bool(options.pop("strict", False)), Options(**options)


def _raise(message: str, *_: Any) -> Any:
    raise Error(message)


def _boxed(build: Callable[[], Compiled]) -> Compiled:
    """Builds at the first call, outside PyTorch's tracing modes, and takes its inputs as a list."""
    build = cache(build)

    def call(inputs: list[Any]) -> Any:
        return build()(*inputs)

    call._boxed_call = True  # type: ignore[attr-defined]
    return call


def _needs_gradients(graph: GraphModule) -> bool:
    values = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return any(getattr(value, "grad_fn", None) is not None for value in values)


def _run_in_eager(graph: GraphModule, strict: bool, reason: str, hint: str) -> Compiled:
    if strict:
        return partial(_raise, f"{_NAME}: error: {reason}; {hint}")
    warnings.warn(f"kiln: {reason}, so it runs in eager; {hint}", stacklevel=1)
    forward: Compiled = graph.forward
    return forward


def _compile_inference(
    graph: GraphModule, strict: bool, options: Options, reads_storage: bool, own: set[Node]
) -> Compiled:
    # Dynamo does not check where an input lies in its storage. Such a view costs eager nothing.
    views = find_strided_inputs(graph.graph) if reads_storage else []
    with Definitions(options.operators).in_force():
        refusals = find_refusals(graph, views)
    if refusals and strict:
        raise refuse(_NAME, refusals, graph.graph)
    places: dict[str, str] = {}
    for _, place, reason in refusals:
        places.setdefault(reason, place)
    for reason, place in places.items():
        warnings.warn(f"kiln: {place}: {reason}, so it runs in eager", stacklevel=1)
    eager = {*views, *(refusal.node for refusal in refusals)}
    forward: Compiled = partition(graph, eager, _NAME, options, own).forward
    return forward
