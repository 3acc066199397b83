"""ONNX Runtime with all graph optimisations, which it applies ahead of time."""

import onnxruntime

from bench.engines import Engine, Run
from bench.workloads import Arrays

PROVIDERS = ["CPUExecutionProvider"]


class OnnxRuntime(Engine):
    def compile(self) -> None:
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(self.job.folder / "model.onnx")
        onnxruntime.InferenceSession(self.job.onnx, options, providers=PROVIDERS)

    def load(self, inputs: Arrays, threads: int) -> Run:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        path = self.job.folder / "model.onnx"
        session = onnxruntime.InferenceSession(path, options, providers=PROVIDERS)
        return lambda: session.run(None, inputs)
