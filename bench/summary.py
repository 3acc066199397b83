"""Sums results up: against each peer, dynamic against static, and several threads against one."""

import statistics
from collections.abc import Iterable, Iterator
from typing import TypeVar

from bench.engines import PEERS
from bench.results import KILN, KILN_BASELINE, KILN_DYNAMIC, KILN_FLOAT, Result

T = TypeVar("T")

TITLES = {
    KILN: "Kiln",
    KILN_DYNAMIC: "Kiln, dynamic",
    KILN_FLOAT: "Kiln, f32",
    KILN_BASELINE: "Kiln, baseline",
} | {name: peer.title for name, peer in PEERS.items()}


def distinct(items: Iterable[T]) -> list[T]:
    return list(dict.fromkeys(items))


def by_group(results: list[Result]) -> dict[str, list[Result]]:
    groups = distinct(result.group for result in results)
    return {group: [result for result in results if result.group == group] for group in groups}


def thread_counts(results: list[Result]) -> list[int]:
    return sorted({entry.threads for result in results for entry in result.entries})


def engines(results: list[Result]) -> list[str]:
    present = {entry.engine for result in results for entry in result.entries}
    return [engine for engine in TITLES if engine in present]


def peers(results: list[Result]) -> list[str]:
    return [engine for engine in engines(results) if engine not in (KILN, KILN_DYNAMIC)]


def threads_label(threads: int) -> str:
    return "1 thread" if threads == 1 else f"{threads} threads"


def summarize(results: list[Result]) -> Iterator[str]:
    """The lines for one group."""
    for threads in thread_counts(results):
        label = threads_label(threads)
        for peer in peers(results):
            ratios = {r.workload: r.speedup(peer, threads) for r in results}
            yield f"{label}, against {TITLES[peer]}: {_mean_and_minimum(ratios)}"
        if dynamic := [r for r in results if r.entry(KILN_DYNAMIC, threads)]:
            ratios = {r.workload: r.speedup(KILN, threads, KILN_DYNAMIC) for r in dynamic}
            yield f"{label}, dynamic against static: {_mean_and_minimum(ratios)}"
        scaling = {r.workload: ratio for r in results if (ratio := r.scaling(threads))}
        if threads > 1 and scaling:
            listing = ", ".join(f"{name} {ratio:.2f}x" for name, ratio in scaling.items())
            yield f"{label} against 1: {listing}"
    for result in results:
        if KILN_FLOAT in engines([result]):
            errors = {e.engine: e.error for e in result.entries if e.engine != KILN_FLOAT}
            listing = ", ".join(f"{TITLES[name]} {x:.2%}" for name, x in errors.items() if x)
            yield f"{result.workload}, error against f32: {listing}"
    yield from distinct(
        f"{TITLES[entry.engine]} FAILED on {result.workload}: {entry.failure}"
        for result in results
        for entry in result.entries
        if entry.failure
    )


def _mean_and_minimum(ratios: dict[str, float | None]) -> str:
    known = {name: ratio for name, ratio in ratios.items() if ratio}
    if not known:
        return "no result"
    worst = min(known, key=known.__getitem__)
    missing = ", ".join(name for name in ratios if name not in known)
    return (
        f"geometric mean {statistics.geometric_mean(known.values()):.2f}x, "
        f"minimum {known[worst]:.2f}x ({worst})" + (f"; without {missing}" if missing else "")
    )
