"""Runs a range of one simulation's seeds. A spawned process cannot import this from `__main__`."""

import gc
import traceback

from tests.simulation import blame, consumers, limits, trees

SIMULATIONS = {
    "consumers": consumers.run,
    "blame": blame.run,
    "limits": limits.run,
    "trees": trees.run,
}


def prepare_process():
    # The collector then skips the modules, and mostly runs when a schedule is garbage.
    gc.freeze()
    gc.set_threshold(50_000)


def run_piece(name, seeds):
    """Return the steps that the schedules took, and what went wrong in the first that failed."""
    steps = 0
    for seed in seeds:
        try:
            steps += SIMULATIONS[name](seed)
        except Exception as error:
            return steps, f"{name}, seed {seed}: {''.join(traceback.format_exception_only(error))}"
    return steps, None
