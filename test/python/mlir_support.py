"""Spells NumPy types in MLIR, and compiles MLIR text."""

import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import kiln

FLOATS = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32, "f64": np.float64}
INTEGERS = {
    f"{sign}i{bits}": np.dtype(f"{sign}int{bits}").type
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
TYPES = FLOATS | INTEGERS | {"i1": np.bool_}


def vector_type(array):
    """The type of a tensor of any length with `array`'s elements."""
    return f"tensor<?x{next(name for name, type in TYPES.items() if type == array.dtype)}>"


def compile_text(text, **options):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.mlir"
        path.write_text(text)
        return kiln.compile(path, **options)


def spell_ops(inputs, expected):
    """A model of ops on vectors of one length. Each key of `expected` is an op without its types,
    such as "add %x, %y", and its value gives the result's type."""
    types = {f"%{name}": vector_type(array) for name, array in inputs.items()}
    lines = []
    for index, (op, result) in enumerate(expected.items()):
        operands = [types[word] for word in op.replace(",", "").split() if word in types]
        signature = f"({', '.join(operands)}) -> {vector_type(result)}"
        is_unary = len(operands) == 1 and not op.startswith("cast")
        lines.append(f"%r{index} = kiln.{op} : {operands[0] if is_unary else signature}")
    arguments = ", ".join(f'{name}: {type} {{kiln.dims = ["n"]}}' for name, type in types.items())
    results = ", ".join(map(vector_type, expected.values()))
    lines.append(f"return {', '.join(f'%r{i}' for i in range(len(expected)))} : {results}")
    body = "\n".join(lines)
    return f"func.func @main({arguments}) -> ({results}) {{\n{body}\n}}"


def apply_ops(inputs, expected, **options):
    """Runs the model that `spell_ops` gives, and returns each op's result."""
    model = compile_text(spell_ops(inputs, expected), **options)
    outputs = model.run({f"input{i}": array for i, array in enumerate(inputs.values())})
    return dict(zip(expected, outputs.values(), strict=True))
