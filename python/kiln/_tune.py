"""`kiln.tune`: searches for faster schedules."""

import json
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from kiln._errors import Error
from kiln._subject import Report, Subject


@dataclass(frozen=True)
class TunedKernel:
    name: str
    signature: str
    share: float
    """Of the time in kernels at the start."""
    tried: int
    default: str
    """The cost model's schedule."""
    before: str
    schedule: str
    speedup: float
    """Of `schedule` over `before`."""


@dataclass(frozen=True, repr=False)
class TuneReport(Report):
    records: str
    """The path of the records, or "" if none are kept."""
    seconds: float
    tried: int
    finished: bool
    """Whether nothing is left to try."""
    speedup: float
    kernels: list[TunedKernel]


def tune(source: Any, inputs: Any = None, *, budget: float = 60, **options: Any) -> TuneReport:
    """Searches for `budget` seconds, and records the schedules for later compiles to use.

    `source` and `options` are as for `kiln.compile`, so `tuning` names the file of records.
    `inputs` is as for `kiln.check`. Another call continues the search, after Ctrl-C too.
    """
    if not (isinstance(budget, Real) and 0 < budget < math.inf):
        raise Error(f"budget must be a positive number of seconds, not {budget!r}")
    subject = Subject("tune", source, inputs, options)
    if subject.is_artifact:
        raise Error(f"{subject.name} is already compiled; give its source to tune it")
    target = subject.options.target
    if ("," in target) if isinstance(target, str) else len(target) > 1:
        raise Error("tune takes one target at a time")
    forms = subject.run(float(budget))
    found = json.loads(forms["json"])
    found["kernels"] = [TunedKernel(**kernel) for kernel in found["kernels"]]
    return TuneReport(forms, **found)
