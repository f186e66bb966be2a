"""What all services share: the address, the time and the source of ids."""

import itertools
import logging
import time
import uuid
from dataclasses import dataclass, field

import trio

ACCOUNT_ID = "000000000000"
IN_PROCESS_URL = "http://local-aws.invalid"
SLACK = 1e-6  # Rounding, on the way to Trio's time and back, must not make a deadline unreachable.


class Clock:
    """Counts Trio's seconds from its first reading, and stands still outside Trio."""

    def __init__(self) -> None:
        self._created = time.time()
        self._source: trio.abc.Clock | None = None
        self._origin = 0.0
        self._now = 0.0

    def now(self) -> float:
        if trio.lowlevel.in_trio_run():
            source = trio.lowlevel.current_clock()
            if source is not self._source:  # Each run of Trio has an origin of its own.
                self._source, self._origin = source, source.current_time() - self._now
            self._now = source.current_time() - self._origin
        return self._now

    def in_trio(self, moment: float) -> float:
        return self._origin + moment

    def in_epoch(self, moment: float) -> float:
        return self._created + moment


@dataclass(kw_only=True)
class Account:
    region: str
    url: str = IN_PROCESS_URL
    clock: Clock = field(default_factory=Clock)
    serials: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1))
    last_error: logging.LogRecord | None = None

    def note_record(self, record: logging.LogRecord) -> bool:
        """As a log filter: keep the latest error, to explain a wait that times out."""
        if record.levelno >= logging.ERROR:
            self.last_error = record
        return True

    def new_id(self) -> str:
        return str(uuid.UUID(int=next(self.serials), version=4))
