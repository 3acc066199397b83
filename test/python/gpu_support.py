"""Moves tests to a GPU target on the emulator or on a GPU, and assembles PTX."""

import re
import subprocess
from dataclasses import replace

import pytest
from toys import kiln_cli

from kiln import Error, _compile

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


def replace_emulator(monkeypatch, gpu):
    """Makes `kiln.compile` load on `gpu` what is meant for the emulator."""
    load = _compile.Model

    def load_on_gpu(fd, name, device, *rest):
        try:
            return load(fd, name, gpu if device == "emulator" else device, *rest)
        except Error as error:
            if re.search("needs (compute capability|.* of shared memory)", str(error)):
                pytest.skip(str(error))
            raise

    monkeypatch.setattr(_compile, "Model", load_on_gpu)


def assemble(model, target, *flags):
    """Returns the model's PTX, and what ptxas says of each kernel's registers and spills."""
    ptx = model.with_suffix(".ptx")
    kiln_cli("compile", model, "--target", target, "--emit", "ptx", "-o", ptx, *flags)
    command = ["ptxas", "-v", f"-arch={target}", ptx, "-o", ptx.with_suffix(".cubin")]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return ptx.read_text(), result.stderr
