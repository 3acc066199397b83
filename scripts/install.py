"""Installs what is missing: Debian's packages and the two Python environments."""

import os
import re
import shutil
import sys
from pathlib import Path

from scripts.shell import ROOT, DevError, announce, capture, run, succeeds

LLVM = Path("/usr/lib/llvm-22")
REQUIREMENTS = ROOT / "requirements"

BUILD_PACKAGES = [
    "ccache",
    "clang-22",
    "cmake",
    "g++",
    "libarchive-dev",
    "libbz2-dev",
    "libclang-rt-22-dev",
    "liblld-22-dev",
    "liblzma-dev",
    "libmlir-22-dev",
    "libprotobuf-dev",
    "libzstd-dev",
    "lld-22",
    "llvm-22-dev",
    "llvm-22-tools",
    "mlir-22-tools",
    "ninja-build",
    "protobuf-compiler",
    "python3-dev",
    "python3-venv",
    "zlib1g-dev",
]
# One test program is built for AArch64, so clang-tidy reads these headers too.
CROSS_PACKAGES = ["libstdc++-12-dev-arm64-cross"]
TEST_PACKAGES = [*CROSS_PACKAGES, "pkgconf", "qemu-user"]
LINT_PACKAGES = [*CROSS_PACKAGES, "clang-format-22", "clang-tidy-22", "git"]


def system_packages(packages: list[str]) -> None:
    if sys.platform != "linux" or not shutil.which("apt-get"):
        raise DevError(
            "only Linux systems with apt can be set up for you. Install your system's version of\n"
            f"  {' '.join(packages)}\n"
            'and follow "Building without ./dev" in docs/development.md.'
        )
    listing = capture("dpkg-query", "-W", "-f=${Package} ${db:Status-Status}\n", *packages).stdout
    missing = [name for name in packages if f"{name} installed" not in listing.splitlines()]
    if not missing:
        return
    announce("installing " + " ".join(missing))
    sudo = [] if os.geteuid() == 0 else ["sudo"]
    apt = [*sudo, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
    if shutil.which(apt[0]):
        # One unreachable source fails the update, and need not stop the install.
        succeeds(*apt, "update")
        if succeeds(*apt, "install", "-y", "--no-install-recommends", *missing):
            return
    raise DevError(
        "could not install the missing packages. As root, run\n"
        f"  apt-get install {' '.join(missing)}\n"
        "If your release has no LLVM 22, first add the LLVM project's apt repository."
    )


def light_python() -> Path:
    """The interpreter of `.venv`, which builds, tests and lints Kiln."""
    folder = ROOT / ".venv"
    if not (folder / "bin/pip").exists():
        announce("creating .venv")
        run(sys.executable, "-m", "venv", folder.resolve())
    return _install_requirements(folder, "light.txt")


def torch_python() -> Path:
    """The interpreter of `.venv-torch`, which adds PyTorch, torchvision and transformers."""
    folder = ROOT / ".venv-torch"
    if not (folder / "bin/pip").exists():
        announce("creating .venv-torch")
        if not _from_conda_forge("create", folder.resolve()):
            run(light_python(), "-m", "venv", folder.resolve())
    elif (folder / "conda-meta").exists() and not any(folder.glob("conda-meta/torchvision-*")):
        # pip's torchvision does not load beside conda-forge's PyTorch.
        announce("adding torchvision to .venv-torch")
        if not _from_conda_forge("install", folder.resolve()):
            raise DevError("could not add torchvision. Delete .venv-torch and try again.")
    return _install_requirements(folder, "torch.txt")


def bench_python() -> Path:
    """The interpreter of `.venv-torch`, with the benchmark's other peers added."""
    torch_python()
    return _install_requirements(ROOT / ".venv-torch", "bench.txt", "installed-bench.txt")


def _from_conda_forge(action: str, folder: Path) -> bool:
    """conda-forge has a PyTorch without CUDA, which is gigabytes smaller than pip's."""
    if not shutil.which("micromamba"):
        return False
    # The same minor version lets one build of the extension modules serve both environments.
    python = capture(light_python(), "-c", "import sys; print('%d.%d' % sys.version_info[:2])")
    pins = dict(re.findall(r"^(\S+)==(\S+)$", _requirements_text("torch.txt"), re.MULTILINE))
    return succeeds(
        *("micromamba", action, "--yes", "--quiet", "--channel=conda-forge", "--prefix", folder),
        f"python={python.stdout.strip()}",
        f"pytorch-cpu={pins['torch']}",
        f"torchvision={pins['torchvision']}",
        f"numpy={pins['numpy']}",
        "pip",
    )


def _requirements_text(name: str) -> str:
    return (REQUIREMENTS / "common.txt").read_text() + (REQUIREMENTS / name).read_text()


def _install_requirements(
    folder: Path, name: str, stamp_name: str = "installed-requirements.txt"
) -> Path:
    python = folder / "bin/python"
    stamp = folder / stamp_name
    wanted = _requirements_text(name)
    if not stamp.exists() or stamp.read_text() != wanted:
        announce(f"installing requirements/{name} into {folder.name}")
        pip = (python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore")
        run(*pip, "-r", REQUIREMENTS / name)
        stamp.write_text(wanted)
    return python
