"""A seeded slice of `./dev opinfo`. Its refusals must be those in the manual's table."""

import random

import pytest
import torch
from opinfo.samples import OPERATORS, Sample, draw
from opinfo.table import find_mismatch
from opinfo.verdicts import Outcome, judge

from kiln._torch.ops import LOWERINGS

SEED = 1
SLICE = random.Random(SEED).sample(sorted(OPERATORS), 130)


@pytest.mark.parametrize("name", sorted(SLICE))
def test_a_sample_and_an_error_input(name):
    verdicts = {str(sample): judge(sample) for sample in draw(name, SEED, count=1, errors=1)}
    assert not {key: verdict for key, verdict in verdicts.items() if verdict.outcome.is_failure}
    assert not find_mismatch(
        name, {v.outcome for key, v in verdicts.items() if "error #" not in key}
    )


def test_the_table_of_refusals_is_checked_both_ways():
    assert "gives no reason" in find_mismatch("add", {Outcome.AGREES, Outcome.REFUSED})
    assert "works" in find_mismatch("linalg.qr", {Outcome.AGREES})
    assert "never refused" in find_mismatch("linalg.norm", {Outcome.AGREES}, is_complete=True)
    assert not find_mismatch("linalg.norm", {Outcome.AGREES})


@pytest.mark.parametrize(
    ("lowering", "limit", "outcome"),
    [
        (lambda g, x, low, high: x, 1, Outcome.WRONG),
        (lambda g, x, low, high: x, 300, Outcome.ACCEPTED),
        (lambda g, x, low, high: 1 / 0, 1, Outcome.BROKEN),
    ],
)
def test_a_faulty_lowering_is_caught(monkeypatch, lowering, limit, outcome):
    monkeypatch.setitem(LOWERINGS, torch.ops.aten.clamp.default, lowering)
    arguments = (torch.arange(5, dtype=torch.int8), 0, limit), {}
    assert judge(Sample("clamp", "", "kiln.compile", arguments)).outcome is outcome


def test_a_wrong_distribution_is_caught(monkeypatch):
    sample = Sample("randn_like", "", "kiln.compile", ((torch.ones(20),), {}))
    assert judge(sample).outcome is Outcome.AGREES
    right = LOWERINGS[op := torch.ops.aten.randn_like.default]
    monkeypatch.setitem(LOWERINGS, op, lambda g, x: right(g, x) * 1.3)
    assert judge(sample).outcome is Outcome.WRONG
