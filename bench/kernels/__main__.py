"""Times the kernels of examples/kernels beside PyTorch, and their compiles and launches."""

import argparse
import os
import tempfile


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./dev bench-kernels",
        description=__doc__,
        epilog="example: ./dev bench-kernels softmax --threads 1",
    )
    add = parser.add_argument
    add("words", nargs="*", metavar="WORD", help="only the workloads with one in their name")
    add("--threads", nargs="+", type=int, default=[1, 2], metavar="N", help="default: 1 2")
    add("--rounds", type=int, default=9, metavar="N", help="turns for each side (default: 9)")
    arguments = parser.parse_args()
    if min(arguments.rounds, *arguments.threads) < 1:
        parser.error("--rounds and --threads must be at least 1")
    from bench.kernels.measure import run  # Importing PyTorch takes seconds.

    with tempfile.TemporaryDirectory() as cache:
        os.environ["KILN_CACHE_DIR"] = cache
        run(arguments.words, arguments.threads, arguments.rounds)


if __name__ == "__main__":
    main()
