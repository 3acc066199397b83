"""Compares kiln.estimate with the measured time, for seeded random networks of five families."""

import argparse
import statistics
import timeit

import kiln
from bench.estimates.networks import draw_network

CLOSE = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="./dev bench estimates",
        description=__doc__,
        epilog="example: ./dev bench estimates --count 10 --threads 2",
    )
    parser.add_argument("--seed", type=int, default=1000, help="of the first (default: 1000)")
    parser.add_argument("--count", type=int, default=50, metavar="N", help="default: 50")
    parser.add_argument("--threads", type=int, default=1, metavar="N", help="default: 1")
    arguments = parser.parse_args()
    if min(arguments.count, arguments.threads) < 1 or arguments.seed < 0:
        parser.error("--count and --threads must be at least 1, and --seed at least 0")
    print("| Network | Measured, ms | Estimate over it |\n|---|--:|--:|")
    errors: list[float] = []
    for seed in range(arguments.seed, arguments.seed + arguments.count):
        name, network, feeds = draw_network(seed)
        guess = kiln.estimate(network, threads=arguments.threads, calibrate=not errors).seconds
        model = kiln.compile(network, threads=arguments.threads)
        runs = max(round(0.2 / guess), 5)
        times = timeit.repeat(lambda: model.run(feeds), number=1, repeat=runs)  # noqa: B023
        measured = statistics.median(times[1:])
        errors.append(abs(guess / measured - 1))
        print(f"| {name} {seed} | {1e3 * measured:.3g} | {guess / measured:.2f} |", flush=True)
    close = sum(error <= CLOSE for error in errors)
    print(f"\n{close} of {len(errors)} within {CLOSE:.0%}; median {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main()
