"""A job costs what it needs, and one that does not fit is an error."""

import resource
import subprocess
import sys

import numpy as np
import onnx
import pytest
import toys
from checkout import shell_environment
from onnx_support import OPT_LEVELS, assert_matches_reference, floats, parse

import kiln

KILN = toys.ROOT / "build/bin/kiln"


def run_script(script, *arguments, **options):
    command = [sys.executable, "-c", script, *map(str, arguments)]
    environment = shell_environment() | {"KILN_CACHE_SIZE": "0", "OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def heavy(tmp_path_factory):
    """A product with 64 MB of weights, each of whose outputs is 4096 for an input of ones."""
    model = parse("g (float[1, 4096] x) => (float[1, 4096] y) { y = MatMul(x, w) }")
    weights = np.resize(np.float32([0, 2]), (4096, 4096)).T
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    path = tmp_path_factory.mktemp("limits") / "heavy.onnx"
    onnx.save(model, path)
    return path


RAISE_THE_LIMIT = """
import re, resource, sys, numpy, kiln, kiln._isolation
kind, field = getattr(resource, sys.argv[2]), sys.argv[3]
used = int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
for room in range(16 << 20, 8 << 30, 48 << 20):
    resource.setrlimit(kind, (used + room, -1))
    try:
        model = kiln.compile(sys.argv[1], threads=1)
        break
    except kiln.Error as error:
        print(str(error).splitlines()[0])
assert (model(numpy.ones((1, 4096), "f")) == 4096).all()
"""


@pytest.mark.parametrize("limit", [("RLIMIT_AS", "VmSize"), ("RLIMIT_DATA", "VmData")], ids=min)
def test_a_compile_under_a_memory_limit_raises_or_is_right(heavy, limit):
    errors = run_script(RAISE_THE_LIMIT, heavy, *limit).splitlines()
    assert any("heavy.onnx: error: out of memory" in line and "ulimit" in line for line in errors)
    assert all("heavy.onnx: error: " in line for line in errors)


def test_the_command_says_that_it_is_out_of_memory(heavy):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (48 << 20, -1))

    command = [KILN, "compile", heavy, "-o", heavy.with_suffix(".kiln")]
    result = subprocess.run(command, preexec_fn=limit, capture_output=True, text=True)
    assert result.returncode == 1
    assert "memory" in result.stderr
    assert list(heavy.parent.iterdir()) == [heavy]


def test_errors_and_reports_come_back_from_the_compilers_process(heavy):
    script = """
import resource, sys, kiln
resource.setrlimit(resource.RLIMIT_AS, (1 << 40, -1))
print(kiln.compile(sys.argv[1], quantize="w8").quantization[0].weights)
try:
    kiln.compile(sys.argv[1], target="z80")
except kiln.Error as error:
    print(error)
"""
    weights, error = run_script(script, heavy).splitlines()
    assert int(weights) == 4096 * 4096
    assert "'z80'" in error


def test_a_compile_that_can_start_no_thread(heavy):
    def give_threads_stacks_that_fit_nowhere():
        resource.setrlimit(resource.RLIMIT_STACK, (1 << 46, -1))

    script = """
import sys, kiln
try:
    kiln.compile(sys.argv[1])
except kiln.Error as error:
    print(error)
"""
    # Only the last step cannot do without one.
    error = run_script(script, heavy, preexec_fn=give_threads_stacks_that_fit_nowhere)
    assert "heavy.onnx: error: cannot link the kernels" in error


MEASURE_A_SEARCH = """
import re, sys, numpy, kiln
def read(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
model = kiln.load(sys.argv[1])
x = numpy.full(2 * 10**7, 0, model.inputs[0].dtype)
x[:: 10**6] = 1
inputs = [x.reshape(-1, *info.shape[1:]).astype(info.dtype, copy=False) for info in model.inputs]
before = read("VmRSS")
assert model(*inputs).ravel()[:20].tolist() == eval(sys.argv[2])
print((read("VmHWM") - before) / x.size)
"""


@pytest.mark.parametrize(
    ("graph", "expected"),
    [
        ("(bool[n] x) => (y) { y = NonZero(x) }", range(0, 2 * 10**7, 10**6)),
        ("(float[n, 1000] x) => (y) { y = NonZero(x) }", range(0, 20000, 1000)),
        ("(float[n] x, bool[m] c) => (y) { y = Compress(x, c) }", [1] * 20),
        (
            "(float[n, 1000] x) => (y) { at = NonZero(x) t = Transpose(at) y = GatherND(x, t) }",
            [1] * 20,
        ),
    ],
)
def test_a_search_takes_under_two_bytes_for_each_element(tmp_path, graph, expected):
    kiln.compile(parse("g " + graph)).save(tmp_path / "search.kiln")
    assert float(run_script(MEASURE_A_SEARCH, tmp_path / "search.kiln", list(expected))) < 2


def list_names(prefix, count):
    return ", ".join(f"{prefix}{i}" for i in range(count))


def declare_inputs(count):
    return ", ".join(f"float[n{i}, 3] x{i}" for i in range(count))


def wide_concat(count):
    text = f"g ({declare_inputs(count)}) => (y) {{ y = Concat<axis=0>({list_names('x', count)}) }}"
    return text, {f"x{i}": floats(i % 5, 3) + i for i in range(count)}


def concat_of_equal_sizes(count):
    names = list_names("x", 2 * count)
    inputs = ", ".join(f"float[2, 3] x{i}" for i in range(2 * count))
    text = f"g ({inputs}) => (y) {{ y = Concat<axis=1>({names}) }}"
    return text, {f"x{i}": floats(2, 3) + i for i in range(2 * count)}


def chain_of_concats(count):
    nodes = [
        f"y{i} = Concat<axis=0>({f'y{i - 1}' if i > 1 else 'x0'}, x{i})" for i in range(1, count)
    ]
    text = f"g ({declare_inputs(count)}) => (y{count - 1}) {{ {' '.join(nodes)} }}"
    return text, wide_concat(count)[1]


def wide_split(count):
    names, sizes = list_names("y", count), np.arange(count) % 5
    text = f"g (float[n, 3] x, int64[{count}] sizes) => ({names}) {{ {names} = Split(x, sizes) }}"
    return text, {"x": floats(sizes.sum(), 3), "sizes": sizes}


def wide_sum(count):
    text = f"g ({declare_inputs(count)}) => (y) {{ y = Sum({list_names('x', count)}) }}"
    return text, {f"x{i}": floats(4 if i % 3 else 1, 3) for i in range(count)}


WIDE = pytest.mark.parametrize(
    "make", [wide_concat, concat_of_equal_sizes, chain_of_concats, wide_split, wide_sum]
)


@WIDE
@pytest.mark.parametrize("opt_level", OPT_LEVELS)
def test_wide_graphs_are_right(make, opt_level):
    text, feed = make(70)
    assert_matches_reference(parse(text), [feed], opt_level)


@WIDE
def test_the_ir_of_a_wide_graph_grows_linearly(tmp_path, make):
    def count_lines(operands, stage):
        onnx.save(parse(make(operands)[0]), tmp_path / "wide.onnx")
        command = [KILN, "compile", tmp_path / "wide.onnx", "--stop-after", stage, "-o", "-"]
        return subprocess.check_output(command).count(b"\n")

    for stage in ("import", "loops"):
        assert count_lines(400, stage) < 5 * count_lines(100, stage)
