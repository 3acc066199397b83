"""What a run measures, and the figures that follow from it. Results are stored as JSON."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

KILN = "kiln"
KILN_DYNAMIC = "kiln-dynamic"
KILN_FLOAT = "kiln-float"
"""On the model that a quantised workload was made from."""
KILN_BASELINE = "kiln-baseline"
"""Another checkout's build."""


@dataclass(frozen=True)
class Compilation:
    seconds: float
    cpu_seconds: float
    peak_bytes: int
    file_bytes: int


@dataclass(frozen=True)
class Start:
    """A fresh process, from after its imports to its first result."""

    load_seconds: float
    first_result_seconds: float
    """Includes loading."""
    peak_bytes: int
    added_bytes: int
    """The peak, less what the process held with its libraries and the inputs."""


@dataclass
class Entry:
    """One engine at one thread count. After a failure it has no rounds."""

    engine: str
    threads: int
    failure: str | None = None
    compilation: Compilation | None = None
    start: Start | None = None
    error: float | None = None
    rounds: list[float] = field(default_factory=list)
    """The seconds of a call in each round."""
    busy_cores: float | None = None


@dataclass
class Result:
    workload: str
    group: str
    description: str
    operations: int
    entries: list[Entry]
    peak_flops: dict[int, list[float]]
    """By thread count, the FMA peak in each round."""

    def entry(self, engine: str, threads: int) -> Entry | None:
        return next((e for e in self.entries if (e.engine, e.threads) == (engine, threads)), None)

    def rounds(self, engine: str, threads: int) -> list[float]:
        entry = self.entry(engine, threads)
        return entry.rounds if entry else []

    def milliseconds(self, engine: str, threads: int) -> float | None:
        rounds = self.rounds(engine, threads)
        return 1e3 * statistics.median(rounds) if rounds else None

    def speedup(self, peer: str, threads: int, engine: str = KILN) -> float | None:
        """The peer's time over the engine's: above 1, the engine is faster."""
        return _paired_ratio(self.rounds(peer, threads), self.rounds(engine, threads))

    def scaling(self, threads: int) -> float | None:
        """Kiln's speed on `threads` over its speed on one."""
        return _paired_ratio(self.rounds(KILN, 1), self.rounds(KILN, threads))

    def share_of_peak(self, threads: int, engine: str = KILN) -> float | None:
        ideal = [self.operations / flops for flops in self.peak_flops.get(threads, [])]
        return _paired_ratio(ideal, self.rounds(engine, threads))


@dataclass
class Report:
    machine: str
    versions: dict[str, str]
    results: list[Result]

    def save(self, path: Path) -> None:
        path.write_text(json.dumps(dataclasses.asdict(self), indent=1) + "\n")


def load_report(paths: list[Path]) -> Report:
    """Joins the files of several runs. A workload's last result replaces those before it."""
    runs = [json.loads(path.read_text()) for path in paths]
    if len({run["machine"] for run in runs}) > 1:
        raise ValueError("these results come from different machines")
    results = {}
    for row in (row for run in runs for row in run["results"]):
        result = results[row["workload"]] = Result(**row)
        result.peak_flops = {int(threads): flops for threads, flops in row["peak_flops"].items()}
        result.entries = [Entry(**entry) for entry in row["entries"]]
        for entry, stored in zip(result.entries, row["entries"], strict=True):
            entry.compilation = stored["compilation"] and Compilation(**stored["compilation"])
            entry.start = stored["start"] and Start(**stored["start"])
    versions = {name: version for run in runs for name, version in run["versions"].items()}
    return Report(runs[0]["machine"], versions, list(results.values()))


def _paired_ratio(above: list[float], below: list[float]) -> float | None:
    """Compares within each round, so that a slow spell of the machine cancels out."""
    ratios = [a / b for a, b in zip(above, below, strict=False)]
    return statistics.median(ratios) if ratios else None
