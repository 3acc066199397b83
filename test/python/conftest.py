"""Has the compiler verify its IR after every pass, and can move any test to NEON or a GPU."""

import os
import sysconfig

import pytest
from emulation import emulate_neon
from gpu_support import emulate_gpu, replace_emulator

os.environ.setdefault("KILN_VERIFY", "1")
# NVIDIA's package puts ptxas here.
os.environ["PATH"] += f"{os.pathsep}{sysconfig.get_path('purelib')}/nvidia/cuda_nvcc/bin"


@pytest.fixture(autouse=os.environ.get("KILN_TEST_NEON") == "1")
def on_neon(monkeypatch):
    emulate_neon(monkeypatch)


@pytest.fixture(autouse=True)
def on_device(monkeypatch):
    if device := os.environ.get("KILN_TEST_DEVICE"):
        replace_emulator(monkeypatch, device)


@pytest.fixture(autouse="KILN_TEST_GPU" in os.environ)
def on_gpu(monkeypatch, on_device):
    emulate_gpu(monkeypatch, os.environ.get("KILN_TEST_GPU", "sm_80"))
