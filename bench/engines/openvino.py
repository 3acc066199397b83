"""OpenVINO with its latency hint, held to f32."""

import sys

import numpy as np

from bench.engines import Engine, Job, Run
from bench.workloads import Arrays

# Without the second, it computes in 16 bits where the CPU can.
SETTINGS = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}


class OpenVino(Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        # Importing OpenVINO reports to its makers, unless this package cannot be imported.
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
        import openvino

        self.core = openvino.Core()
        self.tensor = openvino.Tensor

    def compile(self) -> None:
        model = self.core.compile_model(self.job.onnx, "CPU", SETTINGS)
        (self.job.folder / "model.blob").write_bytes(model.export_model().getbuffer())

    def load(self, inputs: Arrays, threads: int) -> Run:
        self.blob = np.memmap(self.job.folder / "model.blob", mode="c")
        blob = self.tensor(self.blob, shared_memory=True)
        settings = SETTINGS | {"INFERENCE_NUM_THREADS": str(threads)}
        request = self.core.import_model(blob, "CPU", settings).create_infer_request()
        return lambda: list(request.infer(inputs, share_inputs=True, share_outputs=True).values())
