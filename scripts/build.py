"""Configures and builds Kiln with the default CMake preset."""

import subprocess
import sys

from scripts import install
from scripts.shell import BUILD, JOBS, ROOT, DevError, announce, capture, run


def configure() -> None:
    install.system_packages(install.BUILD_PACKAGES)
    install.light_python()
    if not (BUILD / "build.ninja").exists():
        announce("configuring")
        run("cmake", "--preset", "default", "--log-level=WARNING")


def build(*targets: str) -> None:
    """Prints only to stderr, and nothing when up to date, so a command's output can be piped."""
    configure()
    ninja = ["ninja", "-C", str(BUILD), f"-j{JOBS}", *targets]
    if "no work to do" in capture(*ninja, "-n").stdout:
        return
    announce("building")
    if subprocess.run(ninja, cwd=ROOT, stdout=sys.stderr, check=False).returncode:
        raise DevError("the build failed")
