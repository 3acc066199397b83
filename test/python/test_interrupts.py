"""Ctrl-C, and any other signal whose handler raises, stops a compile or a run."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
import toys
from checkout import shell_environment
from onnx_support import parse
from test_generation import EXPECTED, PROMPTS, save_attention_model, save_model

import kiln
from kiln import _compiler

ENDLESS = np.array(2**62)
X = np.float32([1, 2, 3, 4])


@contextmanager
def handling(handler, *, every=0.0):
    """Calls `handler` once the process has worked for 20 ms, and then `every` so many seconds."""
    before = signal.signal(signal.SIGPROF, handler)
    signal.setitimer(signal.ITIMER_PROF, 0.02, every)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def interrupted():
    return handling(signal.default_int_handler)


def loop(step):
    return parse(f"""g (int64 n, float[4] x) => (float[4] y) {{
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[4] v) => (bool d, float[4] w) {{
            d = Identity(c)
            w = {step}(v)
        }}>
    }}""")


@pytest.mark.parametrize("options", [{}, {"target": "sm_80", "device": "emulator"}], ids=str)
@pytest.mark.parametrize(("step", "sign"), [("Neg", -1), ("Identity", 1)])
def test_an_endless_loop(step, sign, options):
    model = kiln.compile(loop(step), **options)
    with pytest.raises(KeyboardInterrupt), interrupted():
        model(ENDLESS, X)
    np.testing.assert_array_equal(model(np.array(3), X), sign * X)


@pytest.mark.parametrize("threads", [1, 3])
def test_one_kernel_that_would_take_minutes(threads):
    text = """g (float[1, 1, n, 4] x) => (float[1, 1, n, 4] y) {
        y = Attention(x, x, x)
    }"""
    model = kiln.compile(parse(text, opset=23), threads=threads)
    with pytest.raises(KeyboardInterrupt), interrupted():
        model(np.ones((1, 1, 1 << 20, 4), np.float32))
    np.testing.assert_allclose(model(X.reshape(1, 1, 1, 4)).ravel(), X, rtol=1e-6)


def test_a_handler_may_run_the_model_and_let_the_run_go_on():
    model, results = kiln.compile(loop("Neg")), []

    def handle(*_):
        results.append(model(np.array(1), X).tolist())
        if len(results) == 3:
            raise TimeoutError

    with pytest.raises(TimeoutError), handling(handle, every=0.05):
        model(ENDLESS, X)
    assert results[:3] == [(-X).tolist()] * 3


def test_a_step_of_generation(tmp_path):
    """A step takes 2^62 turns of a loop if its first token is 1, and none if that is 0."""
    body = """
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %many = arith.constant 0x4000000000000000 : index
      %token = tensor.extract %tokens[%c0] : tensor<?xi32>
      %factor = arith.index_cast %token : i32 to index
      %end = arith.muli %factor, %many : index
      %rows = tensor.dim %sampled, %c0 : tensor<?xi32>
      %first = kiln.constant dense<[1.0, 0.0]> : tensor<2xf32>
      %last, %row = scf.while (%i = %c0, %x = %first)
          : (index, tensor<2xf32>) -> (index, tensor<2xf32>) {
        %more = arith.cmpi slt, %i, %end : index
        scf.condition(%more) %i, %x : index, tensor<2xf32>
      } do {
      ^bb0(%i: index, %x: tensor<2xf32>):
        %next = arith.addi %i, %c1 : index
        %negated = kiln.neg %x : tensor<2xf32>
        scf.yield %next, %negated : index, tensor<2xf32>
      }
      %logits = kiln.broadcast %row to [%rows, 2] : tensor<2xf32> -> tensor<?x2xf32>"""
    model = kiln.llm.load(save_model(tmp_path / "model.kiln", 2, body))
    with pytest.raises(KeyboardInterrupt), interrupted():
        model.generate_ids([[1]], 3)
    assert model.generate_ids([[0]], 3) == [[0, 0, 0]]
    assert (model.status.blocks_in_use, model.status.sequences) == (0, 0)


def test_other_sequences_lose_no_token(tmp_path):
    model = kiln.llm.load(save_attention_model(tmp_path / "model.kiln"))
    other = model.stream_ids(PROMPTS[2], 40, ignore_eos=True)
    generator = model._batcher._generator

    class Interrupting:
        def __getattr__(self, name):
            return getattr(generator, name)

        def step(self, *arguments):
            generator.step(*arguments)
            raise KeyboardInterrupt

    model._batcher._generator = Interrupting()
    with pytest.raises(KeyboardInterrupt):
        model.generate_ids([PROMPTS[3]], 40)
    model._batcher._generator = generator
    assert list(other) == EXPECTED[2]


def test_a_compile_is_left_at_once_and_then_stops(monkeypatch):
    compile, has_left, errors = _compiler.compile, threading.Event(), []

    def held_up(*arguments, **options):
        os.kill(os.getpid(), signal.SIGUSR1)
        has_left.wait()
        try:
            return compile(*arguments, **options)
        except kiln.Error as error:
            errors.append(str(error))
            raise

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(_compiler, "compile", held_up)
            kiln.compile(toys.dense())
    finally:
        has_left.set()
        signal.signal(signal.SIGUSR1, before)
    for thread in threading.enumerate():
        if thread.name == "kiln.compile":
            thread.join()
    assert errors == ["model.onnx: error: the compile was cancelled"]
    inputs = toys.dense_inputs()
    toys.assert_dense_outputs(kiln.compile(toys.dense()).run(inputs), inputs)


def test_an_endless_calibration_stops_with_its_compile():
    source = loop("Neg")
    source.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(4, dtype="f"), "eye"))
    source.graph.node.append(onnx.helper.make_node("MatMul", ["y", "eye"], ["z"]))
    source.graph.output[0].name = "z"
    with pytest.raises(KeyboardInterrupt), interrupted():
        signal.setitimer(signal.ITIMER_PROF, 1)
        kiln.compile(source, quantize="int8", calibration=[{"n": ENDLESS, "x": X}])
    for thread in threading.enumerate():
        if thread.name == "kiln.compile":
            thread.join()


INTERRUPT_COMPILES = """
import resource, signal, sys, kiln
signal.signal(signal.SIGALRM, signal.default_int_handler)
resource.setrlimit(resource.RLIMIT_AS, (int(sys.argv[2]), -1))
for milliseconds in (10 + 10 * n * n for n in range(1000)):
    try:
        signal.setitimer(signal.ITIMER_REAL, milliseconds / 1000)
        model = kiln.compile(sys.argv[1])
        signal.setitimer(signal.ITIMER_REAL, 0)
        break
    except KeyboardInterrupt:
        pass
model.save(sys.argv[3])
"""


@pytest.mark.parametrize("limit", [-1, 1 << 40])
def test_compiles_that_are_interrupted_at_any_point(tmp_path, limit):
    source, saved = tmp_path / "net.onnx", tmp_path / "net.kiln"
    onnx.save(toys.dense(), source)
    command = [sys.executable, "-c", INTERRUPT_COMPILES, source, str(limit), saved]
    environment = shell_environment() | {"KILN_CACHE_DIR": str(tmp_path / "cache")}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    inputs = toys.dense_inputs()
    toys.assert_dense_outputs(kiln.load(saved).run(inputs), inputs)
