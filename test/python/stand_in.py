"""Gives child processes the stand-in CUDA driver of test/Runtime."""

from pathlib import Path

import pytest

FOLDER = Path(__file__).resolve().parents[2] / "build/test/Runtime/driver"


def use_stand_in(monkeypatch):
    if not (FOLDER / "libcuda.so.1").exists():
        pytest.skip("the stand-in driver is built only where CMake finds cuda.h")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(FOLDER), prepend=":")
