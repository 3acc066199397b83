"""Plots Kiln's speed relative to each peer: a row for each workload, a panel a thread count."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullLocator, StrMethodFormatter

from bench import summary
from bench.engines import PEERS
from bench.results import Result

# Colours that stay apart for colour-blind readers, and a shape for each as well.
COLOURS = ["#0072b2", "#d55e00", "#999999", "#009e73", "#cc79a7", "#e69f00"]
STYLES = dict(zip(PEERS, zip(COLOURS, "osv^PD", strict=True), strict=True))

# Text stays text, and equal results give an equal file.
SVG_SETTINGS = {"svg.fonttype": "none", "svg.hashsalt": "kiln", "font.size": 9}


def save_plot(results: list[Result], path: Path) -> None:
    """The suffix of `path` picks the format."""
    results = [result for group in summary.by_group(results).values() for result in group]
    counts = summary.thread_counts(results)
    with matplotlib.rc_context(SVG_SETTINGS):
        figure = Figure((3 + 3.5 * len(counts), 1.3 + 0.27 * len(results)), layout="constrained")
        (panels,) = figure.subplots(1, len(counts), sharex=True, sharey=True, squeeze=False)
        for panel, threads in zip(panels, counts, strict=True):
            _draw_panel(panel, results, threads)
        left, right = panels[0].get_xlim()
        left, right = min(left, 0.8), max(right, 2.2)
        for panel in panels:
            panel.axvspan(left, 1, color="#fbe9e7", zorder=0)
            panel.set_xlim(left, right)
        handles, labels = panels[0].get_legend_handles_labels()
        figure.legend(handles, labels, loc="outside upper center", ncols=len(PEERS), frameon=False)
        figure.supxlabel("The peer's time over Kiln's. Kiln loses in the shaded part.", size=9)
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _draw_panel(panel: Axes, results: list[Result], threads: int) -> None:
    peers = [peer for peer in summary.peers(results) if peer in PEERS]
    for index, peer in enumerate(peers):
        shift = 0.1 * (index - (len(peers) - 1) / 2)  # Keeps near ties from hiding each other.
        ratios = [result.speedup(peer, threads) or float("nan") for result in results]
        rows = [row + shift for row in range(len(results))]
        colour, marker = STYLES[peer]
        panel.plot(ratios, rows, marker, color=colour, markersize=5, label=PEERS[peer].title)
    for row in range(1, len(results)):
        starts_group = results[row].group != results[row - 1].group
        panel.axhline(row - 0.5, color="#777777" if starts_group else "#eeeeee", linewidth=0.7)
    panel.axvline(1, color="black", linewidth=0.9)
    panel.set_xscale("log")
    panel.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7), numticks=99))
    panel.xaxis.set_minor_locator(NullLocator())
    panel.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
    panel.grid(axis="x", color="#dddddd", linewidth=0.7)
    panel.set_yticks(range(len(results)), [result.description for result in results])
    panel.set_ylim(len(results) - 0.5, -0.5)
    panel.tick_params(length=0)
    panel.set_title(summary.threads_label(threads))
    panel.spines[:].set_color("#bbbbbb")
