"""Stands in for the package `triton`."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from kiln import __version__, testing
from kiln._errors import Error
from kiln._jit import arguments, config, function, tuning
from kiln._jit.compiled import CompiledKernel
from kiln.language import descriptors, driver, extra, host, libdevice, math

TRITON_VERSION = "3.5.0"
"""The release whose language this is. Libraries choose their imports by it."""


def _add(name: str, **members: Any) -> ModuleType:
    module = ModuleType(name)
    vars(module).update(members, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    _register(name, module)
    return module


def _register(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    parent, _, last = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], last, module)


def install_as_triton() -> None:
    """From here on, `import triton` and its submodules give Kiln's."""
    language = sys.modules[__package__]
    if present := sys.modules.get("triton"):
        if getattr(present, "language", None) is language:
            return
        raise Error("Triton is imported already; call install_as_triton() before that")
    _add(
        "triton",
        __version__=TRITON_VERSION,
        jit=function.jit,
        JITFunction=function.JITFunction,
        autotune=tuning.autotune,
        heuristics=tuning.heuristics,
        Config=config.Config,
        reinterpret=arguments.TensorWrapper,
        TensorWrapper=arguments.TensorWrapper,
        CompilationError=Error,
        OutOfResources=Error,
        cdiv=host.cdiv,
        next_power_of_2=host.next_power_of_2,
        constexpr_function=host.constexpr_function,
        set_allocator=lambda allocator: None,
    )
    _register("triton.language", language)
    _register("triton.language.math", math)
    _register("triton.language.core", language)
    for name in ("triton.language.extra", "triton.language.extra.cuda"):
        _register(name, extra)
        _register(f"{name}.libdevice", libdevice)
    _register("triton.language.standard", language)
    _register("triton.testing", testing)
    _add("triton.tools")
    _add("triton.tools.tensor_descriptor", TensorDescriptor=descriptors.TensorDescriptor)
    _add("triton.runtime", JITFunction=function.JITFunction, Autotuner=tuning.Autotuner)
    _register("triton.runtime.driver", driver)
    _add("triton.runtime.errors", OutOfResources=Error)
    _add(
        "triton.runtime.jit", JITFunction=function.JITFunction, KernelInterface=function.Launchable
    )
    _add(
        "triton.runtime.autotuner",
        Autotuner=tuning.Autotuner,
        Heuristics=tuning.Heuristics,
        Config=config.Config,
        OutOfResources=Error,
    )
    # PyTorch imports these as soon as it finds a Triton.
    _add("triton.backends", backends={})
    _add("triton.backends.compiler", GPUTarget=driver.GPUTarget)
    _add("triton.compiler", CompiledKernel=CompiledKernel)
    _add("triton.compiler.compiler", CompiledKernel=CompiledKernel)
    _add("triton.runtime.cache", triton_key=lambda: f"kiln {__version__}")
