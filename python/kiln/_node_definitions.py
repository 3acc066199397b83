"""The `operators` option, for an ONNX or MLIR model."""

import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from kiln._errors import Error
from kiln._operators import read_definition
from kiln._options import Source

Built = TypeVar("Built")
_REQUEST = re.compile(r"needs a definition named (.*?) (\{.*\})$", re.MULTILINE)


class NodeDefinitions:
    """Reads each definition, and traces those that are Python functions.

    A Python function can only be traced for inputs of known types. So the compiler fails with a
    description of each node that needs a trace, and is run again with those traces.
    """

    def __init__(self, given: Mapping[Any, Any]) -> None:
        self._given = dict(given)
        self._sources: dict[str, Source] = {}
        for name, value in given.items():
            if not isinstance(name, str):
                raise Error(f"name the model's operators as in 'com.acme.Mish', not by {name!r}")
            self._sources[name] = Source("") if callable(value) else read_definition(name, value)

    def supply(self, build: Callable[[Mapping[str, Source]], Built]) -> Built:
        while True:
            try:
                return build(dict(self._sources))
            except Error as error:
                requests = {f"{n} {node}": (n, node) for n, node in _REQUEST.findall(str(error))}
                if not requests or any(key in self._sources for key in requests):
                    raise
            from kiln._torch.onnx_nodes import trace_for_node

            for key, (name, node) in requests.items():
                number = len(self._sources)
                self._sources[key] = trace_for_node(name, self._given[name], node, number)
