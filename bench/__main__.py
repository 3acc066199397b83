"""Checks each workload's result, then times Kiln beside other CPU runtimes."""

import argparse
import signal
import sys
from importlib.metadata import version
from pathlib import Path
from typing import get_args

import kiln
from bench import cache, summary, tables
from bench.engines import PEERS
from bench.measure import Settings, measure
from bench.results import Report, load_report
from bench.worker import WorkerError
from bench.workloads import Workload, load_workloads

BUILDS = ["static", "dynamic"]

EXAMPLES = """examples:
  ./dev bench resnet18 --threads 1 --peers onnxruntime
  ./dev bench models kernels --json results.json
  ./dev bench --report results.json --plot speed.svg > tables.md
"""


def parse_arguments(workloads: list[Workload]) -> argparse.Namespace:
    listing = ""
    for group in summary.distinct(workload.group for workload in workloads):
        members = [workload for workload in workloads if workload.group == group]
        listing += f"{group}, against {' '.join(members[0].peers)}:\n"
        listing += "".join(f"  {item.name:<20}{item.description}\n" for item in members) + "\n"
    parser = argparse.ArgumentParser(
        prog="./dev bench",
        description=__doc__,
        epilog=listing + EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="workloads and groups (default: all)")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--builds", nargs="+", choices=BUILDS, default=BUILDS, help="Kiln's (default: both)")
    add("--peers", nargs="*", choices=PEERS, metavar="PEER", help="of " + " ".join(PEERS))
    add("--baseline", type=Path, metavar="BUILD", help="also time the Kiln of this build folder")
    add("--target", default="native", help="what Kiln compiles for")
    add("--rounds", type=int, default=5, metavar="N", help="turns per engine (default: 5)")
    add("--block", type=float, default=0.07, metavar="SECONDS", help="of a turn (default: 0.07)")
    add("--prepare", action="store_true", help="only export, and compile with the peers")
    add("--compile-peers", choices=get_args(cache.When), default="missing", help="default: missing")
    add("--json", type=Path, metavar="FILE", help="write every measurement")
    add("--report", nargs="+", type=Path, metavar="FILE", help="print such files as Markdown")
    add("--plot", type=Path, metavar="FILE", help="with --report, also write an .svg or .png")
    arguments = parser.parse_args()
    known = {name for workload in workloads for name in (workload.name, workload.group)}
    if unknown := set(arguments.names) - known:
        parser.error("unknown workload or group: " + ", ".join(sorted(unknown)))
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    if arguments.baseline and not (arguments.baseline / "python/kiln").is_dir():
        parser.error(f"--baseline: {arguments.baseline} is not the build folder of a checkout")
    if arguments.plot and not arguments.report:
        parser.error("--plot needs --report")
    return arguments


def prepare(workload: Workload, settings: Settings) -> None:
    cache.export(workload)
    for job in settings.peer_jobs(workload):
        if isinstance(outcome := cache.compile_peer(job, settings.compile_peers), str):
            print(f"{job.engine} FAILED on {workload.name}: {outcome}", flush=True)


def run(workloads: list[Workload], settings: Settings, arguments: argparse.Namespace) -> bool:
    """Whether Kiln ran everything. A peer's failure is only reported."""
    used = (PEERS[job.engine].package for item in workloads for job in settings.peer_jobs(item))
    versions = {"kiln": kiln.__version__} | {name: version(name) for name in summary.distinct(used)}
    report = Report(cache.machine(), versions, [])
    unprepared = []
    for workload in workloads:
        if arguments.json:
            report.save(arguments.json)  # So that an interrupted run keeps what it has.
        try:
            if arguments.prepare:
                prepare(workload, settings)
            else:
                report.results.append(measure(workload, settings))
                print(tables.format_progress(report.results[-1]), end="\n\n", flush=True)
        except WorkerError as error:
            unprepared.append(f"{workload.name} FAILED before any engine ran: {error}")
    if arguments.json:
        report.save(arguments.json)
    for group, results in summary.by_group(report.results).items():
        print(f"{group}:\n{tables.format_summary(results)}\n")
    for line in unprepared:
        print(line)
    entries = (entry for result in report.results for entry in result.entries)
    return not unprepared and not any(e.failure for e in entries if e.engine not in PEERS)


def print_report(paths: list[Path], names: list[str], plot: Path | None) -> None:
    report = load_report(paths)
    report.results = [r for r in report.results if not names or {r.workload, r.group} & {*names}]
    if not report.results:
        raise ValueError("there are no results to report")
    print(tables.format_report(report), end="")
    if plot:
        from bench.plot import save_plot  # Importing Matplotlib takes a second.

        save_plot(report.results, plot)


def main() -> int:
    workloads = list(load_workloads().values())
    arguments = parse_arguments(workloads)
    if arguments.report:
        print_report(arguments.report, arguments.names, arguments.plot)
        return 0
    if arguments.names:
        workloads = [item for item in workloads if {item.name, item.group} & {*arguments.names}]
    settings = Settings(
        threads=sorted(set(arguments.threads)),
        builds=arguments.builds,
        peers=arguments.peers and summary.distinct(arguments.peers),
        target=arguments.target,
        rounds=arguments.rounds,
        block_seconds=arguments.block,
        compile_peers=arguments.compile_peers,
        baseline=arguments.baseline and arguments.baseline.resolve(),
    )
    return 0 if run(workloads, settings, arguments) else 1


if __name__ == "__main__":
    # Ends the workers and removes their files on the way out.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(main())
    except (OSError, ValueError) as error:
        sys.exit(f"bench: error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
