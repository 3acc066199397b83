"""Kiln with its default options, from a cold and untuned compile."""

import os
import subprocess
import tempfile
from pathlib import Path

import kiln
from bench.engines import Engine, Run
from bench.workloads import Arrays

# From the same build folder as the package.
COMMAND = Path(kiln.__file__).parents[2] / "bin/kiln"


class Kiln(Engine):
    def compile(self) -> None:
        options = ["--target", self.job.target, "-o", str(self.job.folder / "model.kiln")]
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"KILN_CACHE_DIR": empty}
            command = [str(COMMAND), "compile", str(self.job.onnx), *options]
            subprocess.run(command, env=environment, check=True)

    def load(self, inputs: Arrays, threads: int) -> Run:
        model = kiln.load(self.job.folder / "model.kiln", threads=threads)
        return lambda: list(model.run(inputs).values())
