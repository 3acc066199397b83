"""Runs the test suites and sums their results into one line."""

import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from scripts import install
from scripts.build import build
from scripts.shell import BUILD, JOBS, announce, succeeds


def run_tests(arguments: list[str]) -> bool:
    flags = {"--all", "--torch", "--models"} & set(arguments)
    options = [argument for argument in arguments if argument not in flags]
    counts: Counter[str] = Counter()
    if "--all" in flags or not flags:
        install.system_packages(install.TEST_PACKAGES)
        build("kiln-serve-aarch64", "kiln-fuzzers")
        if not options:
            announce("lit")
            lit = (install.LLVM / "bin/lit", "-sv", f"-j{JOBS}", BUILD / "test")
            counts += _run_suite(*lit, "--xunit-xml-output")
        parallel = f"--numprocesses={JOBS}"
        counts += _run_pytest(install.light_python(), "test/python", parallel, *options)
    if flags & {"--all", "--torch"}:
        counts += _run_pytest(install.torch_python(), "test/torch", *options)
    if "--models" in flags:
        counts += _run_pytest(install.torch_python(), "test/models", *options)

    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")
    return not counts["failed"]


def _run_pytest(python: Path, folder: str, *options: str) -> Counter[str]:
    announce(f"pytest {folder}")
    default = f"--override-ini=testpaths={folder}"
    return _run_suite(python, "-m", "pytest", "-q", default, *options, "--junitxml")


def _run_suite(*command: str | Path) -> Counter[str]:
    """Runs `command REPORT` and counts the outcomes in that JUnit report."""
    counts: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder) / "report.xml"
        succeeded = succeeds(*command, report)
        if report.exists():
            counts.update(map(_outcome, ElementTree.parse(report).iter("testcase")))
    if not succeeded and not counts["failed"]:
        counts["failed"] = 1  # The runner itself broke, or found no tests.
    return counts


def _outcome(case: ElementTree.Element) -> str:
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
        return "failed"
    return "skipped" if "skipped" in tags else "passed"
