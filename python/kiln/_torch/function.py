"""Presents a plain function as a module, which is what `torch.export` traces."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx.proxy import _register_stack_trace_anchor

from kiln._torch.snapshot import read_variables


class FunctionModule(torch.nn.Module):
    """Owns the modules that the function names, so their buffers and parameters count as such."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        for name, value in _find_variables(function).items():
            if isinstance(value, torch.nn.Module):
                self.add_module(f"{name}_" if hasattr(self, name) else name, value)
        if inspect.isfunction(code := inspect.unwrap(getattr(function, "__func__", function))):
            # Otherwise a trace has the lines of only those functions that are called `forward`.
            _register_stack_trace_anchor(code)
        try:
            signature = inspect.signature(_skip_hooks(function))
        except ValueError:  # PyTorch's own operators have none.
            signature = inspect.signature(lambda *input, **named: None)
        self.forward = partial(function)
        vars(self.forward).update(__signature__=signature, __name__=get_name(function))


def get_name(function: Callable[..., Any]) -> str:
    if isinstance(function, partial):
        return get_name(function.func)
    return getattr(function, "__name__", type(function).__name__)


def _skip_hooks(function: Callable[..., Any]) -> Callable[..., Any]:
    """The same call of a module's `forward`, which has the names of the parameters."""
    if isinstance(function, partial):
        return partial(_skip_hooks(function.func), *function.args, **function.keywords)
    return function.forward if isinstance(function, torch.nn.Module) else function


def _find_variables(function: Any) -> dict[str, Any]:
    """The values that it is bound to, and those that it reads from its closure and globals."""
    if isinstance(function, partial):
        positional = {f"argument{position}": x for position, x in enumerate(function.args)}
        return _find_variables(function.func) | positional | function.keywords
    if inspect.ismethod(function):
        return _find_variables(function.__func__) | _find_variables(function.__self__)
    if isinstance(function, torch.nn.Module):
        return {"module": function}
    if not inspect.isfunction(function := inspect.unwrap(function)):
        return dict(getattr(function, "__dict__", {}))
    return read_variables(function)
