"""Writes the reference pages of the dialect and the passes from what TableGen generates."""

import re
from pathlib import Path

from scripts.shell import BUILD, ROOT

GENERATED = BUILD / "include" / "kiln"
NOTICE = "<!-- Generated from the .td files under include/kiln by ./dev format. -->\n"

PASSES_INTRODUCTION = """# Passes

`build/bin/kiln-opt FILE.mlir --NAME` runs one pass, and `--NAME=OPTION=VALUE` sets an option.
[Architecture](architecture.md) gives the order in which the stages run them.
"""


def render_pages() -> dict[Path, str]:
    """The text that each page should have, given an up-to-date build."""
    # A build folder can outlive the source that one of its files came from.
    passes = [
        GENERATED / source.relative_to(ROOT / "include" / "kiln").with_suffix(".md")
        for source in sorted((ROOT / "include" / "kiln").rglob("Passes.td"))
    ]
    sections = [f"## {path.parent.relative_to(GENERATED)}\n{path.read_text()}" for path in passes]
    dialects = [
        (GENERATED / name / "Ops.md").read_text()
        for name in ("Dialect", "Composite", "Dialect/Tile")
    ]
    return {
        ROOT / "docs" / "dialect.md": _tidy("\n".join(dialects)),
        ROOT / "docs" / "passes.md": _tidy("\n".join([PASSES_INTRODUCTION, *sections])),
    }


def write_pages() -> None:
    for path, text in render_pages().items():
        path.write_text(text)


def _tidy(text: str) -> str:
    """Drops what speaks of C++ rather than of the IR, and tables that every op repeats."""
    text = re.sub(r"^(<!--|\[TOC\]|Traits:|Interfaces:|Effects:).*$", "", text, flags=re.MULTILINE)
    text = re.sub(r" \(::kiln::\w+\)$", "", text, flags=re.MULTILINE)
    text = re.sub(r"^#### (Attributes|Results):\n\n(.+\n)+", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(#### Operands:|Syntax:)$|[ \t]+$", "", text, flags=re.MULTILINE)
    text = text.replace("### `-", "### `--").replace("1-bit signless integer", "boolean")
    return NOTICE + re.sub(r"\n{3,}", "\n\n", "\n" + text.strip()) + "\n"
