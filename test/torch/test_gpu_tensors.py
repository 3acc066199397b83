"""CUDA tensors, streams and `kiln.llm` on the device that KILN_TEST_DEVICE names.

Without a GPU, the same models run on the emulator, with tensors on the CPU.
"""

import multiprocessing
import os

import pytest
import torch
from test_llm import check_family, make

import kiln

DEVICE = os.environ.get("KILN_TEST_DEVICE", "emulator")
OPTIONS = {"target": "sm_80,sm_90a", "device": DEVICE}
MEMORY = DEVICE if DEVICE != "emulator" and torch.cuda.is_available() else "cpu"
needs_a_gpu = pytest.mark.skipif(MEMORY == "cpu", reason="needs PyTorch's CUDA tensors")


@pytest.fixture(autouse=True)
def _without_gradients():
    with torch.no_grad():
        yield


def make_layers():
    return torch.nn.Sequential(torch.nn.Linear(24, 64), torch.nn.GELU(), torch.nn.Linear(64, 8))


def compile_layers(**options):
    module, shapes = make_layers().eval(), {"input": ("batch", 24)}
    return module, kiln.compile(module, (torch.randn(5, 24),), shapes=shapes, **OPTIONS, **options)


def check(actual, module, x, tolerance=1e-4):
    assert actual.device == x.device
    torch.testing.assert_close(actual.cpu(), module(x.cpu()), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 1e-4), ("f16", 1e-2)])
def test_shapes_change_and_repeat(precision, tolerance):
    module, model = compile_layers(precision=precision)
    for batch in [5, 5, 5, 130, 1, 5]:
        x = torch.randn(batch, 24).to(MEMORY)
        check(model(x), module, x, tolerance)


def test_a_replayed_run_reads_new_values():
    module, model = compile_layers()
    x = torch.empty(5, 24, device=MEMORY)
    for _ in range(5):
        check(model(x.normal_()), module, x)


def test_strided_and_misaligned_tensors():
    module, model = compile_layers()
    values = torch.randn(121).to(MEMORY)
    for x in (values[:120].view(24, 5).T, values[1:].view(5, 24)):
        check(model(x), module, x)


def test_the_backend_of_torch_compile():
    module, x = make_layers().eval(), torch.randn(5, 24)
    expected = module(x)
    compiled = torch.compile(module.to(MEMORY), backend="kiln", options=OPTIONS)
    torch.testing.assert_close(compiled(x.to(MEMORY)).cpu(), expected, rtol=1e-4, atol=1e-4)


@needs_a_gpu
def test_a_run_follows_the_work_on_its_stream():
    """Each input is written behind a long wait, so a run on another stream would read NaN."""
    module, model = compile_layers()
    sources = torch.randn(4, 5, 24, device=MEMORY)
    inputs, outputs = torch.full_like(sources, torch.nan), []
    streams = [torch.cuda.Stream(MEMORY) for _ in range(2)]
    torch.cuda.synchronize(MEMORY)
    for index, source in enumerate(sources):
        with torch.cuda.stream(streams[index % 2]):
            torch.cuda._sleep(10**8)
            outputs.append(model(inputs[index].copy_(source)).clone())
    torch.cuda.synchronize(MEMORY)
    for output, source in zip(outputs, sources, strict=True):
        check(output, module, source)


@pytest.mark.skipif(DEVICE == "emulator", reason="needs the CUDA driver")
def test_a_forked_child_is_told_why_it_cannot_run():
    module, model = compile_layers()
    x = torch.randn(5, 24)
    array = x.numpy()

    def run_in_child():
        with pytest.raises(kiln.Error, match="forked"):
            model(array)

    child = multiprocessing.get_context("fork").Process(target=run_in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    check(model(x), module, x)


def test_greedy_tokens_equal_those_of_transformers():
    module = make("mistral", num_hidden_layers=1)
    check_family(module, kiln.llm.compile(module, cache_tokens=256, **OPTIONS), count=6)
