"""`./dev opinfo`: prints each failure as it is found, and then the refusals and the counts."""

import argparse
import fnmatch
import logging
import sys
from collections import Counter, defaultdict

import torch
from torch_support import ROUTES

from opinfo.samples import OPERATORS, draw
from opinfo.verdicts import Outcome, judge


def parse():
    parser = argparse.ArgumentParser(
        prog="./dev opinfo",
        description="Runs PyTorch's OpInfo samples through Kiln, and compares them with eager.",
        epilog="example: ./dev opinfo 'nn.functional.*pool*' clamp --samples 10",
    )
    add = parser.add_argument
    add("names", nargs="*", metavar="OPERATOR", help="names or patterns (default: all)")
    add("--samples", type=int, metavar="N", help="draw N for each operator (default: all)")
    add("--errors", type=int, metavar="N", help="draw N error inputs (default: as --samples)")
    add("--seed", type=int, default=0, help="of the draw and of the values (default: 0)")
    add("--dtype", action="append", default=[], help="such as float16; may be repeated")
    add("--route", choices=ROUTES, help="default: both")
    add("--dynamic", action="store_true", help="compile for any sizes")
    add("--verbose", action="store_true", help="print every sample")
    options = parser.parse_args()
    for pattern in options.names:
        if not fnmatch.filter(OPERATORS, pattern):
            parser.error(f"no operator matches {pattern!r}")
    for name in options.dtype:
        if not isinstance(getattr(torch, name, None), torch.dtype):
            parser.error(f"{name!r} is not an element type of PyTorch")
    return options


def main():
    options = parse()
    logging.disable()  # PyTorch logs a traceback for each error input.
    names = [name for glob in options.names or "*" for name in fnmatch.filter(OPERATORS, glob)]
    dtypes = [getattr(torch, name) for name in options.dtype]
    routes = [options.route] if options.route else ROUTES
    errors = options.samples if options.errors is None else options.errors
    counts, refusals = Counter(), defaultdict(set)
    for name in dict.fromkeys(names):
        for sample in draw(name, options.seed, options.samples, dtypes, routes, errors):
            sample.is_dynamic = options.dynamic
            outcome, detail = judge(sample)
            counts[outcome] += 1
            if outcome is Outcome.REFUSED:
                refusals[detail].add(name)
            if outcome.is_failure:
                print(f"{outcome.name} {sample}: {detail}\n    {sample.describe()}", flush=True)
            elif options.verbose:
                print(f"{outcome.name.lower()} {sample} {detail}", flush=True)

    for reason, refused in sorted(refusals.items()):
        print(f"refused: {reason} ({', '.join(sorted(refused))})")
    for outcome in Outcome:
        print(f"{counts[outcome]:7} {outcome.value}")
    return any(outcome.is_failure for outcome in +counts)


sys.exit(main())
