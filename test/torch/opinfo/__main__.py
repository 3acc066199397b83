"""`./dev opinfo`: prints each failure as it is found, and then the refusals and the totals."""

import argparse
import fnmatch
import logging
import sys
from collections import Counter, defaultdict

import torch
from torch_support import ROUTES

from opinfo.samples import OPERATORS, draw
from opinfo.table import LISTED, find_mismatch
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


def run(name, options):
    """Each sample of one operator, with its verdict."""
    dtypes = [getattr(torch, dtype) for dtype in options.dtype]
    routes = [options.route] if options.route else ROUTES
    errors = options.samples if options.errors is None else options.errors
    for sample in draw(name, options.seed, options.samples, dtypes, routes, errors):
        sample.is_dynamic = options.dynamic
        outcome, detail = verdict = judge(sample)
        if outcome.is_failure:
            print(f"{outcome.name} {sample}: {detail}\n    {sample.describe()}", flush=True)
        elif options.verbose:
            print(f"{outcome.name.lower()} {sample} {detail}", flush=True)
        yield sample, verdict


def print_share(in_f32):
    """An operator that the table lists does not pass, even if the samples drawn for it do."""
    runnable = {name: found for name, found in in_f32.items() if found != {Outcome.BOTH_RAISE}}
    passing = sum(
        name not in LISTED and not any(o.is_failure or o is Outcome.REFUSED for o in found)
        for name, found in runnable.items()
    )
    if runnable:
        print(f"{passing} of {len(runnable)} operators pass in f32 ({passing / len(runnable):.1%})")


def main():
    options = parse()
    logging.disable()  # PyTorch logs a traceback for each error input.
    names = [name for glob in options.names or "*" for name in fnmatch.filter(OPERATORS, glob)]
    counts, refusals, in_f32 = Counter(), defaultdict(set), defaultdict(set)
    for name in dict.fromkeys(names):
        for sample, (outcome, detail) in run(name, options):
            counts[outcome] += 1
            if outcome is Outcome.REFUSED:
                refusals[detail].add(name)
            if sample.is_f32:
                in_f32[name].add(outcome)

    for reason, refused in sorted(refusals.items()):
        print(f"refused: {reason} ({', '.join(sorted(refused))})")
    # The table is for fixed sizes, as PyTorch cannot trace every call with open ones.
    is_complete = options.samples is None and not options.route
    mismatches = [
        f"UNEXPECTED {name} {mismatch}"
        for name, outcomes in in_f32.items()
        if not options.dynamic and (mismatch := find_mismatch(name, outcomes, is_complete))
    ]
    print(*mismatches, sep="\n")
    for outcome in Outcome:
        print(f"{counts[outcome]:7} {outcome.value}")
    print_share(in_f32)
    return bool(mismatches) or any(outcome.is_failure for outcome in +counts)


sys.exit(main())
