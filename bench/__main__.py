"""Checks each workload's result, then times Kiln beside ONNX Runtime and PyTorch."""

import argparse
import contextlib
import dataclasses
import json
import statistics
import sys
from typing import Any

import kiln
from bench.footprint import measure_footprint
from bench.measure import PEERS, Result, Settings, WrongResultError, measure
from bench.workloads import Workload, load_workloads

BUILDS = ["static", "dynamic"]


def parse_arguments(workloads: dict[str, Workload]) -> argparse.Namespace:
    listing = "\n".join(f"  {name:<13}{item.description}" for name, item in workloads.items())
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=f"workloads:\n{listing}\n\nexample: ./dev bench resnet18 --threads 1 --peers torch",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: all")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--builds", nargs="+", choices=BUILDS, default=BUILDS, help="default: both")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="default: both")
    add("--target", default="native", help="what Kiln compiles for")
    add("--rounds", type=int, default=5, metavar="N", help="blocks per engine (default: 5)")
    add("--block", type=float, default=0.15, metavar="SECONDS", help="default: 0.15")
    add("--footprint", action="store_true", help="measure cold compile time and memory instead")
    add("--json", action="store_true", help="print JSON, and the table to standard error")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(workloads):
        parser.error("unknown workload: " + ", ".join(sorted(unknown)))
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    return arguments


def format_header(peers: list[str]) -> str:
    columns = "".join(f"{peer + ' ms':>16}{'ratio':>7}" for peer in peers)
    return (
        f"{'workload':<13}{'build':<8}{'threads':>7}{'kiln ms':>10}{columns}"
        f"{'of peak':>9}{'peak GF/s':>11}{'error':>8}{'compile s':>11}"
    )


def format_result(result: Result) -> str:
    columns = "".join(
        f"{result.milliseconds[peer]:>16.2f}{speedup:>6.2f}x"
        for peer, speedup in result.speedup.items()
    )
    return (
        f"{result.workload:<13}{result.build:<8}{result.threads:>7}"
        f"{result.milliseconds['kiln']:>10.2f}{columns}{result.share_of_peak:>9.0%}"
        f"{result.peak_gflops:>11.0f}{result.error:>8.0e}{result.compile_seconds:>11.2f}"
    )


def summarize(results: list[Result], peer: str) -> dict[str, float]:
    """Each workload weighs the same in the mean, whether it has one build or two."""
    speedups: dict[str, list[float]] = {}
    for result in results:
        speedups.setdefault(result.workload, []).append(result.speedup[peer])
    mean = statistics.geometric_mean
    return {
        "geometric_mean": mean(map(mean, speedups.values())),
        "minimum": min(map(min, speedups.values())),
    }


def report_speed(workloads: list[Workload], settings: Settings) -> dict[str, Any]:
    print(format_header(settings.peers), flush=True)
    results, failures = [], []
    for workload in workloads:
        try:
            for result in measure(workload, settings):
                results.append(result)
                print(format_result(result), flush=True)
        except (WrongResultError, kiln.Error) as error:
            failures.append(workload.name)
            print(f"{workload.name:<13}FAILED: {error}", flush=True)
    # A mean that left out a failed workload would mislead.
    complete = results and not failures
    summary = {peer: summarize(results, peer) for peer in settings.peers if complete}
    for peer, figures in summary.items():
        print(
            f"Speed relative to {peer}: geometric mean {figures['geometric_mean']:.2f}x, "
            f"minimum {figures['minimum']:.2f}x"
        )
    rows = list(map(dataclasses.asdict, results))
    return {"results": rows, "summary": summary, "failures": failures}


def report_footprint(workloads: list[Workload], settings: Settings) -> dict[str, Any]:
    print(f"{'workload':<13}{'build':<8}{'seconds':>8}{'peak MB':>9}{'weights MB':>12}{'ratio':>8}")
    rows = []
    for workload in workloads:
        for build in filter(settings.builds.__contains__, workload.builds):
            row = measure_footprint(workload, build, settings.target)
            ratio = f"{row.peak_bytes / row.weight_bytes:.2f}x" if row.weight_bytes else "-"
            print(
                f"{row.workload:<13}{row.build:<8}{row.seconds:>8.2f}{row.peak_bytes / 1e6:>9.0f}"
                f"{row.weight_bytes / 1e6:>12.1f}{ratio:>8}",
                flush=True,
            )
            rows.append(dataclasses.asdict(row))
    return {"results": rows}


def main() -> int:
    known = load_workloads()
    arguments = parse_arguments(known)
    workloads = [known[name] for name in arguments.workloads or known]
    settings = Settings(
        threads=arguments.threads,
        builds=arguments.builds,
        peers=arguments.peers,
        target=arguments.target,
        rounds=arguments.rounds,
        block_seconds=arguments.block,
    )
    with contextlib.redirect_stdout(sys.stderr if arguments.json else sys.stdout):
        report = (report_footprint if arguments.footprint else report_speed)(workloads, settings)
    if arguments.json:
        print(json.dumps(report, indent=2))
    return 1 if report.get("failures") else 0


if __name__ == "__main__":
    sys.exit(main())
