"""What `kiln.autotune` takes from Triton, and the records that spare later processes its trials."""

import json
import time

import numpy as np
import pytest

import kiln
import kiln.language as tl

STEP = tl.constexpr(1)


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    return tmp_path / "tuning/records.jsonl"


@kiln.jit
def advance(value):
    return value + STEP


@kiln.jit
def count(x, total, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, advance(tl.load(x + i, i < n)), i < n)
    tl.atomic_add(total, tl.sum((i < n).to(tl.int32)))


def tune(sizes=(8, 16), n=40, dtype=np.float32, launch=None, **options):
    """As a new process would. Returns the block that it chose, and those that it timed."""
    tried = []

    def grid(given):
        tried.append(given["BLOCK"])
        time.sleep(0.01 * (given["BLOCK"] != 16))
        return (kiln.cdiv(n, given["BLOCK"]),)

    tuner = kiln.autotune([kiln.Config({"BLOCK": size}) for size in sizes], ["n"], **options)(count)
    x, total = np.zeros(n, dtype), np.array([100], np.int32)
    tuner[grid](x, total, n, **launch or {})
    assert list(x) == [STEP.value] * n
    assert total == n + 100 * ("reset_to_zero" not in options)
    return tuner.best_config.kwargs["BLOCK"], set(tried[:-1])


def test_a_record_spares_the_trials(records):
    assert tune(reset_to_zero=["total"]) == (16, {8, 16})
    record = json.loads(records.read_text())
    assert (record["version"], record["kernel"]) == (1, "count")
    assert record["schedule"].startswith("BLOCK=16,")
    assert tune(reset_to_zero=["total"]) == (16, set())


def test_a_record_serves_only_what_it_was_made_for(monkeypatch):
    tune()
    changes = [{"n": 41}, {"dtype": np.int32}, {"sizes": (16, 8)}, {"launch": {"threads": 7}}]
    for change in [*changes, {"launch": {"target": "avx2"}}]:
        assert tune(**change) == (16, {8, 16}), change
    monkeypatch.setitem(globals(), "STEP", tl.constexpr(2))
    assert tune() == (16, {8, 16})


@pytest.mark.parametrize("block", ["3", "4", "__import__('os')"])
def test_a_record_can_only_pick_a_config_that_compiles(records, block):
    tune((3, 8, 16))
    records.write_text(records.read_text().replace("BLOCK=16", f"BLOCK={block}"))
    assert tune((3, 8, 16)) == (16, {8, 16})
    assert tune((3, 8, 16)) == (16, set())


def test_a_damaged_file_is_a_warning(records):
    tune()
    records.write_bytes(records.read_bytes()[:50] + b"\xff\n")
    with pytest.warns(UserWarning, match="line 1 is not a whole tuning record"):
        assert tune() == (16, {8, 16})
    assert tune() == (16, set())


def test_a_file_that_cannot_be_written_is_a_warning(records):
    records.parent.write_text("")
    with pytest.warns(UserWarning, match="cannot write the tuning records"):
        assert tune() == (16, {8, 16})


def test_pruning():
    def estimate(n, BLOCK, num_warps, **others):
        return abs(BLOCK - 20)

    def drop_16(configs, given, **named):
        return [config for config in configs if config.kwargs["BLOCK"] != 16]

    sizes = (4, 8, 16, 64)
    assert tune(sizes, prune_configs_by={"perf_model": estimate, "top_k": 0.5}) == (16, {8, 16})
    # The record's choice has been pruned.
    pruning = {"perf_model": estimate, "top_k": 2, "early_config_prune": drop_16}
    assert tune(sizes, prune_configs_by=pruning)[1] == {4, 8}
    with pytest.raises(kiln.Error, match="top_k must be"):
        tune(sizes, prune_configs_by={"perf_model": estimate, "top_k": 2.5})


def test_hooks_go_around_each_trial():
    calls = []

    def before(given, reset_only=False):
        calls.append("reset" if reset_only else given["BLOCK"])
        given["x"][...] += not reset_only

    def after(given, exception):
        calls.append((exception, given["x"][0]))

    tune(pre_hook=before, post_hook=after, restore_value=["x"])
    assert (calls[0], calls[-3], calls[-1]) == (8, 16, "reset")
    assert set(calls[1::2]) == {(None, 2)}
    with pytest.raises(kiln.Error, match="count has no argument 'y' to reset"):
        tune(restore_value=["y"])
