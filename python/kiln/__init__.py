"""Kiln compiles trained models into native code.

model = kiln.compile("net.onnx")
outputs = model.run({"x": array})
model.save("net.kiln")
"""

from kiln import llm
from kiln._compile import compile
from kiln._errors import Error
from kiln._model import Kernel, Layer, Model, TensorInfo, load
from kiln._prune import prune
from kiln._runtime import VERSION as __version__  # noqa: N811
from kiln._torch import register_backend as _register_backend

__all__ = [
    "Error",
    "Kernel",
    "Layer",
    "Model",
    "TensorInfo",
    "__version__",
    "compile",
    "llm",
    "load",
    "prune",
]

_register_backend()
