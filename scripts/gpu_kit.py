"""Packs what a machine with a GPU needs to test Kiln: a static `kiln`, tests and the benchmark."""

import os
import tarfile
import tempfile
from pathlib import Path

from scripts import install
from scripts.shell import JOBS, ROOT, announce, run

STATIC = ROOT / "build-static"
KIT = STATIC / "kiln-gpu.tar.gz"


def pack_gpu_kit(pytest_arguments: list[str]) -> None:
    announce("building a static kiln")
    run("cmake", "--preset", "static", "--log-level=WARNING")
    run("cmake", "--build", "--preset", "static", f"-j{JOBS}")
    with tempfile.TemporaryDirectory() as cases:
        announce("recording the GPU tests")
        os.environ["KILN_TEST_RECORD"] = cases
        tests = pytest_arguments or sorted(map(str, ROOT.glob("test/python/test_gpu*.py")))
        run(install.light_python(), "-m", "pytest", "-q", f"--numprocesses={JOBS}", *tests)
        announce("packing")
        with tarfile.open(KIT, "w:gz") as kit:
            kit.add(STATIC / "bin/kiln", "kiln-gpu/kiln")
            kit.add(cases, "kiln-gpu/cases")
            for path in [ROOT / "bench/__init__.py", *sorted(ROOT.glob("bench/gpu/*.py"))]:
                kit.add(path, Path("kiln-gpu") / path.relative_to(ROOT))
    print(f"{KIT}: {KIT.stat().st_size / 2**20:.0f} MiB")
    print("On the GPU's machine, unpack it and run: cd kiln-gpu && python3 -m bench.gpu")
