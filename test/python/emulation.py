"""Runs code for other CPUs: NEON under qemu-user, and x86's newest products spelled out."""

import ctypes
import json
import math
import shutil
import struct
import subprocess
import tempfile
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from toys import ROOT, kiln_cli

import kiln
from kiln import _compile, _inputs, _model, _runtime

SERVER = ROOT / "build/bin/kiln-serve-aarch64"
QEMU = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
DTYPES = {code: _inputs.numpy_type(name) for name, code in _runtime.DTYPES.items()}


def pack(*numbers):
    return struct.pack(f"<{len(numbers)}q", *numbers)


def stop(process, file):
    process.kill()
    process.communicate()
    file.close()


class EmulatedModel:
    """Has `run` and `kernels` of `kiln.Model`. test/Runtime/Serve.cpp describes the messages."""

    def __init__(self, cpu, fd, name, device, threads, entry):
        file = tempfile.NamedTemporaryFile(suffix=".kiln")  # noqa: SIM115
        self.path = shutil.copyfile(f"/proc/self/fd/{fd}", file.name)
        command = [*QEMU, "-cpu", cpu, SERVER, self.path, str(threads or 2)]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        weakref.finalize(self, stop, self.process, file)

    @property
    def kernels(self):
        (entry,) = json.loads(kiln_cli("inspect", self.path, "--json").stdout)["entries"]
        return [_model.Kernel(k["name"], k["nodes"], k["schedule"]) for k in entry["kernels"]]

    def run(self, inputs):
        request = pack(len(inputs))
        for name, code, array in (_inputs.as_input(*item) for item in inputs.items()):
            request += pack(len(name.encode())) + name.encode()
            request += pack(code, array.ndim, *array.shape) + array.tobytes()
        self.process.stdin.write(request)
        self.process.stdin.flush()
        if (count := self.read_number()) < 0:
            raise kiln.Error(self.read_text())
        return {self.read_text(): self.read_array() for _ in range(count)}

    def read(self, size):
        data = self.process.stdout.read(size)
        assert len(data) == size, f"the model crashed, with status {self.process.wait()}"
        return data

    def read_number(self):
        return struct.unpack("<q", self.read(8))[0]

    def read_text(self):
        return self.read(self.read_number()).decode()

    def read_array(self):
        dtype = DTYPES[self.read_number()]
        shape = [self.read_number() for _ in range(self.read_number())]
        return np.frombuffer(self.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)


def require_qemu():
    if not (shutil.which(QEMU[0]) and SERVER.exists()):
        pytest.skip("./dev test installs qemu and builds the runtime for AArch64")


def emulate_neon(monkeypatch, target="neon", cpu="cortex-a57"):
    """The default core has nothing beyond ARMv8.0, so any later instruction is a crash."""
    require_qemu()
    compile = _compile.Options.compile
    monkeypatch.setattr(
        _compile.Options,
        "compile",
        lambda options, *arguments: compile(replace(options, target=target), *arguments),
    )
    monkeypatch.setattr(_compile, "Model", partial(EmulatedModel, cpu))


def can_run(target):
    """Whether this machine has the instructions of one of these x86 CPUs."""
    flags = Path("/proc/cpuinfo").read_text().split()
    if target == "sapphirerapids":
        request_amx = (158, 0x1023, 18)  # arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
        return "amx_bf16" in flags and ctypes.CDLL(None).syscall(*request_amx) == 0
    return {"znver4": "avx512_bf16"}[target] in flags


def compile_for(target, source, **options):
    """Builds a file for an x86 CPU. One that this machine is not has its products spelled out."""
    if can_run(target):
        return kiln.compile(source, target=target, **options)
    loops, spelled = source.with_suffix(".loops.mlir"), source.with_suffix(".spelled.mlir")
    kiln_cli("compile", source, "--target", target, "--stop-after", "loops", "-o", loops)
    kiln_cli("compile", loops, "-o", source.with_suffix(".kiln"))
    text = subprocess.check_output([ROOT / "build/bin/kiln-opt", "--kiln-cpu-spell-out", loops])
    spelled.write_bytes(
        text.replace(f'kiln.target = "{target}"'.encode(), b'kiln.target = "native"')
    )
    return kiln.compile(spelled, **options)


def run_on(target, program, folder, tolerance=2e-5, **options):
    """As `Program.run`."""
    (folder / "program.mlir").write_text(program.text())
    model = compile_for(target, folder / "program.mlir", **options)
    program.check(model, tolerance)
    return model
