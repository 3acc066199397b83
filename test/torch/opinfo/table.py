"""Reads the manual's table of refusals, and holds the outcomes in f32 to it."""

import fnmatch
import re
from pathlib import Path

from opinfo.samples import OPERATORS
from opinfo.verdicts import Outcome

PAGE = Path(__file__).parents[3] / "docs/pytorch-refusals.md"


def _read(heading):
    """The reason for each operator that a row under `heading` names, or matches by a pattern."""
    section = PAGE.read_text().partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    reasons = {}
    for patterns, reason in re.findall(r"^\| (`.*`) \| (.+) \|$", section, re.MULTILINE):
        for pattern in re.findall(r"`(.+?)`", patterns):
            names = fnmatch.filter(OPERATORS, pattern)
            assert names, f"{PAGE.name}: no operator matches {pattern}"
            reasons |= dict.fromkeys(names, reason)
    return reasons


ALWAYS, SOMETIMES = _read("Refused"), _read("Refused for some arguments")
LISTED = ALWAYS | SOMETIMES


def find_mismatch(name, outcomes, is_complete=False):
    """How the outcomes of samples in f32 contradict the table. `is_complete` means all samples."""
    if Outcome.REFUSED in outcomes and name not in LISTED:
        return f"is refused, but {PAGE.name} gives no reason"
    if Outcome.AGREES in outcomes and name in ALWAYS:
        return f"works, but {PAGE.name} says that it is refused"
    if is_complete and outcomes and Outcome.REFUSED not in outcomes and name in SOMETIMES:
        return f"is never refused, but {PAGE.name} lists it"
    return None
