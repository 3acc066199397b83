"""Lays results out as Markdown tables, with columns padded so that they read well in a terminal."""

import statistics
from collections.abc import Callable, Iterator

from bench import summary
from bench.results import KILN, KILN_DYNAMIC, Compilation, Entry, Report, Result, Start
from bench.summary import TITLES, threads_label

Cell = Callable[[Compilation, Start], str]

FOOTPRINTS: dict[str, Cell] = {
    "Cold compile, CPU seconds (elapsed)": lambda c, _: _compile_time(c),
    "Load, ms (load to first result)": lambda _, s: (
        f"{_digits(1e3 * s.load_seconds)} ({_digits(1e3 * s.first_result_seconds)})"
    ),
    "Peak memory of a run, MB (added by the model)": lambda _, s: (
        f"{s.peak_bytes / 1e6:.0f} ({s.added_bytes / 1e6:.0f})"
    ),
    "Peak memory of a compile, MB (size of its result)": lambda c, _: (
        f"{c.peak_bytes / 1e6:.0f} ({c.file_bytes / 1e6:.0f})"
    ),
}


def format_progress(result: Result) -> str:
    """Every figure of one workload, an engine to a row."""
    header = [result.workload, "Threads", "ms", "Ratio", "Of peak", "Error"]
    rows = [[*header, "Compile CPU s", "Load ms", "First ms", "Added MB"]]
    for entry in result.entries:
        engine, threads = entry.engine, entry.threads
        row = [TITLES[engine], str(threads)]
        if entry.rounds and entry.compilation and entry.start:
            row += [
                _digits(result.milliseconds(engine, threads)),
                _ratio(result, engine, threads),
                _percent(result.share_of_peak(threads, engine)),
                f"{entry.error:.0e}",
                _compile_time(entry.compilation),
                _digits(1e3 * entry.start.load_seconds),
                _digits(1e3 * entry.start.first_result_seconds),
                f"{entry.start.added_bytes / 1e6:.0f}",
            ]
        rows.append(row + ["failed"] * (len(rows[0]) - len(row)))
    return _table(rows)


def format_summary(results: list[Result]) -> str:
    return "\n".join(f"- {line}" for line in summary.summarize(results))


def format_report(report: Report) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    parts = [f"{report.machine}; {versions}.", *_describe_peaks(report.results)]
    for group, results in summary.by_group(report.results).items():
        parts += [f"## {group}", format_summary(results)]
        counts = summary.thread_counts(results)
        for threads in counts:
            parts += [f"### Speed, {threads_label(threads)}", _speed_table(results, threads)]
        for title, cell in FOOTPRINTS.items():
            parts += [
                f"### {title}, {threads_label(counts[-1])}",
                _footprint_table(results, counts[-1], cell),
            ]
    return "\n\n".join(parts) + "\n"


def _describe_peaks(results: list[Result]) -> Iterator[str]:
    for threads in summary.thread_counts(results):
        if peaks := [flops / 1e9 for r in results for flops in r.peak_flops.get(threads, [])]:
            yield (
                f"FMA peak on {threads_label(threads)}: median {statistics.median(peaks):.0f} "
                f"GFLOP/s, from {min(peaks):.0f} to {max(peaks):.0f}."
            )


def _speed_table(results: list[Result], threads: int) -> str:
    peers = summary.peers(results)
    columns: dict[str, Callable[[Result], str]] = {
        "Workload": lambda r: r.description,
        "Kiln, ms": lambda r: _digits(r.milliseconds(KILN, threads)),
        "Of FMA peak": lambda r: _percent(r.share_of_peak(threads)),
    }
    if KILN_DYNAMIC in summary.engines(results):
        columns["Dynamic, ms"] = lambda r: _digits(r.milliseconds(KILN_DYNAMIC, threads))
    rows = [[*columns, *(TITLES[peer] for peer in peers)]]
    for result in results:
        ratios = [_ratio(result, peer, threads) for peer in peers]
        rows.append([*(cell(result) for cell in columns.values()), *ratios])
    return _table(rows)


def _footprint_table(results: list[Result], threads: int, cell: Cell) -> str:
    def describe(entry: Entry | None) -> str:
        if entry and entry.compilation and entry.start and not entry.failure:
            return cell(entry.compilation, entry.start)
        return "failed" if entry else "-"

    engines = summary.engines(results)
    rows = [["Workload", *(TITLES[engine] for engine in engines)]]
    rows += [[r.description, *(describe(r.entry(e, threads)) for e in engines)] for r in results]
    return _table(rows)


def _ratio(result: Result, engine: str, threads: int) -> str:
    if ratio := result.speedup(engine, threads):
        return f"{ratio:.2f}"
    entry = result.entry(engine, threads)
    return "failed" if entry and entry.failure else "-"


def _compile_time(compilation: Compilation) -> str:
    """Leaves out an elapsed time that was mostly spent waiting for a busy machine."""
    elapsed, cpu = compilation.seconds, compilation.cpu_seconds
    return f"{cpu:.1f} ({elapsed:.1f})" if elapsed < 1.25 * cpu + 0.2 else f"{cpu:.1f}"


def _digits(value: float | None) -> str:
    """Three significant digits, without an exponent."""
    if value is None:
        return "-"
    return f"{value:.{sum(value < limit for limit in (1, 10, 100))}f}"


def _percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.0%}"


def _table(rows: list[list[str]]) -> str:
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    rule = ["-" * first, *("-" * (width - 1) + ":" for width in widths)]
    lines = (
        [name.ljust(first), *map(str.rjust, cells, widths)]
        for name, *cells in (rows[0], rule, *rows[1:])
    )
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
