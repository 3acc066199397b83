"""Saves what tests run on the emulator, as cases that `python -m bench.gpu` replays on a GPU.

A case is a folder with a model, its flags for `kiln`, and the inputs and outputs of its first runs.
"""

import json
import re
import shutil
from pathlib import Path

import numpy as np

from kiln import _compile, _model

RUNS_KEPT = 3


def as_flags(options, shapes):
    target = options.target if isinstance(options.target, str) else ",".join(options.target)
    flags = [f"--target={target}", "--tuning=none"]
    flags += [f"--precision={options.precision}"] if options.precision else []
    flags += [f"--quantize={options.quantize}"] if options.quantize else []
    flags += [] if options.opt_level else ["-O0"]
    return flags + [f"--shape={x}={','.join(map(str, dims))}" for x, dims in shapes.items()]


def record(monkeypatch, folder, test):
    """The outputs are the emulator's, which the test goes on to check against its reference."""
    compile, sources = _compile.Options.compile, []

    def note_and_compile(options, source, shapes=None, *rest):
        sources.append((source, as_flags(options, shapes or {})))
        return compile(options, source, shapes, *rest)

    class RecordingModel(_model.Model):
        def __init__(self, fd, name, device, threads, entry):
            super().__init__(fd, name, device, threads, entry)
            self.case, self.runs = None, 0
            if device != "emulator":
                return
            self._direct = None
            self.case = folder / re.sub(r"\W+", "-", f"{test}-{len(sources)}")
            self.case.mkdir(parents=True, exist_ok=True)
            source, flags = sources[-1]
            if source.onnx:
                (self.case / "model.onnx").write_bytes(source.onnx)
            else:
                shutil.copyfile(source.name, self.case / f"model{Path(source.name).suffix}")
            flags = flags + ([f"--entry={entry}"] if entry else [])
            (self.case / "flags.json").write_text(json.dumps(flags))

        def _run(self, inputs):
            outputs = super()._run(inputs)
            if self.case and self.runs < RUNS_KEPT:
                names = [info.name for info in self.outputs]
                np.savez(self.case / f"{self.runs}-inputs.npz", **inputs)
                np.savez(
                    self.case / f"{self.runs}-outputs.npz", **dict(zip(names, outputs, strict=True))
                )
                self.runs += 1
            return outputs

    monkeypatch.setattr(_compile.Options, "compile", note_and_compile)
    monkeypatch.setattr(_compile, "Model", RecordingModel)
