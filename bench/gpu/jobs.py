"""Runs a step's jobs within its budget, and writes down each outcome at once.

Each job is a process of its own, since CUDA is of no more use to one whose kernel hung or faulted.
"""

import contextlib
import json
import math
import os
import re
import signal
import subprocess
import tempfile
import textwrap
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

from bench.gpu.tool import ROOT

Status = Literal["passed", "failed", "skipped", "unfinished"]
OUTPUT_KEPT = 4000


class Job(NamedTuple):
    name: str
    command: list[str | Path]


class Plan(NamedTuple):
    jobs: list[Job]
    """The most telling first, as the budget may end before the list does."""
    at_once: int = 1
    seconds_each: float = math.inf
    shows_output: bool = False


@dataclass(frozen=True)
class Results:
    folder: Path

    def add(self, **fields: object) -> None:
        """Appends in one write, so jobs may add their own lines, and a kill loses none."""
        with (self.folder / "results.jsonl").open("ab", buffering=0) as file:
            file.write(json.dumps(fields).encode() + b"\n")


def run_jobs(step: str, plan: Plan, deadline: float, results: Results) -> Counter[Status]:
    stopping = threading.Event()

    def attempt(job: Job) -> Status:
        start = time.monotonic()
        status, output = _execute(job, min(deadline, start + plan.seconds_each), stopping)
        seconds = round(time.monotonic() - start, 1)
        kept = "" if status == "passed" else output[-OUTPUT_KEPT:]
        results.add(step=step, name=job.name, status=status, seconds=seconds, output=kept)
        if status == "failed" or (output and plan.shows_output):
            title = job.name if status == "passed" else f"{status.upper()} {job.name}"
            print(f"{title}\n{textwrap.indent(kept or output, '  ')}", flush=True)
        return status

    with ThreadPoolExecutor(plan.at_once) as pool:
        try:
            return Counter(pool.map(attempt, plan.jobs))
        finally:
            stopping.set()


def _execute(job: Job, deadline: float, stopping: threading.Event) -> tuple[Status, str]:
    def has_time() -> bool:
        return time.monotonic() < deadline and not stopping.is_set()

    if not has_time():
        return "unfinished", ""
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            job.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, cwd=ROOT, process_group=0
        )
        while process.returncode is None and has_time():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.2)
        if (code := process.returncode) is None:
            os.killpg(process.pid, signal.SIGKILL)  # With whatever it started.
            process.wait()
        log.seek(0)
        output = log.read().decode(errors="replace").strip()
    if code is None:
        return "unfinished", output
    if code:
        return "failed", f"{output}\n(exit status {code})"
    return "skipped" if re.search(r"^1 skipped\b", output, re.MULTILINE) else "passed", output
