"""The job that every worker of the chaos benchmark does. It needs only the standard library."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

QUEUE = "jobs"
CONCURRENCY = 10
HANDLER_TIME = 1.0
JOURNAL = "CHAOS_JOURNAL"


def say_ready() -> None:
    os.write(1, b"ready\n")  # Celery and Dramatiq replace `sys.stdout`.


@contextmanager
def recorded(number: int) -> Iterator[None]:
    """Note that the job *number* has begun and then, unless it is cut short, that it is done."""
    _note("begun", number)
    yield
    _note("done", number)


def _note(what: str, number: int) -> None:
    # One appending write, which a SIGKILL cannot split.
    with open(os.environ[JOURNAL], "ab", buffering=0) as journal:
        journal.write(f"{what} {number}\n".encode())
