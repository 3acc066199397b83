"""`kiln.check`: compares a model's outputs with a reference."""

import json
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

from kiln._errors import Error
from kiln._inputs import Input
from kiln._subject import Report, Subject, read_arrays


@dataclass(frozen=True)
class Comparison:
    """One output beside its reference."""

    name: str
    matches: bool
    largest_error: float
    """Infinite if the shapes differ, or the positions of NaNs or infinities do."""


@dataclass(frozen=True, repr=False)
class CheckReport(Report):
    """Is true if every output matches."""

    matches: bool
    outputs: list[Comparison]
    first_node: str | None
    """The first node to differ, if the search found one."""

    def __bool__(self) -> bool:
        return self.matches


def check(
    source: Any,
    inputs: Any = None,
    *,
    expect: Any = None,
    rtol: float | None = None,
    atol: float | None = None,
    **options: Any,
) -> CheckReport:
    """Compares the outputs with a reference, and searches for the first node that differs.

    A mismatch raises nothing, so write `assert kiln.check(...)`.

    `source` and `options` are as for `kiln.compile`. `inputs` is a dict, a tuple or one array. For
    PyTorch these are also the examples, and otherwise they default to seeded random values.

    The reference is `expect`: a dict of the outputs and of any intermediate tensors, or the only
    output. Without it, the reference is eager PyTorch for a source from there, unless that draws
    random numbers, and otherwise `opt_level=0`. A `kiln.Model` or a .kiln file needs `expect`.

    By default `rtol` follows the precision, and each value gets an `atol` for its own scale.
    """
    tolerances = _read_tolerance("rtol", rtol), _read_tolerance("atol", atol)
    subject = Subject("check", source, inputs, options)
    forms = subject.run(_choose_reference(subject, expect), *tolerances)
    found = json.loads(forms["json"])
    outputs = [
        Comparison(x["name"], x["matches"], _or_infinite(x["largest_error"]))
        for x in found["outputs"]
    ]
    return CheckReport(forms, found["matches"], outputs, found["first_node"])


def _choose_reference(subject: Subject, expect: Any) -> tuple[str, list[Input], bool] | None:
    """Its name, its tensors, and whether it could hold intermediate ones. None is -O0."""
    if isinstance(expect, tuple | list):
        raise Error("expect must be a dict of arrays by name, or the array of the only output")
    if expect is not None:
        return "expect", read_arrays(expect), subject.torch is None
    if subject.torch and not subject.torch.is_random:
        return "PyTorch", subject.torch.run_eager(), False
    if subject.is_artifact or subject.options.opt_level == 0:
        raise Error("check needs expect for a model that is already compiled, or for opt_level=0")
    return None


def _read_tolerance(name: str, value: object) -> float | None:
    if value is None:
        return None
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise Error(f"{name} must be a finite number of at least 0, not {value!r}")
    return float(value)


def _or_infinite(error: float | None) -> float:
    return math.inf if error is None else error
