"""Checks the random graphs of a range of seeds, and reports each failure with its seed."""

import argparse
import os
import sys
from pathlib import Path

from random_graphs.runner import check_all


def main():
    parser = argparse.ArgumentParser(
        prog="./dev fuzz",
        usage="%(prog)s SEED [COUNT] [OPTIONS]\n       %(prog)s onnx|artifact|tensors [SECONDS]",
        description=f"{__doc__} The second form fuzzes a reader of files.",
        epilog="example: ./dev fuzz 0 500 --target avx2",
    )
    parser.add_argument("first", type=int, metavar="SEED", help="the first seed")
    parser.add_argument("count", type=int, nargs="?", default=1, help="how many seeds (default: 1)")
    parser.add_argument("--target", default="native")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="keep the models and inputs")
    options = parser.parse_args()
    os.environ["KILN_CACHE_SIZE"] = "0"  # These graphs would push real models out of the cache.
    seeds, failures = range(options.first, options.first + options.count), 0
    for seed, failure in check_all(seeds, options):
        if failure:
            failures += 1
            print(f"seed {seed}: {failure}", flush=True)
    print(f"{failures} of {len(seeds)} graphs failed, from seed {options.first}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
