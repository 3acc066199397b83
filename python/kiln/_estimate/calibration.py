"""Measures this machine once, and keeps the result in the cache."""

import dataclasses
import hashlib
import json
import os
import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from kiln._estimate import probes
from kiln._estimate.machine import Counts, Floats, Machine
from kiln._files import write_atomically
from kiln._options import Options, Source
from kiln._runtime import VERSION
from kiln._subject import Subject


def _measure(probe: Source, **options: Any) -> tuple[tuple[Counts, Floats], dict[str, Any]]:
    """The counts with the seconds of each launch, and the whole profile."""
    counts = json.loads(Subject("estimate", probe, None, options).run()["json"])
    profile = json.loads(Subject("profile", probe, None, options).run()["json"])
    launches = Counter(launch["kernel"] for launch in counts["launches"])
    each = {x["name"]: 1e-3 * x["ms"] / launches[x["name"]] for x in profile["kernels"]}
    return (counts, np.array([each[launch["kernel"]] for launch in counts["launches"]])), profile


def calibrate(options: Options) -> Machine:
    shared = {"target": options.target, "threads": options.threads, "tuning": "none"}
    floats, profile = _measure(probes.write_float_probe(), **shared)
    quantised, _ = _measure(probes.write_quantised_probe(), quantize="w8", **shared)
    roofs = profile["roofline"]["bandwidths"]
    unfitted = Machine(
        profile["threads"],
        seconds={},
        slowdowns={"weights": 1, "tensors": 1},
        working_sets=[roof["working_set_bytes"] for roof in roofs],
        bandwidths=[1e9 * roof["gbps"] for roof in roofs],
    )
    return unfitted.fit([floats, quantised])


def _locate(target: str, options: Options) -> Path | None:
    """Machines may share a cache, so the name tells them apart."""
    from kiln import _compiler

    folder = os.fsdecode(_compiler.cache_folder("calibrations"))
    cpu = re.findall(r"(?:model name|CPU part)\s*:.*", Path("/proc/cpuinfo").read_text())
    key = (VERSION, target, cpu[:1], options.threads or len(os.sched_getaffinity(0)))
    name = hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    return Path(folder, f"{name}.json") if folder else None


def get_machine(target: str, options: Options, measures_again: bool) -> Machine:
    """`target` is the compiler's fingerprint of it. Trouble with the cache only costs time."""
    path = _locate(target, options)
    if path and not measures_again:
        with suppress(OSError, ValueError, TypeError, LookupError, RecursionError):
            machine = Machine(**json.loads(path.read_text()))
            machine.check()
            return machine
    machine = calibrate(options)
    if path:
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, memoryview(json.dumps(dataclasses.asdict(machine)).encode()))
    return machine
