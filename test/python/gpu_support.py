"""Moves tests to a GPU target on the emulator, and assembles PTX."""

import subprocess
from dataclasses import replace

from toys import kiln_cli

from kiln import _compile

GPU_TARGETS = ["sm_80", "sm_89", "sm_90a"]


def emulate_gpu(monkeypatch, target="sm_80"):
    """Makes `kiln.compile` build for `target`, whatever it is asked for."""
    compile, load = _compile.Options.compile, _compile.Model
    monkeypatch.setattr(
        _compile.Options,
        "compile",
        lambda options, *arguments: compile(replace(options, target=target), *arguments),
    )
    monkeypatch.setattr(
        _compile, "Model", lambda fd, name, _, *rest: load(fd, name, "emulator", *rest)
    )


def assemble(model, target, *flags):
    """Returns the model's PTX, and what ptxas says of each kernel's registers and spills."""
    ptx = model.with_suffix(".ptx")
    kiln_cli("compile", model, "--target", target, "--emit", "ptx", "-o", ptx, *flags)
    command = ["ptxas", "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return ptx.read_text(), result.stderr
