"""PyTorch in eager mode, and through Inductor. Images and filters are channels-last in both."""

import ctypes
import os
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from torch import Tensor, nn

from bench import networks
from bench.engines import Engine, Job, Run
from bench.workloads import Arrays


class PyTorchEngine(Engine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(job.folder / "cache")
        # Lets Inductor fold batch norms and pack weights.
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        # Vector kernels call SLEEF, which conda-forge's PyTorch keeps in a library that Inductor
        # does not link. Its test of the C++ compiler then fails, and it writes scalar kernels.
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "1"
        for library in Path(sys.prefix).glob("lib/libsleef.so"):
            ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)
        if job.threads:
            # Filters that are packed for another count would be reordered in every call.
            torch.set_num_threads(job.threads)

    def build(self) -> nn.Module:
        network = networks.build_network(self.job.workload)
        for layer in network.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)
        return network

    def tensors(self, inputs: Arrays) -> tuple[Tensor, ...]:
        def convert(name: str) -> Tensor:
            tensor = torch.from_numpy(inputs[name])
            is_image = tensor.ndim == 4 and len(inputs) == 1
            return tensor.contiguous(memory_format=torch.channels_last) if is_image else tensor

        return tuple(map(convert, inputs))

    def bind(self, network: nn.Module, inputs: Arrays, threads: int) -> Run:
        torch.set_num_threads(threads)
        tensors = self.tensors(inputs)
        return torch.inference_mode()(lambda: networks.to_arrays(network(*tensors)))  # type: ignore[no-any-return]


class Eager(PyTorchEngine):
    def __init__(self, job: Job) -> None:
        super().__init__(job)
        networks.find_constructor(job.workload)

    def compile(self) -> None:
        torch.save(self.build(), self.job.folder / "model.pt")

    def restore(self) -> nn.Module:
        return torch.load(self.job.folder / "model.pt", weights_only=False)

    def load(self, inputs: Arrays, threads: int) -> Run:
        return self.bind(self.restore(), inputs, threads)


class TorchCompile(Eager):
    """Caches only its C++ kernels once weights are frozen, so each load traces the model again."""

    def compile(self) -> None:
        super().compile()
        self.load(self.job.workload.make_inputs(), torch.get_num_threads())()

    def restore(self) -> nn.Module:
        return torch.compile(super().restore(), dynamic=False)


class AheadOfTimeInductor(PyTorchEngine):
    """The compiler behind `torch.compile`, with its result saved as a library."""

    def compile(self) -> None:
        from torch._inductor import aoti_compile_and_package

        with torch.no_grad():
            aoti_compile_and_package(
                torch.export.export(self.build(), self.tensors(self.job.workload.make_inputs())),
                package_path=str(self.job.folder / "model.pt2"),
                inductor_configs={"freezing": True},
            )
        shutil.rmtree(self.job.folder / "cache")

    def load(self, inputs: Arrays, threads: int) -> Run:
        path = str(self.job.folder / "model.pt2")
        # The loader unpacks into the temporary folder, and a killed process would leave that full.
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TMPDIR"] = folder
            library = torch._C._aoti.AOTIModelPackageLoader(path, "model", False, 1, -1)
        return self.bind(lambda *tensors: library.run(list(tensors)), inputs, threads)
