"""Tells when so many handlers compute in Python that one more would only delay Trio's thread.

Trio's thread gives up the GIL at each system call, and then waits for about one switch interval for
each thread that computes. Python does not say who holds the GIL, so two measurements stand in for
that. A thread's CPU clock shows that it computes and does not block. A wait for the GIL shows that
the computing is done in Python, and not in C code that has released the GIL.

Only Linux offers both. On other systems the GIL is never found to be crowded.
"""

import math
import sys
import threading
import time

# The threads that may compute at once. More would not finish any sooner.
MAX_COMPUTING = 3

# A thread counts as computing for this many seconds after it was seen to have had a turn.
COMPUTING_SECONDS = 0.1

# The handlers that compute may be long, or may be waiting for a call that is held back. So when the
# newest of them has run for this many seconds, another may begin. The next one takes twice as long,
# the one after it three times, and so on.
PATIENCE = 1.0

# The GIL is contended if a thread has to wait for it this many times in a row.
SAMPLES = 3
SAMPLE_SLEEP = 0.001

# The threads of all consumers, because they share one GIL.
_threads: "set[MeasuredThread]" = set()


class MeasuredThread:
    """The current thread, which runs handlers for *owner* until `close` is called."""

    __slots__ = ("_clock", "_cpu_time", "_had_turn_at", "_handler_seen_at", "owner")

    def __init__(self, owner: object) -> None:
        self.owner = owner
        self._handler_seen_at: float | None = None
        if sys.platform == "linux":
            self._clock = time.pthread_getcpuclockid(threading.get_ident())
            self._cpu_time = time.thread_time()
            self._had_turn_at = -math.inf
            _threads.add(self)

    def begin_handler(self) -> None:
        # A handler's age counts from when it is first measured, so that no clock is read here.
        self._handler_seen_at = None

    def close(self) -> None:
        _threads.discard(self)

    def computing_for(self, now: float) -> float | None:
        """Return the age of the handler if it is computing. Any thread may call this."""
        try:
            cpu_time = time.clock_gettime(self._clock)
        except OSError:  # The thread has ended.
            return None
        if cpu_time - self._cpu_time >= sys.getswitchinterval() / 2:
            self._cpu_time, self._had_turn_at = cpu_time, now
        if (seen_at := self._handler_seen_at) is None:
            seen_at = self._handler_seen_at = now
        return now - seen_at if now - self._had_turn_at < COMPUTING_SECONDS else None


def is_crowded(owner: object) -> bool:
    """Say whether *owner* should wait before it begins a handler. This blocks while it measures.

    An owner whose own handlers do not compute never has to wait for those of another.
    """
    now = time.monotonic()
    ages = []
    owner_computes = False
    for thread in _threads.copy():
        if (age := thread.computing_for(now)) is not None:
            ages.append(age)
            owner_computes |= thread.owner is owner
    if not (owner_computes and is_too_many(ages)):
        return False
    return all(_has_to_wait_for_gil() for _ in range(SAMPLES))


def is_too_many(ages: list[float]) -> bool:
    """Say whether computing handlers that have run for *ages* seconds leave no room for another."""
    excess = len(ages) + 1 - MAX_COMPUTING
    return excess > 0 and min(ages) < excess * PATIENCE


def _has_to_wait_for_gil() -> bool:
    """Release the GIL, and say whether another thread then kept it for a switch interval.

    The time that this takes cannot tell, because it is also long when the cores are busy. But a
    thread that waits for a core does not block. This one blocks once to sleep, and again only if
    the GIL is taken.
    """
    import resource  # Windows does not have this module.

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw
    began = time.monotonic()
    time.sleep(SAMPLE_SLEEP)
    blocked = resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw - before
    return blocked > 1 and time.monotonic() - began >= sys.getswitchinterval()
