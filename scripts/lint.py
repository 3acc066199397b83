"""Formats and lints the C++ and Python sources."""

from pathlib import Path

from scripts import install
from scripts.build import build, configure
from scripts.reference import write_pages
from scripts.shell import ROOT, DevError, announce, capture, succeeds
from scripts.tidy import clang_tidy

CPP_SUFFIXES = {".c", ".cpp", ".h"}
PYTHON_SUFFIXES = {".py", ".pyi"}


def format_sources(files: list[Path]) -> bool:
    """No `files` means the whole checkout, and the reference pages too."""
    if not files:
        build("KilnGenerated")
        write_pages()
    cpp, python = _select(files)
    ruff = install.light_python().with_name("ruff")
    return all(
        [
            _check(cpp, "clang-format-22", "-i"),
            _check(python, ruff, "check", "--quiet", "--select=I", "--fix"),
            _check(python, ruff, "format", "--quiet"),
        ]
    )


def lint(files: list[Path]) -> bool:
    """Runs every check, even after one fails. No `files` means the whole checkout."""
    cpp, python = _select(files)
    interpreter = install.light_python()
    ruff = interpreter.with_name("ruff")
    announce("clang-format, ruff and mypy")
    results = [
        _check(cpp, "clang-format-22", "--dry-run", "--Werror"),
        _check(python, ruff, "format", "--quiet", "--diff"),
        _check(python, ruff, "check", "--quiet"),
        not python or succeeds(interpreter, "-m", "mypy", "--no-error-summary"),
    ]
    if cpp:
        # clang-tidy reads generated and precompiled headers. Naming files skips the build that
        # refreshes them, to keep an edit-lint loop short.
        if files:
            configure()
        else:
            build()
        announce("clang-tidy")
        results.append(clang_tidy(cpp))
    announce("lint passed" if all(results) else "lint failed")
    return all(results)


def _select(files: list[Path]) -> tuple[list[Path], list[Path]]:
    """The C++ and the Python files among `files`, which may name folders."""
    install.system_packages(install.LINT_PACKAGES)
    git = ("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", "--")
    listing = capture(*git, *(file.resolve() for file in files))
    if listing.returncode:
        raise DevError(listing.stderr.strip())
    paths = [ROOT / name for name in listing.stdout.split("\0") if (ROOT / name).is_file()]
    return (
        [path for path in paths if path.suffix in CPP_SUFFIXES],
        [path for path in paths if path.suffix in PYTHON_SUFFIXES],
    )


def _check(files: list[Path], *command: str | Path) -> bool:
    return not files or succeeds(*command, *files)
