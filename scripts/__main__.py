"""Builds, tests and measures Kiln. Each command first installs what it lacks.

usage: ./dev COMMAND [ARGUMENTS]

  demo                   compile and run a small digit classifier
  build [TARGET...]      build into build/
  test [PYTEST-ARG...]   run the lit and pytest suites; with arguments, pytest alone
  test --torch           test the PyTorch front end (installs PyTorch)
  test --all             both of the above
  test --models          check published models against their frameworks (downloads them)
  fuzz SEED [COUNT]      check random graphs against -O0 and ONNX Runtime; see ./dev fuzz --help
  fuzz READER [SECONDS]  fuzz what reads onnx, artifact or tensors files, under the sanitizers
  opinfo [OPERATOR...]   check PyTorch's operator samples against eager; see ./dev opinfo --help
  bench [ARG...]         time Kiln beside other CPU runtimes; see ./dev bench --help
  bench operators        time each ONNX operator beside ONNX Runtime; add --help for more
  bench estimates        hold kiln.estimate against measured times; add --help for more
  bench-llm [ARG...]     time text generation beside llama.cpp; see ./dev bench-llm --help
  bench-kernels [ARG...] time kernels in Python beside PyTorch; see ./dev bench-kernels --help
  gpu-kit                pack Kiln, its GPU tests and its benchmark for a machine with a GPU
  lint [PATH...]         run clang-format, clang-tidy, ruff and mypy
  format [PATH...]       reformat the sources in place, and regenerate the reference pages
  python [ARG...]        Python with kiln, numpy, onnx, onnxruntime, torch and transformers

example: ./dev test -k attention
"""

import os
import sys
from pathlib import Path
from typing import NoReturn

from scripts import install
from scripts.build import build
from scripts.fuzzing import READERS, fuzz
from scripts.gpu_kit import pack_gpu_kit
from scripts.lint import format_sources, lint
from scripts.shell import BUILD, DevError
from scripts.testing import run_tests

# For the commands whose arguments go to no parser with a --help of its own.
EXAMPLES = {
    "demo": "./dev demo",
    "build": "./dev build kiln-opt",
    "test": "./dev test -k attention",
    "gpu-kit": "./dev gpu-kit",
    "lint": "./dev lint lib/Runtime",
    "format": "./dev format python/kiln",
}


def print_help(command: str) -> None:
    usages = [line for line in __doc__.splitlines() if line.startswith(f"  {command} ")]
    print("usage: ./dev", *usages, f"\nexample: {EXAMPLES[command]}", sep="\n")


def become_python(python: Path, *arguments: str) -> NoReturn:
    """Replaces this process with `python`, in which the built package can be imported."""
    path = os.pathsep.join([str(BUILD / "python"), os.environ["PYTHONPATH"]])
    os.execve(python, (python, *arguments), os.environ | {"PYTHONPATH": path})


def dispatch(command: list[str]) -> int:
    match command:
        case [name, "-h" | "--help"] if name in EXAMPLES:
            print_help(name)
            return 0
        case ["demo"]:
            build("_compiler", "_runtime", "kiln", "kiln-opt")
            become_python(install.light_python(), "-m", "examples.digits.demo")
        case ["build", *targets]:
            build(*targets)
            return 0
        case ["test", *arguments]:
            build()
            return 0 if run_tests(arguments) else 1
        case ["fuzz", reader, *arguments] if reader in READERS:
            return 0 if fuzz(reader, arguments) else 1
        case ["fuzz", *arguments]:
            build()
            os.environ["PYTHONPATH"] = str(BUILD.parent / "test/python")
            become_python(install.light_python(), "-m", "random_graphs", *arguments)
        case ["opinfo", *arguments]:
            build()
            os.environ["PYTHONPATH"] = str(BUILD.parent / "test/torch")
            become_python(install.torch_python(), "-m", "opinfo", *arguments)
        case ["bench", "operators" | "estimates" as part, *arguments]:
            build()
            become_python(install.light_python(), "-m", f"bench.{part}", *arguments)
        case ["bench", *arguments]:
            build()
            become_python(install.bench_python(), "-m", "bench", *arguments)
        case ["bench-llm", *arguments]:
            build()
            become_python(install.bench_python(), "-m", "bench.llm", *arguments)
        case ["bench-kernels", *arguments]:
            build()
            become_python(install.torch_python(), "-m", "bench.kernels", *arguments)
        case ["gpu-kit"]:
            pack_gpu_kit()
            return 0
        case ["lint", *paths]:
            return 0 if lint([Path(path) for path in paths]) else 1
        case ["format", *paths]:
            return 0 if format_sources([Path(path) for path in paths]) else 1
        case ["python", *arguments]:
            build()
            become_python(install.torch_python(), *arguments)
        case ["-h" | "--help" | "help"]:
            print(__doc__, end="")
            return 0
        case _:
            print(__doc__, end="", file=sys.stderr)
            return 2


if __name__ == "__main__":
    try:
        sys.exit(dispatch(sys.argv[1:]))
    except DevError as error:
        sys.exit(f"dev: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
