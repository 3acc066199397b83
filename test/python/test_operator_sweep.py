"""The cases of `./dev bench operators`, which is not timed here."""

import re

from checkout import ROOT

from bench.operators import measure
from bench.operators.cases import CASES, UNTIMED


def test_every_operator_has_a_case_or_a_reason():
    page = (ROOT / "docs/onnx-ops.md").read_text()
    timed, untimed = {case.operator for case in CASES}, set(" ".join(UNTIMED.values()).split())
    assert timed ^ untimed == set(re.findall(r"^\| ([\w.]+) \| \d", page, re.M))
    assert len({case.name for case in CASES}) == len(CASES)


def test_a_wrong_result_fails_the_sweep(monkeypatch, capsys):
    cases = [case for case in CASES if case.name == "Neg"]
    assert measure.run(cases, threads=1, rounds=1)
    check = measure.check
    monkeypatch.setattr(measure, "check", lambda case, x, y: check(case, [-x[0]], y))
    assert not measure.run(cases, threads=1, rounds=1)
    assert "WRONG" in capsys.readouterr().out
