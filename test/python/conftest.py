"""Has the compiler verify its IR after every pass, and can move any test to NEON."""

import os

import pytest
from emulation import emulate_neon

os.environ.setdefault("KILN_VERIFY", "1")


@pytest.fixture(autouse=os.environ.get("KILN_TEST_NEON") == "1")
def on_neon(monkeypatch):
    emulate_neon(monkeypatch)
