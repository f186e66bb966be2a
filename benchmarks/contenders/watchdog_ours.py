"""The consumer of `ours`, which reports its watchdog's checks and CPU time at SIGUSR2."""

import signal
import time
from unittest import mock

import trio

from trioruntime._core.watchdog import Watchdog

from .. import meter
from ..workload import Workload
from . import ours

totals = {"checks": 0.0, "thread_cpu": 0.0}
log_stall = Watchdog._log_stall


def counted(watchdog: Watchdog) -> None:
    """Stand in for a method that the watchdog's thread calls once at each check."""
    log_stall(watchdog)
    totals.update(checks=totals["checks"] + 1, thread_cpu=time.thread_time())


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, lambda *_: meter.report(**totals))
    with mock.patch.object(Watchdog, "_log_stall", counted):
        trio.run(ours.main, Workload.from_command_line())
