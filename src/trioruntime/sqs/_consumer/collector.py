"""Keeps Python's garbage collector from scanning the objects of running handlers again and again.

The collector runs whenever the live objects have grown by its first threshold, which is 700 before
Python 3.13. A thousand handlers that begin and end in waves cross that all the time. Their objects
then survive into the oldest generation, which causes full collections that find nothing.
"""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

# About this many objects belong to one message whose handler is waiting in Trio.
OBJECTS_PER_HANDLER = 40

# Garbage in cycles waits longer under a higher threshold, so the threshold has a bound.
MAX_THRESHOLD = 100_000


@contextmanager
def raised_gc_threshold(concurrency: int) -> Iterator[None]:
    """Raise the first threshold to fit *concurrency* handlers, unless it is higher or 0 (off)."""
    before = gc.get_threshold()[0]
    needed = min(concurrency * OBJECTS_PER_HANDLER, MAX_THRESHOLD)
    if not 0 < before < needed:
        yield
        return
    gc.set_threshold(needed)
    try:
        yield
    finally:
        # A value that the program or another consumer has set in the meantime stays.
        if gc.get_threshold()[0] == needed:
            gc.set_threshold(before)
