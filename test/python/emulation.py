"""Makes `kiln.compile` build for NEON, and run the result under qemu-user."""

import json
import math
import shutil
import struct
import subprocess
import tempfile
import weakref
from dataclasses import replace
from functools import partial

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
