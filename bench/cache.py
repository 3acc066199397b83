"""Keeps each workload's exports, reference outputs and peers' compiled forms between runs."""

import dataclasses
import hashlib
import json
import os
import re
import shutil
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bench.engines import PEERS, Job
from bench.results import Compilation
from bench.worker import Worker, WorkerError
from bench.workloads import Workload

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "bench"

# Raise one after a change to what networks.py builds, or to how a peer compiles.
NETWORK_REVISION = 1
PEER_REVISION = 1

When = Literal["missing", "always", "never"]


def machine() -> str:
    """The CPU, to tell whether code compiled for another one or results from it are at hand."""
    text = Path("/proc/cpuinfo").read_text()
    fields = dict(re.findall(r"^(.+?)\s*: (.*)$", text, re.MULTILINE))
    known = [name for name in ("cpu family", "model", "CPU part") if name in fields]
    details = "".join(f"{name} {fields[name]}, " for name in known)
    return f"{fields.get('model name', 'CPU')} ({details}{len(os.sched_getaffinity(0))} cores)"


def onnx_file(workload: Workload, build: str) -> Path:
    return FOLDER / f"{workload.name}-{build}.onnx"


def export(workload: Workload) -> tuple[list[Any], int]:
    """Makes the ONNX files. Returns eager PyTorch's outputs, and the count of operations."""
    reference = FOLDER / f"{workload.name}.npz"
    stamp = reference.with_suffix(".json")
    files = [reference, *(onnx_file(workload, build) for build in workload.builds)]
    if workload.quantize:
        files.append(onnx_file(workload, "float"))
    key = _key(workload)
    record = _read_record(stamp, key)
    if not (record and all(path.exists() for path in files)):
        print(f"exporting {workload.name}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        with Worker(f"{__name__}:Exporter", workload) as worker:
            record = {"key": key, "operations": worker.call("export", reference)}
        stamp.write_text(json.dumps(record))
    with np.load(reference) as outputs:
        return list(outputs.values()), record["operations"]


class Exporter:
    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    def export(self, reference: Path) -> int:
        from bench import networks  # Only the worker imports PyTorch.

        network = networks.build_network(self.workload)
        outputs, operations = networks.evaluate(network, self.workload)
        np.savez(reference, *outputs)
        for build in self.workload.builds:
            path = onnx_file(self.workload, build)
            networks.export(network, self.workload, build, path.with_suffix(".partial"))
            if self.workload.quantize:
                from bench.quantize import quantize

                source = path.with_suffix(".partial").replace(onnx_file(self.workload, "float"))
                quantize(self.workload, source, path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
        return operations


def peer_jobs(peer: str, workload: Workload, thread_counts: list[int]) -> list[Job]:
    source, folder = onnx_file(workload, "static"), FOLDER / peer
    if not PEERS[peer].compiles_for_threads:
        return [Job(peer, workload, source, folder / workload.name)]
    return [
        Job(peer, workload, source, folder / f"{workload.name}.{threads}", threads=threads)
        for threads in thread_counts
    ]


def compile_job(job: Job) -> Compilation | str:
    """Compiles from nothing. Returns what that took, or why the engine could not."""
    shutil.rmtree(job.folder, ignore_errors=True)
    job.folder.mkdir(parents=True)
    try:
        with Worker("bench.probes:EngineProbe", job) as worker:
            compilation: Compilation = worker.call("compile")
    except WorkerError as error:
        return f"cannot compile: {error}"
    return compilation


def compile_peer(job: Job, when: When) -> Compilation | str:
    """As `compile_job`, but can give the outcome of an earlier run."""
    stamp = job.folder / "compilation.json"
    key = _key(job.workload, PEER_REVISION, version(PEERS[job.engine].package), machine())
    if when != "always" and (record := _read_record(stamp, key)):
        stored = record["outcome"]
        return stored if isinstance(stored, str) else Compilation(**stored)
    if when == "never":
        return "not compiled yet"
    print(f"compiling {job.folder.name} with {job.engine}", file=sys.stderr)
    outcome = compile_job(job)
    stamp.write_text(json.dumps({"key": key, "outcome": outcome}, default=dataclasses.asdict))
    return outcome


def _key(workload: Workload, *more: object) -> str:
    recipe = workload.recipe, NETWORK_REVISION, version("torch"), version("transformers"), more
    return hashlib.sha256(repr(recipe).encode()).hexdigest()


def _read_record(stamp: Path, key: str) -> dict[str, Any]:
    record: dict[str, Any] = json.loads(stamp.read_text()) if stamp.exists() else {}
    return record if record.get("key") == key else {}
