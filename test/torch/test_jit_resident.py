"""Launches on CUDA tensors, as far as that goes without a GPU: the emulator plays its part."""

from types import SimpleNamespace

import pytest
import torch

import kiln
import kiln.language as tl
from kiln._jit import cuda


class Resident(torch.Tensor):
    is_cpu, is_cuda, device = False, True, "emulator"


@pytest.fixture(autouse=True)
def _emulator_as_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=None))
    create_words = cuda.create_words
    monkeypatch.setattr(cuda, "create_words", lambda _, count: create_words("cpu", count))


@kiln.jit
def accumulate(x, y, LOUD: tl.constexpr = False):
    i = tl.arange(0, 8)
    tl.store(y + i, tl.load(y + i) + tl.load(x + i))
    if LOUD:
        print("first", tl.load(x))
        tl.device_assert(tl.load(x) > 0, "not positive")


@pytest.mark.parametrize(("x", "y"), [(0, 16), (1, 19), (1, 9)])
def test_views_of_any_alignment(x, y):
    memory = torch.arange(32.0)
    expected = memory.clone()
    expected[y : y + 8] += memory[x : x + 8]
    kernel = accumulate[(1,)](*(memory[i : i + 8].as_subclass(Resident) for i in (x, y)))
    assert torch.equal(memory, expected)
    assert ".target sm_90a" in kernel.asm["ptx"]


def test_prints_and_assertions_come_back(capsys):
    x, y = (torch.ones(8).as_subclass(Resident) for _ in range(2))
    with pytest.raises(kiln.Error, match="not positive"):
        accumulate[(1,)](-x, y, True)
    accumulate[(1,)](x, y, True)
    assert [line.split()[-1] for line in capsys.readouterr().out.splitlines()] == ["-1.0", "1.0"]


def test_tuning_restores_them():
    y = torch.ones(8).as_subclass(Resident)
    with kiln._jit.trials._restoring([y[::2]]):
        y[:7] = 5
    assert y.tolist() == [1] * 8


def test_all_tensors_must_be_in_one_place():
    y = torch.ones(8).as_subclass(Resident)
    with pytest.raises(kiln.Error, match="'y' is on emulator, but the tensors before it"):
        accumulate[(1,)](torch.ones(8), y)
    with pytest.raises(kiln.Error, match="are on emulator, not on cpu"):
        accumulate[(1,)](y, y, device="cpu")
