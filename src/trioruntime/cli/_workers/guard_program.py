"""The guard's process. It is run by its path and imports little, so that it stays small.

Each line of its input is a worker's process ID and grace period, or the ID alone once that worker
has exited. The input ends when the parent does.
"""

import os
import signal
import sys
import time

# The seconds between looks at the orphans. No process ID is used again within that time.
INTERVAL = 0.1


def main() -> None:
    # A platform may signal every process, and then kill only the parent.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    grace_periods: dict[int, float] = {}
    for line in sys.stdin:
        worker, _, seconds = line.partition(" ")
        if seconds:
            grace_periods[int(worker)] = float(seconds)
        else:
            grace_periods.pop(int(worker), None)
    began = time.monotonic()
    # A stopped worker drains like any other once it is continued.
    orphans = [pid for pid in grace_periods if _send(pid, signal.SIGCONT)]
    while orphans:
        time.sleep(INTERVAL)
        for pid in orphans.copy():
            is_late = time.monotonic() - began >= grace_periods[pid]
            if not _send(pid, signal.SIGKILL if is_late else 0) or is_late:
                orphans.remove(pid)


def _send(pid: int, number: int) -> bool:
    """Return whether the process still exists."""
    try:
        os.kill(pid, number)
    except OSError:
        return False
    return True


if __name__ == "__main__":
    main()
