"""A seeded slice of `./dev opinfo`. A new refusal fails it, and so does one that is gone."""

import random
from pathlib import Path

import pytest
import torch
from opinfo.samples import OPERATORS, Sample, draw
from opinfo.verdicts import Outcome, judge

from kiln._torch.ops import LOWERINGS

SEED = 1
SLICE = random.Random(SEED).sample(sorted(OPERATORS), 130)
REFUSED = Path(__file__).with_name("opinfo").joinpath("refused.txt").read_text().split()


@pytest.mark.parametrize("name", sorted(SLICE))
def test_a_sample_and_an_error_input(name):
    verdicts = {str(sample): judge(sample) for sample in draw(name, SEED, count=1, errors=1)}
    assert not {key: verdict for key, verdict in verdicts.items() if verdict.outcome.is_failure}
    is_refused = any(verdict.outcome is Outcome.REFUSED for verdict in verdicts.values())
    assert is_refused == (name in REFUSED), verdicts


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
