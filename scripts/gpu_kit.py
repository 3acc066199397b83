"""Packs what a machine with a GPU needs to test Kiln: the Python package, tests and the benchmark.

The kit is laid out as a built checkout, so the tests run in it as they are. They make their inputs
from seeds, and the `kiln` command shares the package's copy of LLVM.
"""

import shutil
import tarfile
import tempfile
from pathlib import Path

from scripts import install
from scripts.build import build
from scripts.shell import BUILD, ROOT, DevError, announce, run

KIT = BUILD / "kiln-gpu.tar.gz"
LIMIT = 48 << 20
"""In bytes, to leave room beside it where an upload is limited to 64 MiB."""
SOURCES = ["LICENSE", "bench", "examples", "pyproject.toml", "test/python", "test/torch"]
SOURCES += ["test/checkout.py", "test/conftest.py"]
PYTHON_VERSIONS = ["3.11", "3.12", "3.13", "3.14"]
NANOBIND_BACKEND = "nanobind-backend==1.0.0"
"""The small part of the bindings that depends on Python's version."""

COMMAND = """#!/usr/bin/env python3
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).resolve().parents[1] / "python")
from kiln._tools import run_kiln

sys.exit(run_kiln())
"""


def pack_gpu_kit() -> None:
    build("kiln-gpu-kit")
    announce("packing")
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "kiln-gpu"
        _assemble(folder)
        archive(folder, KIT)
    print(f"{KIT}: {KIT.stat().st_size / 2**20:.1f} MiB")
    print("On the GPU's machine, unpack it and run: cd kiln-gpu && python3 -m bench.gpu")


def archive(folder: Path, path: Path, limit: int = LIMIT) -> None:
    """Leaves no archive that is too large."""
    with tarfile.open(path, "w:gz", compresslevel=6) as kit:
        kit.add(folder, folder.name, filter=lambda x: None if "__pycache__" in x.name else x)
    if (size := path.stat().st_size) >= limit:
        path.unlink()
        largest = max(folder.rglob("*"), key=lambda file: file.stat().st_size)
        raise DevError(
            f"the kit takes {size / 2**20:.1f} MiB, but must stay under {limit / 2**20:g} MiB; "
            f"its largest file is {largest.relative_to(folder)}"
        )


def _assemble(folder: Path) -> None:
    packages = folder / "build/python"
    copies = [(ROOT / name, folder / name) for name in SOURCES]
    copies += [(ROOT / "python/kiln", packages / "kiln"), (BUILD / "gpu-kit", packages)]
    copies += [(path, packages / path.name) for path in BUILD.glob("python/*.dist-info")]
    for source, target in copies:
        target.parent.mkdir(parents=True, exist_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, dirs_exist_ok=True)
        else:
            shutil.copy(source, target)

    wheels = folder.with_name("wheels")
    download = (install.light_python(), "-m", "pip", "download", "-q", "--no-deps", "-d", wheels)
    for version in PYTHON_VERSIONS:
        run(*download, "--only-binary=:all:", f"--python-version={version}", NANOBIND_BACKEND)
    for wheel in wheels.iterdir():
        shutil.unpack_archive(wheel, packages, "zip")

    command = folder / "build/bin/kiln"
    command.parent.mkdir()
    command.write_text(COMMAND)
    command.chmod(0o755)
