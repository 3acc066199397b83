"""The exception that Kiln raises."""


class Error(Exception):
    """Base of everything raised for a bad model, input, option or file."""

    __module__ = "kiln"
