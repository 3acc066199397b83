"""PyTorch's side of running on a GPU, as far as that goes without one."""

from types import SimpleNamespace

import torch

import kiln
from kiln._torch import tensors


def test_a_module_in_f16_on_the_emulator():
    module, x = torch.nn.Linear(24, 8).eval(), torch.randn(5, 24)
    model = kiln.compile(module, (x,), target="sm_80", device="emulator", precision="f16")
    with torch.no_grad():
        torch.testing.assert_close(model(x), module(x), rtol=0, atol=1e-2)


def test_device_tensors_are_copied_only_if_strided_or_misaligned(monkeypatch):
    """CPU tensors play the part of CUDA ones, and the runtime only notes what it is given."""
    calls = []

    def run_on_device(given, stream, allocate):
        calls.append(({name: address for name, _, _, address in given}, stream))
        output, address = allocate("bf16", [2, 3])
        assert output.data_ptr() == address
        return [output]

    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    x = torch.zeros(4, 4)
    inputs = {"plain": x, "strided": x.T, "misaligned": x.flatten()[1:], "number": 3}
    model = SimpleNamespace(_execute_on_device=run_on_device)
    (output,) = tensors._run_on_gpu(model, inputs, x.device)
    ((addresses, stream),) = calls
    assert (stream, output.dtype, output.shape) == (77, torch.bfloat16, (2, 3))
    assert [name for name, address in addresses.items() if address == x.data_ptr()] == ["plain"]
    assert all(address % 16 == 0 for address in addresses.values())
