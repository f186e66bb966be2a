"""The job that every worker of the chaos benchmark does. It needs only the standard library."""

import os

QUEUE = "jobs"
CONCURRENCY = 10
HANDLER_TIME = 0.1
JOURNAL = "CHAOS_JOURNAL"


def say_ready() -> None:
    print("ready", flush=True)


def record(number: int) -> None:
    """Note that *number* is finished, in one appending write, which a SIGKILL cannot split."""
    with open(os.environ[JOURNAL], "ab", buffering=0) as journal:
        journal.write(b"%d\n" % number)
