"""Runs one sample in eager and through Kiln, and says how the two relate."""

import re
import warnings
from enum import Enum
from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree
from torch_support import Function

import kiln
from opinfo.draws import CALLS, compare_draws
from opinfo.known import KERNEL_LIMITS, find_excuse, is_traced_wrongly

_TOLERANCES = {torch.float64: 1e-7, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_REFUSALS = ("returns no tensor", "needs gradients", "changes the shape", "with as_strided")


class Outcome(Enum):
    AGREES = "agree with eager"
    BOTH_RAISE = "raise an error, as eager does"
    REFUSED = "are refused with an error"
    UNSPECIFIED = "differ where PyTorch leaves the result open"
    TOLERATED = "give the plain result where only eager's kernel has a limit"
    WRONG = "are wrong"
    ACCEPTED = "give a result where eager raises an error"
    BROKEN = "end in an exception that is not a refusal"

    @property
    def is_failure(self):
        return self in (Outcome.WRONG, Outcome.ACCEPTED, Outcome.BROKEN)


class Verdict(NamedTuple):
    outcome: Outcome
    detail: str = ""


@torch.no_grad()
def judge(sample):
    with warnings.catch_warnings(action="ignore"):
        function = sample.as_function()
        generator = torch.get_rng_state()
        expected = _attempt(function, sample.copy_tensors())
        is_random = not torch.equal(torch.get_rng_state(), generator)
        actual = _attempt(compiled := _through(sample, function), sample.copy_tensors())
        if isinstance(expected, Exception):
            if isinstance(actual, Exception):
                return Verdict(Outcome.BOTH_RAISE)
            is_limit = any(part in str(expected) for part in KERNEL_LIMITS)
            return Verdict(
                Outcome.TOLERATED if is_limit else Outcome.ACCEPTED, _first_line(expected)
            )
        if isinstance(actual, Exception):
            if is_traced_wrongly(sample, actual):
                return Verdict(Outcome.REFUSED, "PyTorch cannot trace it")
            return _judge_error(actual)
        if is_random:
            difference = compare_draws(
                *(
                    [_attempt(f, sample.copy_tensors()) for _ in range(CALLS)]
                    for f in (compiled, function)
                )
            )
            return Verdict(Outcome.WRONG, difference) if difference else Verdict(Outcome.AGREES)
        widened = [x.double() if x.is_floating_point() else x for x in sample.copy_tensors()]
        exact = _attempt(function, widened)
    if not (difference := _compare(actual, expected, exact)):
        return Verdict(Outcome.AGREES)
    if excuse := find_excuse(sample, actual, expected):
        return Verdict(Outcome.UNSPECIFIED, excuse)
    return Verdict(Outcome.WRONG, difference)


def _through(sample, function):
    if sample.route == "torch.compile":
        torch.compiler.reset()
        options = {"fullgraph": True, "dynamic": sample.is_dynamic, "options": {"strict": True}}
        return torch.compile(function, backend="kiln", **options)

    models = []

    def call(*tensors):
        if not models:
            shapes = _name_sizes(tensors) if sample.is_dynamic else None
            models.append(kiln.compile(Function(function), tensors, shapes=shapes))
        return models[0](*tensors)

    return call


def _name_sizes(tensors):
    """Equal sizes share a name. Those of 0 and 1 stay, as they decide what a call means."""
    return {f"x{i}": [f"n{n}" if n > 1 else n for n in x.shape] for i, x in enumerate(tensors)}


def _attempt(function, tensors):
    """The results and then the inputs, which the call may have changed, or else its exception."""
    try:
        return pytree.tree_leaves((function(*tensors), tensors))
    except Exception as error:
        return error


def _judge_error(error):
    text = str(error)
    if isinstance(error, kiln.Error):
        if "cannot trace it" in text:
            return Verdict(Outcome.REFUSED, "PyTorch cannot trace it")
        if "nodes cannot be compiled" in text:
            return Verdict(Outcome.REFUSED, re.split(r"\s{2,}", text.splitlines()[1])[-1])
        if any(part in text for part in _REFUSALS):
            return Verdict(Outcome.REFUSED, _first_line(error).rpartition("error: ")[2])
    elif isinstance(error, torch._dynamo.exc.TorchDynamoException) and not _passed_kiln(error):
        return Verdict(Outcome.REFUSED, "PyTorch cannot trace it")
    return Verdict(Outcome.BROKEN, f"{type(error).__name__}: {' '.join(text.split())[:300]}")


def _passed_kiln(error):
    """Whether Kiln's backend itself raised what Dynamo reports."""
    trace = getattr(error, "inner_exception", error).__traceback__
    while trace and trace.tb_next:
        trace = trace.tb_next
    return bool(trace) and trace.tb_frame.f_globals["__name__"].startswith("kiln")


def _first_line(error):
    return str(error).strip().partition("\n")[0][:200]


def _compare(actual, expected, exact):
    """Each float must be close to eager's, or to what eager gives in f64."""
    if len(actual) != len(expected):
        return f"{len(actual)} results and inputs, not {len(expected)}"
    exact = expected if isinstance(exact, Exception) else exact
    for place, (got, wanted, ideal) in enumerate(zip(actual, expected, exact, strict=True)):
        if not isinstance(wanted, torch.Tensor) or not isinstance(got, torch.Tensor):
            if type(got) is not type(wanted) or got != wanted:
                return f"result {place} is {got!r}, not {wanted!r}"
            continue
        if (got.dtype, got.shape) != (wanted.dtype, wanted.shape):
            types = (f"{x.dtype}{list(x.shape)}" for x in (got, wanted))
            return f"result {place} is a {', not a '.join(types)}"
        got, wanted, ideal = (x.to_dense() for x in (got, wanted, ideal))
        is_right = _is_close(got, wanted)
        if got.is_floating_point() and ideal.shape == got.shape:
            is_right |= _is_close(got, ideal.to(got.dtype))
        if not is_right.all():
            values = (str(x[~is_right][:4].tolist()) for x in (got, wanted))
            count = f"{int((~is_right).sum())} of {got.numel()} elements"
            return f"{count} of result {place}: {', not '.join(values)}"
    return None


def _is_close(a, b):
    if not (a.is_floating_point() or a.is_complex()):
        return a == b
    tolerance = _TOLERANCES.get(a.dtype.to_real(), 0)
    wide = torch.complex128 if a.is_complex() else torch.float64
    return torch.isclose(a.to(wide), b.to(wide), tolerance, tolerance, equal_nan=True)
