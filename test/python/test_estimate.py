"""`kiln.estimate`: its counts, its fit, its cache and its refusals. No test depends on a time."""

import json

import numpy as np
import pytest
from onnx_support import Fed, floats, parse, single_node

import kiln
from bench.estimates.networks import FAMILIES, draw_network
from kiln._estimate import calibration, probes
from kiln._estimate.machine import USUAL_CYCLES, Machine
from kiln._subject import Subject

MACHINE = Machine(
    1,
    {kind: 4e-10 * cycles for kind, cycles in USUAL_CYCLES.items()},
    {"weights": 1.0, "tensors": 1.0},
    [2**15, 2**26],
    [6e10, 1e10],
)


def count(source, **options):
    return json.loads(Subject("estimate", source, None, options).run()["json"])


def product(rows, **options):
    return single_node("MatMul", [Fed(floats(rows, 96)), floats(96, 480)], **options)[0]


@pytest.fixture
def calibrations(tmp_path, monkeypatch):
    """Stands in for the measurements, and lists the thread count of each."""
    made = []
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(calibration, "calibrate", lambda x: made.append(x.threads) or MACHINE)
    return made


def test_a_real_calibration_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    first = kiln.estimate(product(64), threads=1)
    assert first.seconds > 0
    assert kiln.estimate(product(64), threads=1) == first


def test_the_probes_do_every_kind_of_work():
    counts = count(probes.write_float_probe()), count(probes.write_quantised_probe(), quantize="w8")
    kinds = {kind for x in counts for launch in x["launches"] for kind in launch["costs"]}
    assert kinds | {"lanes", "launch"} == USUAL_CYCLES.keys()


def test_a_fit_finds_a_machine_from_its_times():
    slower = {kind: (3 if kind == "winograd" else 2) * x for kind, x in MACHINE.seconds.items()}
    real = Machine(1, slower, MACHINE.slowdowns, MACHINE.working_sets, MACHINE.bandwidths)
    probe = count(probes.write_float_probe())
    fitted = MACHINE.fit([(probe, real.predict(probe))])
    for seed in range(len(FAMILIES)):
        unseen = count(draw_network(seed)[1])
        assert fitted.predict(unseen).sum() == pytest.approx(real.predict(unseen).sum(), rel=0.1)


@pytest.mark.usefixtures("calibrations")
def test_kernels_and_memory_are_those_of_the_compiled_model():
    _, network, _ = draw_network(2)
    found = kiln.estimate(network, threads=1)
    assert {x.name for x in found.kernels} == {x.name for x in kiln.compile(network).kernels}
    assert found.seconds == pytest.approx(sum(x.seconds for x in found.kernels))

    small, large = (kiln.estimate(product(rows), target="avx2") for rows in (60, 600))
    assert large.seconds == pytest.approx(10 * small.seconds, rel=0.2)
    assert large.weight_bytes == 4 * 96 * 480
    assert 0 <= large.tensor_bytes - 4 * 600 * (96 + 480) <= 2**17, "but for the scratch"
    assert kiln.estimate(product(60), quantize="w8").weight_bytes < small.weight_bytes / 3
    assert "matmul" in repr(small)
    assert small.to_dict()["kernels"][0]["calls"] == 1


def test_calibrates_for_each_thread_count_when_asked_and_after_damage(calibrations, tmp_path):
    for threads, again in [(1, False), (1, False), (3, False), (1, True)]:
        kiln.estimate(product(4), threads=threads, calibrate=again)
    assert calibrations == [1, 3, 1]
    whole = next((tmp_path / "calibrations").iterdir()).read_text()
    damaged = [whole[:40], "[]", whole.replace("sums", "x"), whole.replace("4e-10", "-1")]
    damaged += ["[" * 100_000, whole.replace("4e-10", "1e308"), whole.replace("32768", "1e9")]
    for text in damaged:
        for path in (tmp_path / "calibrations").iterdir():
            path.write_text(text)
        assert kiln.estimate(product(4), threads=1).seconds > 0
    assert len(calibrations) == 3 + len(damaged)


def test_dynamic_sizes_must_be_given(calibrations):
    with pytest.raises(kiln.Error, match="input 'x0' has dynamic sizes"):
        kiln.estimate(product(60, dynamic=True))
    assert not calibrations
    fixed = kiln.estimate(product(60, dynamic=True), shapes={"x0": (60, 96)})
    assert fixed.seconds == kiln.estimate(product(60)).seconds


@pytest.mark.usefixtures("calibrations")
def test_refusals():
    search, _ = single_node("NonZero", [Fed(floats(5))])
    branch = parse("""g (bool c, float[3] x) => (float[3] y) {
        y = If(c) <then_branch = a () => (float[3] z) { z = Exp(x) },
                   else_branch = b () => (float[3] z) { z = Neg(x) }>
    }""")
    for source, options, message in [
        (search, {}, "sizes depend on its data"),
        (branch, {}, "a branch or a loop"),
        (product(4), {"target": "sm_80"}, "has no model of its time"),
        (product(4), {"device": "cuda"}, "only a CPU's time"),
        (product(4), {"target": "avx2,avx512"}, "for one target"),
        (product(4), {"opt_level": 0}, "the plain path"),
        (product(4), {"entry": "other"}, "no entry point 'other'"),
        (product(4), {"inputs": {"x0": np.zeros((4, 96), np.float32)}}, "as `shapes`"),
        (kiln.compile(product(4)), {}, "already compiled"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            kiln.estimate(source, **options)
