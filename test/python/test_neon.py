"""AArch64 code, run under qemu-user: a sample of the other files' tests, moved to NEON.

With KILN_TEST_NEON=1, those files run there in full.
"""

import subprocess

import numpy as np
import pytest
import test_attention as attention
import test_convolution as convolution
import test_elementwise as elementwise
import test_integer_kernels as integers
import test_maps as maps
import test_matmul as matmul
import test_numerics as numerics
import toys
from emulation import QEMU, SERVER, emulate_neon
from onnx_support import Fed, assert_matches_reference, floats, single_node
from random_graphs.agreement import find_mismatch
from random_graphs.steps import generate

import kiln

pytestmark = [
    pytest.mark.usefixtures("on_neon"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]


def test_matmul(tmp_path):
    matmul.test_one_build_serves_every_size(tmp_path, "neon")
    matmul.test_random_static_sizes_with_an_epilogue(tmp_path, "neon")


def test_convolution_and_pooling(tmp_path):
    convolution.test_random_geometry(tmp_path, "neon", 2)


def test_dense_depthwise_and_pointwise_convolutions_at_every_size(tmp_path):
    convolution.test_one_build_serves_every_image_size(tmp_path, "neon")


@pytest.mark.parametrize("strategy", ["winograd2", "winograd4"])
def test_winograd(tmp_path, strategy):
    schedule = f"{strategy}, tile = [6, 12], task = [12, 24], unroll = 2"
    model = convolution.winograd(1, 1, 1, schedule, {0, 1, 2}).compile(tmp_path)
    assert strategy in model.kernels[-1].schedule
    for sizes in [(1, 1, 1), (2, 5, 9), (0, 4, 4), (1, 8, 3), (1, 23, 17)]:
        convolution.winograd(*sizes, schedule, {0, 1, 2}).check(model, 5e-6)


def test_attention(tmp_path):
    attention.test_static_sizes(tmp_path, "neon", 2)
    model = attention.dynamic_attention(2, 2, 2, 2).compile(tmp_path)
    for sizes in [(1, 1, 1, 1), (3, 7, 5, 2), (37, 130, 20, 33)]:
        attention.dynamic_attention(*sizes).check(model)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("op", ["LayerNormalization", "InstanceNormalization"])
def test_norms(op, dynamic):
    operands = [Fed(floats(2, 37, 37)), floats(37), floats(37) + 1]
    model, feed = single_node(op, operands, dynamic=dynamic)
    assert_matches_reference(model, [feed], 2)


def test_reductions_and_data_movement(tmp_path):
    maps.test_dynamic_reductions(tmp_path, "neon")
    maps.test_data_movement(tmp_path, np.int8)


@pytest.mark.parametrize("name", ["f32", "f16", "bf16"])
def test_floats(name):
    elementwise.test_correctly_rounded_float_ops(name, {})
    elementwise.test_transcendental_functions(name, {})
    elementwise.test_casts(name, {})


def test_integers():
    elementwise.test_integer_ops("i32", {})


def test_polynomials():
    numerics.test_relative_error("neon")


def test_half_precision_products(tmp_path):
    matmul.test_element_types(tmp_path, np.float16, 1e-3)
    attention.test_element_types(tmp_path, np.float16, 1e-3)


@pytest.mark.parametrize("seed", range(1000, 1020))
def test_random_graphs(seed):
    graph = generate(seed)
    assert find_mismatch(graph, graph.finish()) is None


@pytest.mark.parametrize("cpu", ["cortex-a57", "max"])
def test_a_later_core_gets_its_own_code(tmp_path, monkeypatch, cpu):
    """The V1 adds SVE and 16-bit arithmetic, which the A57 would crash on."""
    monkeypatch.undo()
    emulate_neon(monkeypatch, "neon,neoverse-v1", cpu)
    matmul.test_element_types(tmp_path, np.float16, 1e-3)
    elementwise.test_correctly_rounded_float_ops("f16", {})
    elementwise.test_casts("f32", {})


@pytest.mark.parametrize("target", ["neon", "neoverse-n1"])
def test_quantised_contractions(tmp_path, monkeypatch, target):
    """The N1 has the dot product of bytes."""
    monkeypatch.undo()
    emulate_neon(monkeypatch, target, "max")
    integers.every_kind(lambda index: [(5, 37, 9)]).run(tmp_path)
    model = integers.every_grouping().run(tmp_path, 2e-6)
    assert any("dot4" in s for s in integers.schedules(model)) == (target != "neon")


def test_a_bad_input_is_an_error():
    inputs, culprit = toys.bad_inputs("unequal-symbol")
    with pytest.raises(kiln.Error, match=culprit):
        kiln.compile(toys.dense()).run(inputs)


def test_the_gpu_emulator_switches_fibers():
    subprocess.run([*QEMU, SERVER.with_name("kiln-fiber-test-aarch64")], check=True)
