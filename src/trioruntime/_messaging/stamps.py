"""Draws the event IDs that a publisher puts on its messages."""

import itertools
import os
import uuid
from collections.abc import Iterator

from .event_ids import EVENT_ID_ATTRIBUTE
from .wire import Entry

# The bytes that AWS counts for the attribute: its name, its type, and an ID in the form of a UUID.
STAMP_BYTES = len(EVENT_ID_ATTRIBUTE) + len("String") + 36


class EventIds:
    """A source of IDs that any thread may use. Each is a random prefix and a count.

    `uuid4` is many times slower, and gives up the GIL for its system call. A child process draws
    its own prefix, and `random.seed` has no effect on it.
    """

    _prefix: str
    _counts: Iterator[int]

    def __init__(self) -> None:
        self._restart()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._restart)

    def _restart(self) -> None:
        start = uuid.uuid4()
        self._prefix = str(start)[:24]
        # The last field has 48 bits. A random start in its lower half leaves room to count.
        self._counts = itertools.count(start.node >> 1)

    def draw(self) -> str:
        return f"{self._prefix}{next(self._counts):012x}"


new_event_id = EventIds().draw


def remove_stamp(entry: Entry) -> None:
    """Take the event ID out of *entry*, which is for a queue or for a topic."""
    del entry["MessageAttributes"][EVENT_ID_ATTRIBUTE]
    if not entry["MessageAttributes"]:
        del entry["MessageAttributes"]
