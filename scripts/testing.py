"""Runs the test suites and sums their results into one line."""

import tempfile
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from scripts import install
from scripts.shell import BUILD, JOBS, announce, succeeds


def run_tests(models: bool, pytest_arguments: list[str]) -> bool:
    counts: Counter[str] = Counter()
    if models:
        python, suite = install.torch_python(), "--override-ini=testpaths=test/models"
    else:
        python, suite = install.light_python(), f"--numprocesses={JOBS}"
    if not models and not pytest_arguments:
        announce("lit")
        lit = (install.LLVM / "bin/lit", "-sv", f"-j{JOBS}", BUILD / "test")
        counts += _run_suite(*lit, "--xunit-xml-output")
    announce("pytest")
    counts += _run_suite(python, "-m", "pytest", "-q", suite, *pytest_arguments, "--junitxml")

    skipped = f", {counts['skipped']} skipped" if counts["skipped"] else ""
    print(f"{counts['passed']} passed, {counts['failed']} failed{skipped}")
    return not counts["failed"]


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
