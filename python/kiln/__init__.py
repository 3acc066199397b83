"""Kiln compiles trained models into native code.

model = kiln.compile("net.onnx")
outputs = model.run({"x": array})
model.save("net.kiln")
"""

from importlib import import_module as _import_module
from typing import Any as _Any

from kiln import llm
from kiln._check import CheckReport, check
from kiln._compile import compile
from kiln._errors import Error
from kiln._estimate.report import Estimate, estimate
from kiln._model import Kernel, Layer, Model, TensorInfo, load, load_driver
from kiln._profile import EmulatorProfile, Profile, profile
from kiln._prune import prune
from kiln._runtime import VERSION as __version__  # noqa: N811
from kiln._torch import register_backend as _register_backend
from kiln._tune import TuneReport, tune

__all__ = [
    "CheckReport",
    "EmulatorProfile",
    "Error",
    "Estimate",
    "Kernel",
    "Layer",
    "Model",
    "Profile",
    "TensorInfo",
    "TuneReport",
    "__version__",
    "check",
    "compile",
    "estimate",
    "llm",
    "load",
    "load_driver",
    "profile",
    "prune",
    "tune",
]

_register_backend()


_FOR_KERNELS = {
    "jit": "_jit.function",
    "Config": "_jit.config",
    **dict.fromkeys(("autotune", "heuristics"), "_jit.tuning"),
    **dict.fromkeys(("cdiv", "next_power_of_2"), "language.host"),
}


def __getattr__(name: str) -> _Any:
    """`kiln.nn` imports PyTorch, and most programs write no kernel, so these wait for their use."""
    if name in ("language", "nn", "testing"):
        return _import_module(f"kiln.{name}")
    if name not in _FOR_KERNELS:
        raise AttributeError(f"module 'kiln' has no attribute '{name}'")
    return getattr(_import_module(f"kiln.{_FOR_KERNELS[name]}"), name)
