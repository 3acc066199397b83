"""Has the compiler verify its IR after every pass, and can move any test to NEON or a GPU."""

import os
import sysconfig
from pathlib import Path

import pytest
from emulation import emulate_neon
from gpu_support import emulate_gpu
from recording import record

os.environ.setdefault("KILN_VERIFY", "1")
# NVIDIA's package puts ptxas here.
os.environ["PATH"] += f"{os.pathsep}{sysconfig.get_path('purelib')}/nvidia/cuda_nvcc/bin"


@pytest.fixture(autouse=os.environ.get("KILN_TEST_NEON") == "1")
def on_neon(monkeypatch):
    emulate_neon(monkeypatch)


@pytest.fixture(autouse=True)
def recorded(monkeypatch, request):
    if folder := os.environ.get("KILN_TEST_RECORD"):
        record(monkeypatch, Path(folder), request.node.nodeid.removeprefix("test/python/"))


@pytest.fixture(autouse="KILN_TEST_GPU" in os.environ)
def on_gpu(monkeypatch, recorded):
    emulate_gpu(monkeypatch, os.environ.get("KILN_TEST_GPU", "sm_80"))
