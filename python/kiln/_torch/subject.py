"""A module, function or program as `kiln.check`, `kiln.profile` and `kiln.tune` take it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from kiln._errors import Error
from kiln._inputs import Input
from kiln._options import Options, Shapes
from kiln._samples import read_inputs
from kiln._torch import nodes
from kiln._torch.boundary import Boundary, find_ports, name_new_value
from kiln._torch.call import flatten_results
from kiln._torch.definitions import Definitions
from kiln._torch.export import split_examples
from kiln._torch.fake_quantize import frozen_quantizers
from kiln._torch.module import import_with_ports, trace_source

_RESULTS = (torch.Tensor, int, float)
"""A size that the graph returns is a plain number in eager."""


class TorchSubject:
    def __init__(self, source: Any, given: object, shapes: Shapes, options: Options) -> None:
        self._original = source
        with (defined := Definitions(options.operators)).in_force(), defined.inlining():
            with options.in_force():
                self._trace = trace_source(source, given, shapes)
            self._ports = find_ports(self._trace)
            self.source = import_with_ports(self._trace, self._ports)
        defined.check_all_used()
        examples = getattr(source, "example_inputs", None) if given is None else None
        args, kwargs = examples or split_examples(self._trace.name, given)
        boundary = Boundary(self._trace, self._ports)
        self._tensors = boundary.bind(args, dict(kwargs))
        self.inputs = read_inputs(boundary.flatten(self._tensors))

    @property
    def is_random(self) -> bool:
        return any(map(nodes.is_random, nodes.walk(self._trace.program.graph)))

    def run_eager(self) -> list[Input]:
        """The artifact's outputs as PyTorch computes them. No input or state is changed."""
        changed = {name: self._tensors[name].detach().clone() for name in self._ports.changed}
        try:
            with torch.no_grad():
                returned = self._call(self._tensors | changed)
        except Exception as error:
            raise Error(
                f"{self._trace.name}: error: PyTorch cannot run it, so give `expect`: {error}"
            ) from error
        results = {name: returned[name] for name in self._ports.outputs}
        results |= {name_new_value(name): value for name, value in changed.items()}
        return read_inputs({name: _as_real(value) for name, value in results.items()})

    def _call(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        trace = self._trace
        if trace.call:
            state = (value.clone() for value in trace.carried.values())
            with frozen_quantizers(trace.call.module):
                return trace.call.run([*tensors.values(), *state], _RESULTS)
        program: ExportedProgram = self._original
        module = program.module()
        held = [*module.named_buffers(), *module.named_parameters()] if trace.states() else []
        copies = {name: value.clone() for name, value in held}
        leaves = iter(tensors.values())
        arguments = [structure.build(leaves) for structure in trace.arguments.values()]
        args, kwargs = pytree.tree_unflatten(
            pytree.tree_leaves(arguments), program.call_spec.in_spec
        )
        results = torch.func.functional_call(module, copies, args, kwargs)
        return flatten_results(results, _RESULTS)[1]


def _as_real(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    return torch.view_as_real(value.resolve_conj()) if value.is_complex() else value
