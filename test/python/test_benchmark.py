"""The parts of `./dev bench` that need no peer: its arithmetic, checks, workloads and workers."""

import os
import signal

import numpy as np
import pytest

from bench import summary, tables
from bench.engines import PEERS
from bench.measure import RejectedError, check
from bench.results import Compilation, Entry, Report, Result, Start, load_report
from bench.worker import Worker, WorkerError
from bench.workloads import load_workloads


def timed(engine, rounds, threads=1):
    footprint = Compilation(2.0, 3.0, 10**8, 10**7), Start(0.01, 0.05, 9 * 10**7, 10**7)
    return Entry(engine, threads, None, *footprint, 1e-6, rounds, 1.0)


def result(name, *entries):
    return Result(name, "models", name.title(), 10**9, list(entries), {1: [4e9, 4e9, 2e9]})


def test_ratios_compare_within_a_round():
    # The machine slows down between the two engines' turns of the second round.
    measured = result("a", timed("kiln", [0.5, 0.5, 1.0]), timed("iree", [1.0, 2.0, 2.0]))
    assert measured.speedup("iree", 1) == 2
    assert measured.share_of_peak(1) == 0.5
    assert measured.speedup("iree", 2) is None


def test_summary_names_what_a_peer_could_not_run():
    def workload(name, peer):
        kiln = timed("kiln", [1.0]), timed("kiln-dynamic", [1.25]), timed("kiln", [0.625], 2)
        return result(name, *kiln, peer)

    results = [
        workload("a", timed("iree", [8.0])),
        workload("b", timed("iree", [0.5])),
        workload("c", Entry("iree", 1, "cannot compile: no such op")),
    ]
    assert set(summary.summarize(results)) >= {
        "1 thread, against IREE: geometric mean 2.00x, minimum 0.50x (b); without c",
        "1 thread, dynamic against static: geometric mean 0.80x, minimum 0.80x (a)",
        "2 threads against 1: a 1.60x, b 1.60x, c 1.60x",
        "IREE FAILED on c: cannot compile: no such op",
    }
    lines = tables.format_report(Report("CPU", {}, results)).splitlines()
    row = next(line for line in lines if line.startswith("| C "))
    assert row.replace("|", " ").split() == ["C", "1000", "25%", "1250", "failed"]


def test_later_results_replace_earlier_ones(tmp_path):
    old, other = result("a", timed("kiln", [2.0])), result("b", Entry("kiln", 1, "crashed"))
    new = result("a", timed("kiln", [1.0]))
    paths = [tmp_path / name for name in ("first", "second", "elsewhere")]
    Report("CPU", {}, [old, other]).save(paths[0])
    Report("CPU", {}, [new]).save(paths[1])
    Report("another CPU", {}, [new]).save(paths[2])
    assert load_report(paths[:2]).results == [new, other]
    with pytest.raises(ValueError, match="different machines"):
        load_report(paths)


@pytest.mark.parametrize("wrong", [[1, 2.001], [1, np.nan], [[1, 2]]])
def test_a_wrong_output_is_rejected(wrong):
    expected = [np.array([100.0]), np.array([1.0, 2.0])]
    assert check([expected[0], np.array([1, 2.0001])], expected) == pytest.approx(5e-5)
    with pytest.raises(RejectedError):
        check([expected[0], np.array(wrong)], expected)


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_large_value_excuses_no_other(is_quantized):
    expected = np.append(np.random.default_rng(0).standard_normal(999), 1e30)
    check([expected + 1e-6], [expected], is_quantized)
    with pytest.raises(RejectedError):
        check([np.append(-expected[:-1], 1e30)], [expected], is_quantized)


def test_workloads_inherit_all_but_their_group():
    workloads = load_workloads()
    base, variant = workloads["bert-base"], workloads["bert-base-40"]
    assert (variant.network, variant.inputs) == (base.network, base.inputs)
    assert variant.peers != base.peers
    assert variant.make_inputs()["input_ids"].shape == (1, 40)
    assert {peer for workload in workloads.values() for peer in workload.peers} <= set(PEERS)


def test_a_worker_is_suspended_between_calls():
    with Worker("importlib:import_module", "os") as worker:
        pid = worker.call("getpid")
        assert os.waitid(os.P_PID, pid, os.WSTOPPED).si_status == signal.SIGSTOP
        assert worker.call("getpid") == pid
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.parametrize(
    ("call", "reason"),
    [(["abort"], "ended by SIGABRT"), (["stat", "/missing"], "^FileNotFoundError.*missing")],
)
def test_a_worker_that_dies_says_why(call, reason):
    worker = Worker("importlib:import_module", "os")
    with worker, pytest.raises(WorkerError, match=reason):
        worker.call(*call)
