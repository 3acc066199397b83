"""Keeps each workload's ONNX files between runs, until their definition changes."""

import hashlib
import os
import sys
from importlib.metadata import version
from pathlib import Path

from bench.workloads import Workload

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "kiln" / "bench"


def onnx_file(workload: Workload, build: str) -> Path:
    path = FOLDER / f"{workload.name}-{build}.onnx"
    stamp = path.with_suffix(".key")
    builder = Path(__file__).with_name("networks.py").read_text()
    recipe = (workload, builder, version("torch"), version("transformers"))
    key = hashlib.sha256(repr(recipe).encode()).hexdigest()
    if not (path.exists() and stamp.exists() and stamp.read_text() == key):
        from bench import networks  # Importing PyTorch takes seconds.

        print(f"exporting {path}", file=sys.stderr)
        FOLDER.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        networks.export(networks.build_network(workload), workload, build, partial)
        partial.replace(path)
        stamp.write_text(key)
    return path
