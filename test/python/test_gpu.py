"""GPU code, run on the emulator: a sample of the other files' tests, and what only a GPU has.

With KILN_TEST_GPU=sm_80, any file runs there in full.
"""

import runpy
from pathlib import Path

import numpy as np
import pytest
import test_accumulation as accumulation
import test_attention as attention
import test_control_flow as control_flow
import test_convolution as convolution
import test_elementwise as elementwise
import test_handwritten as handwritten
import test_maps as maps
import test_matmul as matmul
import test_sequential_ops as sequential
from kernels import Program
from onnx_support import Fed, assert_matches_reference, floats, integers, single_node
from random_graphs.agreement import find_mismatch
from random_graphs.steps import generate

pytestmark = [
    pytest.mark.usefixtures("on_gpu"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
]

SHARED = Path(__file__).parents[3] / "shared/cases/onnx_cases.py"
SHARED_CASES = runpy.run_path(str(SHARED))["CASES"] if SHARED.exists() else {}


@pytest.mark.parametrize("name", SHARED_CASES)
def test_shared_case(name):
    assert_matches_reference(*SHARED_CASES[name](), 2)


@pytest.mark.parametrize("seed", range(2000, 2020))
def test_random_graphs(seed):
    graph = generate(seed)
    assert find_mismatch(graph, graph.finish()) is None


@pytest.mark.parametrize("shape", [(5, 7, 33), (2, 70, 48)])
def test_static_reductions(tmp_path, shape):
    maps.test_static_reductions(tmp_path, shape)


def test_dynamic_reductions(tmp_path):
    model = maps.reductions((2, 2, 2), {0, 1, 2}).compile(tmp_path)
    for shape in [*maps.SHAPES[:-1], (3, 2, 8), (1, 2, 701)]:
        maps.reductions(shape, {0, 1, 2}).check(model)


@pytest.mark.parametrize("task", [(32, 1), (8, 4), (1, 32), (2, 64), (64, 4), (1, 1024)])
def test_any_team_gives_the_same_reduction(tmp_path, task):
    """Along rows a team is neighbouring threads, and along columns it is interleaved."""
    schedule = f"#kiln.schedule<map, tile = [1, 4], task = {list(task)}, unroll = 2>"
    attributes = f"{{{{kiln.schedule = {schedule}}}}}"
    p = Program()
    for axis, dtype in [(0, np.float64), (1, np.float32), (1, np.int8)]:
        x = p.input(p.random(37, 301, dtype=dtype))
        data = x.data.max(axis, keepdims=True)
        p.output(p.op(f"reduce max {{0}} axes [{axis}] {attributes}", [x], data), f"max {axis}")
    model = p.run(tmp_path, 0)
    assert all(f"task = {list(task)}" in kernel.schedule for kernel in model.kernels)


def test_long_sums_do_not_drift(tmp_path):
    p = Program()
    x = p.input(np.full((1, 1_000_001), 0.1, np.float32), {1})
    data = np.float32(x.data.sum(1, np.float64, keepdims=True))
    p.output(p.op("reduce sum {0} axes [1]", [x], data), "sum")
    p.run(tmp_path, 4e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_data_movement(tmp_path, dtype):
    maps.movements((5, 7, 33), (), dtype).run(tmp_path, 0)
    model = maps.movements((2, 2, 2), {0, 1, 2}, dtype).compile(tmp_path)
    for shape in [(3, 1, 5), (5, 7, 33), (2, 3, 32)]:
        maps.movements(shape, {0, 1, 2}, dtype).check(model, 0)


@pytest.mark.parametrize("widths", [(16, 32, 64), (16, 5, 19, 8)])
def test_concatenation(tmp_path, widths):
    maps.test_concatenation_with_seams_between_and_within_vectors(tmp_path, widths)


def test_pooling_and_borders(tmp_path):
    convolution.network(2, 9, 14, ()).run(tmp_path)
    model = convolution.network(1, 1, 1, {0, 2, 3}).compile(tmp_path)
    for sizes in [(1, 1, 1), (2, 3, 8), (1, 13, 6)]:
        convolution.network(*sizes, {0, 2, 3}).check(model)


@pytest.mark.parametrize("name", ["f16", "bf16", "f32", "f64"])
def test_floats(name):
    elementwise.test_correctly_rounded_float_ops(name, {})
    elementwise.test_casts(name, {})


@pytest.mark.parametrize("name", ["f16", "f32", "f64"])
def test_transcendental_functions(name):
    elementwise.test_transcendental_functions(name, {})


@pytest.mark.parametrize("name", ["i8", "ui16", "i64"])
def test_integers(name):
    elementwise.test_integer_ops(name, {})


def test_booleans():
    elementwise.test_boolean_ops({})


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-14), (np.int8, 0)])
def test_products_with_no_tensor_core_form_are_maps(tmp_path, dtype, tolerance):
    p = Program()
    a, b = p.input(p.random(23, 301, dtype=dtype), {0}), p.input(p.random(301, 45, dtype=dtype))
    p.output(matmul.matmul(p, a, b, {0}), "y")
    (kernel,) = p.run(tmp_path, tolerance).kernels
    assert "map" in kernel.schedule


def test_attention_of_f64_is_a_map(tmp_path):
    p = Program()
    qkv = attention.operands(p, 19, 37, 6, 10, dynamic={2}, dtype=np.float64)
    visible = p.input(p.rng.random((19, 37)) < 0.7, {0, 1})
    p.output(attention.attention(p, *qkv, visible, causal=True, dynamic={2}), "y")
    (kernel,) = p.run(tmp_path, 1e-13).kernels
    assert "map" in kernel.schedule


def test_handwritten_kernels():
    handwritten.test_named_op_accumulates_into_its_init(2)
    handwritten.test_generic_with_two_results(2)


@pytest.mark.parametrize(("op", "operands", "attributes"), sequential.CASES)
def test_sequential_ops(op, operands, attributes):
    sequential.test_matches_onnx_runtime(op, operands, attributes, 2)


def test_sort_of_a_line_longer_than_a_block():
    model, feed = single_node("TopK", [Fed(integers(0, 99, 2, 1500)), [1200]], outputs=2)
    assert_matches_reference(model, [feed], 2)
    sequential.test_sorts_nan_last_and_keeps_ties_in_order(np.float16, 2)


@pytest.mark.parametrize("shape", [(20_000,), (2000, 11)])
def test_running_totals(shape):
    accumulation.test_running_totals(shape, 2)


def test_totals_are_wider_than_their_terms():
    accumulation.test_many_updates_of_one_element(np.float16, 9000, 2)
    accumulation.test_product_whose_parts_leave_the_range(2)
    accumulation.test_steps_of_one_operator_do_not_overflow(*accumulation.OVERFLOWING_STEPS[0], 2)


def test_scatter_of_more_rows_than_it_has_owners():
    operands = [Fed(floats(700)), Fed(integers(-700, 700, 300, 1)), Fed(floats(300))]
    model, feed = single_node("ScatterND", operands, reduction="add")
    assert_matches_reference(model, [feed], 2)


@pytest.mark.parametrize("opt_level", [0, 2])
def test_control_flow(opt_level):
    control_flow.test_branches_differ_in_size(opt_level)
    control_flow.test_checks_stay_in_their_branch(opt_level)
    control_flow.test_loop_grows_its_state_and_exits_early(opt_level)
    control_flow.test_states_trade_places(opt_level)
    control_flow.test_nested_control_flow_with_weights(opt_level)
    control_flow.test_scan_along_any_axis_in_any_direction(opt_level)
    control_flow.test_recurrence_of_any_length(opt_level)
