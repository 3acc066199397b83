"""Writes many small kernels into one .mlir model, and checks each against NumPy."""

import platform
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import kiln

TYPES = {"float16": "f16", "float32": "f32", "float64": "f64", "bool": "i1", "uint8": "ui8"}
TYPES |= {"bfloat16": "bf16", "float8_e4m3fn": "f8E4M3FN"}


def runnable_targets():
    """The x86 targets that this machine can run, or else its own."""
    if platform.machine() != "x86_64":
        return ["native"]
    flags = Path("/proc/cpuinfo").read_text().split()
    return ["x86-64"] + [
        t for t, flag in [("avx2", "avx2"), ("avx512", "avx512vl")] if flag in flags
    ]


def tensor(array, dynamic=()):
    """The MLIR type of `array`, with `?` for the axes in `dynamic`."""
    name = TYPES.get(array.dtype.name, f"i{8 * array.dtype.itemsize}")
    sizes = ["?" if axis in dynamic else str(size) for axis, size in enumerate(array.shape)]
    return f"tensor<{'x'.join([*sizes, name])}>"


def get_scales(expected):
    """The largest magnitude, and at least 1. An outlier sets the scale only for itself."""
    sizes = np.where(np.isfinite(expected), np.abs(expected), 0).astype(np.float64)
    usual = 64 * np.median(sizes[sizes > 0]) if sizes.any() else 0
    return np.maximum(sizes, max(min(usual, sizes.max(initial=0)), 1))


@dataclass
class Value:
    name: str
    type: str
    data: np.ndarray


@dataclass
class Program:
    """A function under construction. Every value carries the data it should have."""

    seed: int = 0
    inputs: list = field(default_factory=list)
    lines: list = field(default_factory=list)
    outputs: list = field(default_factory=list)

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def random(self, *shape, dtype=np.float32):
        if np.issubdtype(dtype, np.integer):
            return self.rng.integers(-100, 100, shape).astype(dtype)
        return self.rng.standard_normal(shape).astype(dtype)

    def input(self, data, dynamic=()):
        self.inputs.append(Value(f"%in{len(self.inputs)}", tensor(data, dynamic), data))
        return self.inputs[-1]

    def constant(self, data):
        value = Value(f"%v{len(self.lines)}", tensor(data), data)
        text = f'"0x{data.tobytes().hex()}"' if data.size else ""
        self.lines.append(f"{value.name} = kiln.constant dense<{text}> : {value.type}")
        return value

    def op(self, text, operands, data, dynamic=(), *, same_type=False):
        """Adds `kiln.<text>`, where `{0}`, `{1}`... stand for the operands."""
        value = Value(f"%v{len(self.lines)}", tensor(data, dynamic), data)
        types = f"({', '.join(o.type for o in operands)}) -> {value.type}"
        call = text.format(*(o.name for o in operands))
        self.lines.append(f"{value.name} = kiln.{call} : {value.type if same_type else types}")
        return value

    def output(self, value, label):
        self.outputs.append((value, f"{len(self.outputs)}: {label}"))

    def text(self):
        arguments = [f'{v.name}: {v.type} {{kiln.name = "{v.name[1:]}"}}' for v in self.inputs]
        results = [f'{v.type} {{kiln.name = "{label}"}}' for v, label in self.outputs]
        names = ", ".join(v.name for v, _ in self.outputs)
        types = ", ".join(v.type for v, _ in self.outputs)
        header = f"func.func @main({', '.join(arguments)}) -> ({', '.join(results)}) {{"
        return "\n".join([header, *self.lines, f"return {names} : {types}", "}"])

    def compile(self, folder, **options):
        path = folder / "program.mlir"
        path.write_text(self.text())
        return kiln.compile(path, **options)

    def check(self, model, tolerance=2e-5):
        """Runs `model`, which has this program's signature, on this program's data."""
        results = model.run({v.name[1:]: v.data for v in self.inputs})
        for (value, label), actual in zip(self.outputs, results.values(), strict=True):
            expected = value.data
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), label
            if not np.issubdtype(expected.dtype, np.floating):
                np.testing.assert_array_equal(actual, expected, err_msg=label)
                continue
            scale = get_scales(expected)
            np.testing.assert_allclose(
                actual / scale, expected / scale, 0, tolerance, err_msg=label
            )

    def run(self, folder, tolerance=2e-5, **options):
        model = self.compile(folder, **options)
        self.check(model, tolerance)
        return model
