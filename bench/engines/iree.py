"""IREE, compiled for the host CPU from the ONNX file."""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from iree import runtime

from bench.engines import Engine, Run
from bench.workloads import Arrays

TOOLS = Path(sys.executable).parent

FLAGS = [
    "--iree-hal-target-device=local",
    "--iree-hal-local-target-device-backends=llvm-cpu",
    "--iree-llvmcpu-target-cpu=host",
    "--iree-opt-level=O3",
    "--iree-opt-data-tiling",
    # Data tiling only reaches matmuls. Without this, ResNet-18 takes eight times as long.
    "--iree-global-opt-use-im2col-for-convs",
    # The transformers exceed the default limit.
    "--iree-llvmcpu-stack-allocation-limit=1048576",
]
WORKER_STACK_BYTES = 4 << 20


class Iree(Engine):
    def compile(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            imported, module = Path(folder) / "model.mlir", self.job.folder / "model.vmfb"
            subprocess.run([TOOLS / "iree-import-onnx", self.job.onnx, "-o", imported], check=True)
            subprocess.run([TOOLS / "iree-compile", imported, "-o", module, *FLAGS], check=True)

    def load(self, inputs: Arrays, threads: int) -> Run:
        runtime.flags.parse_flags(
            f"--task_topology_max_group_count={threads}",
            f"--task_worker_stack_size={WORKER_STACK_BYTES}",
            "--task_topology_favor=latency",
        )
        config = runtime.Config("local-sync" if threads == 1 else "local-task")
        module = runtime.VmModule.mmap(config.vm_instance, str(self.job.folder / "model.vmfb"))
        function = runtime.load_vm_module(module, config).main_graph
        arguments = [runtime.asdevicearray(config.device, array) for array in inputs.values()]

        def run() -> list[Any]:
            result = function(*arguments)
            return [item.to_host() for item in (result if isinstance(result, tuple) else [result])]

        return run
