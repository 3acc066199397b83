"""Gives each test a fresh Dynamo and the same random numbers."""

import pytest
import torch


@pytest.fixture(autouse=True)
def _isolate():
    torch.manual_seed(0)
    torch.compiler.reset()
