"""The backend of `torch.compile(module, backend="kiln")`.

AOTAutograd hands over a functional graph whose inputs include the parameters, and itself applies
mutations and restores aliases. Each run of nodes that Kiln can lower becomes one model, and the
rest run in eager.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import fields
from functools import cache, partial
from typing import Any

from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from kiln._compile import Options
from kiln._errors import Error
from kiln._torch import nodes
from kiln._torch.decompositions import decompositions
from kiln._torch.importer import refuse
from kiln._torch.partition import find_refusals, partition

Compiled = Callable[..., Any]

_NAME = "torch.compile"
_GRADIENTS = "this call needs gradients, which Kiln does not compute"
_GRADIENTS_HINT = "call the model under torch.inference_mode()"


def compile_graph(
    graph: GraphModule,
    examples: Sequence[Any],
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Compiled:
    """Errors wait for the first call, as Dynamo would wrap or suppress them here."""
    try:
        strict, settings = _read_options(dict(options or {}), mode)
    except Error as error:
        return partial(_raise, str(error))
    if _needs_gradients(graph):
        return _run_with_gradients(graph, strict)

    def compile_forward(forward: GraphModule, _: Sequence[Any]) -> Compiled:
        return _boxed(lambda: _run_with_gradients(forward, strict))

    def compile_inference(forward: GraphModule, _: Sequence[Any]) -> Compiled:
        return _boxed(lambda: _compile_inference(forward, strict, settings))

    compiler = aot_autograd(
        fw_compiler=compile_forward,
        bw_compiler=lambda backward, _: _boxed(lambda: backward),
        inference_compiler=compile_inference,
        decompositions=decompositions(),
    )
    compiled: Compiled = compiler(graph, examples)
    return compiled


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


def _run_with_gradients(graph: GraphModule, strict: bool) -> Compiled:
    if strict:
        return partial(_raise, f"{_NAME}: error: {_GRADIENTS}; {_GRADIENTS_HINT}")
    warnings.warn(f"kiln: {_GRADIENTS}, so it runs in eager; {_GRADIENTS_HINT}", stacklevel=1)
    forward: Compiled = graph.forward
    return forward


def _compile_inference(graph: GraphModule, strict: bool, options: Options) -> Compiled:
    refusals = find_refusals(graph)
    if refusals and strict:
        raise refuse(_NAME, refusals, sum(node.op == "call_function" for node in graph.graph.nodes))
    places: dict[str, str] = {}
    for node, reason in refusals:
        places.setdefault(reason, nodes.describe(node))
    for reason, place in places.items():
        warnings.warn(f"kiln: {place}: {reason}, so it runs in eager", stacklevel=1)
    forward: Compiled = partition(graph, {node for node, _ in refusals}, _NAME, options).forward
    return forward
