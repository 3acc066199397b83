"""What Triton's host code asks about the device: PyTorch's GPU if it has one, or else the CPU."""

import os
import platform
import sys
from importlib import import_module
from typing import Any, NamedTuple


class GPUTarget(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int


def _find_cuda() -> Any:
    torch = sys.modules.get("torch")
    return torch.cuda if torch and torch.cuda.is_available() else None


class Driver:
    @property
    def utils(self) -> "Driver":
        return self

    def get_current_target(self) -> GPUTarget:
        if not (cuda := _find_cuda()):
            return GPUTarget("cpu", platform.machine(), 1)
        major, minor = cuda.get_device_capability()
        return GPUTarget("cuda", 10 * major + minor, 32)

    def get_current_device(self) -> int:
        return cuda.current_device() if (cuda := _find_cuda()) else 0

    def get_active_torch_device(self) -> Any:
        torch = import_module("torch")
        return torch.device(f"cuda:{self.get_current_device()}" if _find_cuda() else "cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        if not (cuda := _find_cuda()):
            return {"multiprocessor_count": len(os.sched_getaffinity(0)), "warpSize": 1}
        count = cuda.get_device_properties(device).multi_processor_count
        return {"multiprocessor_count": count, "warpSize": 32}


active = Driver()
