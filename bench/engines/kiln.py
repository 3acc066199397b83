"""Kiln with its default options, from a cold and untuned compile."""

import os
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from bench.engines import Engine, Job, Run
from bench.workloads import Arrays


class Kiln(Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        if job.build:
            sys.path.insert(0, str(job.build / "python"))
        self.kiln = import_module("kiln")
        # From the same build folder as the package.
        self.command = Path(self.kiln.__path__[0]).parents[1] / "bin/kiln"

    def compile(self) -> None:
        options = ["--target", self.job.target, "-o", str(self.job.folder / "model.kiln")]
        with tempfile.TemporaryDirectory() as empty:
            environment = os.environ | {"KILN_CACHE_DIR": empty}
            command = [str(self.command), "compile", str(self.job.onnx), *options]
            subprocess.run(command, env=environment, check=True)

    def load(self, inputs: Arrays, threads: int) -> Run:
        model = self.kiln.load(self.job.folder / "model.kiln", threads=threads)
        return lambda: list(model.run(inputs).values())
