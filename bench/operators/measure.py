"""Checks and times the cases, and prints a row of a Markdown table for each."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnxruntime

import kiln
from bench.operators.cases import RANDOM
from bench.operators.models import Case

BUILDS = ("static", "dynamic")
TURN_SECONDS = 0.01
SLOW = 0.9
"""The summary names each case with a lower ratio."""


def time_turn(call: Callable[[], Any]) -> float:
    """The median of some calls, without the first if there are others."""
    times: list[float] = []
    while sum(times) < TURN_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:] or times)


def check(case: Case, found: Sequence[Any], expected: Sequence[Any]) -> None:
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), "another shape or type"
        if case.operator in RANDOM:
            continue
        if ours.dtype.kind == "f":
            # Sums cancel, and ONNX Runtime adds long ones up in f32.
            tolerance = 1e-3 if ours.itemsize == 2 else 1e-4
            # Each step rounds the last one's result to 8 bits, where a tie may go either way.
            if case.operator.endswith("DynamicQuantizeLSTM"):
                tolerance = 2**-7
            usual = np.mean(np.abs(theirs), dtype=np.float64)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=tolerance * usual)
        else:
            rounds = "QLinear" in case.operator or "Quantize" in case.operator
            np.testing.assert_allclose(ours.astype(float), theirs.astype(float), 0, int(rounds))


def measure(case: Case, threads: int, rounds: int) -> tuple[float, dict[str, float | str]]:
    """ONNX Runtime's seconds, and for each build its time over Kiln's or why there is none."""
    model, feeds = case.build(is_dynamic=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    # Its idle threads would take a core from Kiln's.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    calls = {"peer": partial(session.run, None, feeds)}
    results: dict[str, float | str] = {}
    for build in BUILDS:
        try:
            ours = kiln.compile(case.build(build == "dynamic")[0], threads=threads)
            check(case, list(ours.run(feeds).values()), calls["peer"]())
            calls[build] = partial(ours.run, feeds)
        except kiln.Error as error:
            results[build] = f"refused: {str(error).strip().splitlines()[-1].strip()}"
        except AssertionError as error:
            results[build] = f"WRONG: {' '.join(str(error).split())[:200]}"
    turns = [{name: time_turn(call) for name, call in calls.items()} for _ in range(rounds)]
    for build in calls.keys() - {"peer"}:
        results[build] = statistics.median(turn["peer"] / turn[build] for turn in turns)
    return statistics.median(turn["peer"] for turn in turns), results


def run(cases: Sequence[Case], threads: int, rounds: int) -> bool:
    """Whether every result was right. A case may be refused only where it is dynamic."""
    print("| Case | ONNX Runtime, ms | Static | Dynamic |\n|---|--:|--:|--:|")
    ratios: dict[str, dict[str, float]] = {build: {} for build in BUILDS}
    is_right = True
    for case in cases:
        seconds, results = measure(case, threads, rounds)
        cells = []
        for build in BUILDS:
            if isinstance(result := results[build], str):
                is_right &= build == "dynamic" and result.startswith("refused")
                cells.append(result)
            else:
                ratios[build][case.name] = result
                cells.append(f"{result:.2f}")
        print(f"| {case.name} | {1e3 * seconds:.3g} | {' | '.join(cells)} |", flush=True)
    for build, known in ratios.items():
        if known:
            slow = sorted((ratio, name) for name, ratio in known.items() if ratio < SLOW)
            mean = statistics.geometric_mean(known.values())
            print(f"\n{build}: a mean of {mean:.2f}, and {len(slow)} of {len(known)} under {SLOW}")
            print("".join(f"  {ratio:.2f}  {name}\n" for ratio, name in slow), end="")
    return is_right
