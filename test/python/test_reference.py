"""Checks that the generated reference pages match the TableGen sources."""

from scripts.reference import render_pages


def test_pages_are_current():
    stale = [path.name for path, text in render_pages().items() if path.read_text() != text]
    assert not stale, "run ./dev format"
