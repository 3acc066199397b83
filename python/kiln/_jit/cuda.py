"""What a launch on PyTorch's CUDA tensors asks of PyTorch. The tensors stay on their GPU."""

import sys
from typing import Any

ALIGNMENT = 16
"""In bytes, of each buffer of a GPU's kernel."""
_TARGETS = {(9, 0): "sm_90a", (8, 9): "sm_89"}


def get_target(device: str) -> str:
    return _TARGETS.get(sys.modules["torch"].cuda.get_device_capability(device), "sm_80")


def get_stream(device: str) -> int:
    stream: int = sys.modules["torch"].cuda.current_stream(device).cuda_stream
    return stream


def create_words(device: str, count: int) -> Any:
    """Zeros of int64."""
    torch = sys.modules["torch"]
    return torch.zeros(count, dtype=torch.int64, device=device)


def synchronize(device: str) -> None:
    sys.modules["torch"].cuda.synchronize(device)
