"""Runs many seeds of each simulation on every core: `python -m tests.simulation --help`."""

import argparse
import gc
import multiprocessing
import sys
import time
import traceback

from tests.simulation import blame, consumers, limits, trees

SIMULATIONS = {
    "consumers": consumers.run,
    "blame": blame.run,
    "limits": limits.run,
    "trees": trees.run,
}


def attempt(job):
    """Return the steps that the run took, and what went wrong."""
    name, seed = job
    try:
        return SIMULATIONS[name](seed), None
    except Exception as error:
        return 0, f"{name}, seed {seed}: {''.join(traceback.format_exception_only(error))}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--schedules", type=int, default=100_000, help="in all")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--only", choices=SIMULATIONS)
    args = parser.parse_args()
    names = [args.only] if args.only else list(SIMULATIONS)
    seeds = range(args.first, args.first + args.schedules // len(names))
    jobs = [(name, seed) for seed in seeds for name in names]
    # The collector then skips the modules and the jobs, and mostly runs when a schedule is garbage.
    gc.freeze()
    gc.set_threshold(50_000)
    began, steps = time.monotonic(), 0
    with multiprocessing.Pool() as pool:
        for done, (taken, failure) in enumerate(pool.imap(attempt, jobs, chunksize=10), 1):
            if failure:
                sys.exit(failure)
            steps += taken
            if done % 5000 == 0:
                print(f"{done:,} of {len(jobs):,}", flush=True)
    seconds = time.monotonic() - began
    print(f"{len(jobs):,} schedules of {steps:,} steps kept every promise, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
