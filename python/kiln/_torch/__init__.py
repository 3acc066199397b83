"""The PyTorch front end. None of its modules is imported until PyTorch is used.

`importer` turns an FX graph into the kiln dialect, with `ops` for the operators. These build with
`builder` and `regions`, on the compiler's own builder, which `ir` wraps. `module` serves
`kiln.compile`, for which `export` traces the function that `call` makes of a module and its state.
`backend` serves `torch.compile`.
"""

import sys


def register_backend() -> None:
    """Dynamo reads the package's entry point by itself, unless it has looked already."""
    if registry := sys.modules.get("torch._dynamo.backends.registry"):
        from importlib.metadata import EntryPoint

        entry = EntryPoint("kiln", f"{__name__}.backend:compile_graph", "torch_dynamo_backends")
        registry._BACKENDS.setdefault("kiln", entry)
