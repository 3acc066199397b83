"""`kiln.check`, `kiln.profile` and `kiln.tune`. The commands' tests cover what they compute."""

import json
import math
import re
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from test_check import CHAIN
from test_interrupts import ENDLESS, interrupted, loop
from test_limits import run_script
from test_profile import save_two_layers
from test_tune import ODD, assert_computes_layers, save_layers
from toys import kiln_cli

import kiln

X = np.random.default_rng(0).standard_normal((5, 64), np.float32)
CURVE = np.tanh(np.maximum(-X, 0))
EXPECTED = {"same": -X, "y": -(CURVE + X * X)}


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toys.parse(CHAIN), "chain.onnx")


def test_a_check_reports_what_the_command_does():
    report = kiln.check("chain.onnx", shapes={"x": (9, 64)}, rtol=0, atol=0)
    flags = ["chain.onnx", "--shape", "x=9,64", "--rtol", 0, "--atol", 0]
    assert not report
    assert report.first_node == "squash"
    assert [(x.name, x.matches) for x in report.outputs] == [("same", True), ("y", False)]
    assert 0 < report.outputs[1].largest_error < 1e-5
    assert report.to_dict() == json.loads(kiln_cli("check", *flags, "--json", status=1).stdout)
    printed = kiln_cli("check", *flags, status=1)
    assert str(report) == printed.stdout + printed.stderr.partition("error: ")[2].rstrip()


@pytest.mark.parametrize("inputs", [X, (X,), {"x": X}], ids=["array", "tuple", "dict"])
def test_every_kind_of_model_is_checked(inputs):
    model = kiln.compile("chain.onnx")
    model.save("chain.kiln")
    for source in ("chain.onnx", toys.parse(CHAIN), model, Path("chain.kiln")):
        assert kiln.check(source, inputs, expect=EXPECTED)
        assert not kiln.check(source, inputs, expect=EXPECTED | {"same": X})


def test_expected_intermediate_tensors_lead_to_the_node():
    wrong = {"same": -X, "curve": CURVE + 1, "y": EXPECTED["y"] - 1}
    assert kiln.check("chain.onnx", X, expect=wrong).first_node == "squash"


def test_a_wrong_shape_is_infinitely_wrong():
    (output,) = kiln.check(toys.identity(X), X, expect=X[1:]).outputs
    assert (output.matches, output.largest_error) == (False, math.inf)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: kiln.check("missing.onnx"), "missing.onnx: error: cannot read"),
        (lambda: kiln.check("chain.onnx", (X, X)), "got 2 inputs, but the model takes 1"),
        (lambda: kiln.check("chain.onnx", {"z": X}), "input 'z'"),
        (lambda: kiln.check("chain.onnx", X.astype("f8")), "f32"),
        (lambda: kiln.check("chain.onnx", X, expect={"y": X}), "no array for output 'same'"),
        (lambda: kiln.check("chain.onnx", expect=[X]), "expect must be a dict"),
        (lambda: kiln.check("chain.onnx", rtol=-1), "rtol must be"),
        (lambda: kiln.check("chain.onnx", opt_level=0), "needs expect"),
        (lambda: kiln.check(kiln.compile("chain.onnx")), "needs expect"),
        (lambda: kiln.profile(3), "cannot compile a int"),
        (lambda: kiln.profile("chain.onnx", seed=-1), "seed must be"),
        (lambda: kiln.profile("chain.onnx", shapes={"x": (3,)}), "'x'"),
        (lambda: kiln.profile(kiln.compile("chain.onnx"), target="avx2"), "takes no 'target'"),
        (lambda: kiln.tune(kiln.compile("chain.onnx")), "already compiled"),
        (lambda: kiln.tune("chain.onnx", budget=math.nan), "budget must be"),
        (lambda: kiln.tune("chain.onnx", opt_level=0), "no schedules"),
        (lambda: kiln.tune("chain.onnx", target=["avx2", "native"]), "one target"),
        (lambda: kiln.tune("chain.onnx", target="sm_80", device="emulator"), "says nothing"),
    ],
)
def test_a_bad_call_is_an_error(call, message):
    with pytest.raises(kiln.Error, match=re.escape(message)):
        call()


def test_an_unknown_option_is_a_type_error():
    with pytest.raises(TypeError, match=r"profile\(\) got an unexpected keyword argument 'htm'"):
        kiln.profile("chain.onnx", htm="page.html")


def test_a_profile_of_a_compiled_model():
    save_two_layers()
    report = kiln.profile(kiln.compile("net.onnx", threads=1), X)
    (group,) = report.operators
    (kernel,) = group.kernels
    assert (report.threads, group.name, report.kernels) == (1, "matmul", [kernel])
    assert [launch.nodes for launch in kernel.launches] == [["first"], ["second"]]
    assert report.total.flops == report.to_dict()["total"]["flops"] == 2 * 2 * 5 * 64 * 64
    assert "matmul (1 kernel)" in repr(report)

    report.save_html("page.html")
    report.save_trace("trace.json")
    assert "<circle" in Path("page.html").read_text()
    assert len(json.loads(Path("trace.json").read_text())["traceEvents"]) == 3
    with pytest.raises(kiln.Error, match="would replace the model's source"):
        report.save_html("net.onnx")


def test_a_model_that_is_compiled_for_its_inputs_is_profiled_for_them():
    graph = """net (float[5, 64] x, int64[1] axes) => (float[?] y) {
        y = ReduceSum<keepdims = 0>(x, axes)
    }"""
    model = kiln.compile(toys.parse(graph), target="sm_80", device="emulator")
    report = kiln.profile(model, (X, np.int64([1])))
    assert isinstance(report, kiln.EmulatorProfile)
    assert report.total["global_read_bytes"] >= X.nbytes
    assert "measures no time" in str(report)
    with pytest.raises(kiln.Error, match="needs inputs"):
        kiln.profile(model)


def test_tuning_writes_records_that_a_compile_uses():
    save_layers("net.onnx")
    options = {"tuning": "records.jsonl", "threads": 1}
    report = kiln.tune(onnx.load("net.onnx"), budget=0.001, **options)
    (kernel,) = report.kernels
    assert (report.records, report.tried) == ("records.jsonl", kernel.tried)
    assert f"Tried {kernel.tried} schedules" in str(report)

    record = json.loads(Path("records.jsonl").read_text())
    assert len(record["tried"].split()) == kernel.tried > 0
    Path("records.jsonl").write_text(json.dumps(record | {"schedule": ODD}) + "\n")
    model = kiln.compile("net.onnx", **options)
    assert {kernel.schedule for kernel in model.kernels} == {ODD}
    assert_computes_layers(model)


@pytest.mark.parametrize("function", [kiln.check, kiln.profile, kiln.tune])
def test_an_interrupt_ends_the_work(function):
    source, inputs = loop("Neg"), (ENDLESS, np.ones(4, "f"))
    # A compiled model is well into its run by the time of the interrupt.
    options = {"expect": inputs[1]} if function is kiln.check else {}
    given = source if function is kiln.tune else kiln.compile(source)
    with pytest.raises(KeyboardInterrupt), interrupted():
        function(given, inputs, **options)
    for thread in threading.enumerate():
        if thread.name == f"kiln.{function.__name__}":
            thread.join(timeout=60)
            assert not thread.is_alive()


def test_a_check_under_a_memory_limit_runs_in_its_own_process():
    script = """if True:
        import resource, sys, kiln
        resource.setrlimit(resource.RLIMIT_AS, (64 << 30, -1))
        print(kiln.check("chain.onnx", rtol=0, atol=0).first_node)"""
    assert run_script(script) == "squash\n"
