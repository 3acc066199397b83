"""What Triton's host code asks about the device. The tensors of a launch are always the host's."""

import os
import platform
from importlib import import_module
from typing import Any, NamedTuple


class GPUTarget(NamedTuple):
    backend: str
    arch: str
    warp_size: int


class Driver:
    @property
    def utils(self) -> "Driver":
        return self

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cpu", platform.machine(), 1)

    def get_current_device(self) -> int:
        return 0

    def get_active_torch_device(self) -> Any:
        return import_module("torch").device("cpu")

    def get_device_properties(self, device: int | None) -> dict[str, int]:
        return {"multiprocessor_count": len(os.sched_getaffinity(0)), "warpSize": 1}


active = Driver()
