"""Runs many seeds of each simulation on every core: `python -m tests.simulation --help`."""

import argparse
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.pieces import SIMULATIONS, prepare_process, run_piece

PIECE = 10
REPORT_EVERY = 5000


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--schedules", type=int, default=100_000, help="in all")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", choices=SIMULATIONS)
    args = parser.parse_args()
    names = [args.only] if args.only else list(SIMULATIONS)
    seeds = range(args.first, args.first + args.schedules // len(names))
    pieces = [
        (name, seeds[at : at + PIECE]) for at in range(0, len(seeds), PIECE) for name in names
    ]
    if not pieces:
        parser.error(f"--schedules must be at least {len(names)}, one for each kind")
    began, total = time.monotonic(), len(seeds) * len(names)
    done = steps = 0
    with ProcessPoolExecutor(initializer=prepare_process) as pool:
        results = pool.map(run_piece, *zip(*pieces, strict=True))
        for (_, piece), (taken, failure) in zip(pieces, results, strict=True):
            if failure:
                pool.shutdown(cancel_futures=True)
                sys.exit(failure)
            done, steps = done + len(piece), steps + taken
            if done % REPORT_EVERY == 0:
                print(f"{done:,} of {total:,}", flush=True)
    seconds = time.monotonic() - began
    print(f"{total:,} schedules of {steps:,} steps kept every promise, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
