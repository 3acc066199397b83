"""Checks each ONNX operator alone, then times it beside ONNX Runtime, static and dynamic."""

import argparse
import os
import sys
import tempfile

from bench.operators.cases import CASES
from bench.operators.measure import run


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="./dev bench operators",
        description=__doc__,
        epilog="example: ./dev bench operators Transpose MaxPool --threads 2",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="OPERATOR", help="default: all")
    add("--threads", type=int, default=1, metavar="N", help="default: 1")
    add("--rounds", type=int, default=5, metavar="N", help="turns per engine (default: 5)")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {case.operator for case in CASES}:
        parser.error("the sweep has no case of " + ", ".join(sorted(unknown)))
    if min(arguments.rounds, arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    cases = [case for case in CASES if not arguments.names or case.operator in arguments.names]
    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        return 0 if run(cases, arguments.threads, arguments.rounds) else 1


if __name__ == "__main__":
    sys.exit(main())
