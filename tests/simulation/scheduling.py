"""A run of Trio in which a seed fixes everything, so that a failure replays."""

import trio
from trio.testing import MockClock

from tests.simulation.broken_telemetry import failing_log_filter, no_logging
from tests.simulation.shortcuts import direct_calls
from trioruntime.testing._seeding import seeded


class Steps(trio.abc.Instrument):
    def __init__(self, on_step):
        self.count, self._on_step = 0, on_step

    def before_task_step(self, task):
        self.count += 1
        if self._on_step:
            self._on_step(self.count)


def run_seeded(seed, async_fn, on_step=None, *, filter_fails=False):
    """Run *async_fn* on virtual time, and return the number of scheduler steps that it took."""
    steps = Steps(on_step)
    with failing_log_filter() if filter_fails else no_logging(), seeded(seed), direct_calls():
        trio.run(async_fn, clock=MockClock(autojump_threshold=0), instruments=[steps])
    return steps.count
