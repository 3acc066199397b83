"""Types of the extension module that python/Compiler.cpp defines."""

def compile(
    name: bytes,
    contents: bytes | None,
    *,
    target: str,
    shapes: dict[str, list[str]],
    optimize: bool,
    winograd: bool,
) -> int: ...
