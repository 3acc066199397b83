"""Finds the commands and Python in the README and docs/, and runs them among stand-in files.

Every line of a `sh` or `console` block and every `python` block runs, unless it is listed here.
"""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from checkout import ROOT, shell_environment

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

# A pattern that a command starts with, and why that command does not run.
NOT_RUN = {
    r"(\w+=\S+ )?\./dev test": "it is the test suite",
    r"lit build/test": "it is the test suite",
    r"\./dev opinfo": "it takes minutes; test_opinfo.py runs a slice",
    r"\./dev bench": "it exports large models and times them",
    r"python3 -m venv|cmake --preset|cmake --build": "it downloads packages or builds Kiln",
    r"\./dev fuzz [a-z]": "it builds Kiln again, with sanitizers; test_fuzzers.py runs the targets",
    r"pip ": "it builds the wheel, which test_wheel.py tries on request",
    r"\./dev gpu-kit|tar xf kiln-gpu": "it links LLVM statically, and downloads packages",
    r"python3 -m bench\.gpu": "it needs a GPU; test_kit.py rehearses it",
}

# What makes a command take long, and what stands in for that.
SHORTENED = {
    r"--budget \d+": "--budget 0.01",
    r"budget=\d+": "budget=0.01",
    r"fuzz 0 \d+": "fuzz 0 1",
}

_NEEDS_TORCH = re.compile(r"\btorch\b|\bmodule\b|kiln\.llm")

# The real ./dev, but for building and installing, which the test run has done.
_DEV = f"""#!{sys.executable}
import sys
from pathlib import Path
from scripts import __main__ as dev, install
dev.build = lambda *targets: None
install.light_python = install.torch_python = install.bench_python = lambda: Path(sys.executable)
sys.exit(dev.dispatch(sys.argv[1:]))
"""


class Snippet(NamedTuple):
    """One command, or one block of Python."""

    is_python: bool
    text: str

    @property
    def is_excluded(self):
        return not self.is_python and any(re.match(start, self.text) for start in NOT_RUN)


def find_snippets(page):
    for language, text in re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.M | re.S):
        assert language not in ("bash", "shell", "py"), f"{page.name}: write sh or python"
        if language == "python":
            yield Snippet(True, text)
        elif language == "sh":
            yield from (Snippet(False, line) for line in text.splitlines() if line)
        elif language == "console":
            yield from (Snippet(False, line) for line in re.findall(r"^\$ (.*)", text, re.M))


def list_runs(with_torch):
    """The snippets to run in one environment, by the name of their page."""
    runs = {}
    for page in PAGES:
        for snippet in find_snippets(page):
            if not snippet.is_excluded and bool(_NEEDS_TORCH.search(snippet.text)) == with_torch:
                runs.setdefault(page.name, []).append(snippet)
    return runs


def make_classifier():
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["" : 17]>
    net (float[batch, 3, 224, 224] image) => (float[batch, 16] scores) {
        means = GlobalAveragePool(image)
        rows = Flatten(means)
        scores = MatMul(rows, w)
    }""")
    weights = np.random.default_rng(0).standard_normal((3, 16), np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model, weights


def write_stand_ins():
    """Makes the current folder look like a checkout, with the files that the docs speak of."""
    for name in ("build", "examples"):
        Path(name).symlink_to(ROOT / name)
    Path("dev").write_text(_DEV)
    Path("dev").chmod(0o755)
    Path("net.mlir").symlink_to(ROOT / "examples/matmul.mlir")
    Path("loop.s").write_text("fmla v0.4s, v1.4s, v2.4s\n")
    Path("samples").mkdir()

    model, weights = make_classifier()
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    for name in ("model.onnx", "net.onnx"):
        onnx.save(model, name)
    custom = """<ir_version: 8, opset_import: ["": 17, "com.acme": 1]>
    acme (float[batch, 8] x) => (float[batch, 8] y) { y = com.acme.Mish(x) }"""
    onnx.save(onnx.parser.parse_model(custom), "acme.onnx")
    for name in ("in.npz", "samples/0.npz"):
        np.savez(name, image=image)
    np.savez("out.npz", scores=np.float32(image.mean(axis=(2, 3), dtype=float) @ weights))
    np.save("cat.npy", image)
    np.save("images.npy", np.zeros((2, 1, 28, 28), np.float32))


def shorten(text):
    for slow, quick in SHORTENED.items():
        text = re.sub(slow, quick, text)
    return text


def run_command(command):
    command = shorten(command)
    # This ends the command's own children too, unlike subprocess's timeout.
    words = ["timeout", "--verbose", "180", "bash", "-c", command]
    result = subprocess.run(
        words, input="", capture_output=True, errors="replace", env=shell_environment()
    )
    assert result.returncode == 0, f"{command}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_snippets(snippets, names):
    """Blocks of Python share `names`, which has what they use without defining it."""
    for snippet in snippets:
        if snippet.is_python:
            exec(shorten(snippet.text), names)
        else:
            run_command(snippet.text)
