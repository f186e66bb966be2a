"""What all services share: the address, the time and the source of ids."""

import itertools
import logging
import secrets
import time
import uuid
from contextlib import suppress
from datetime import UTC, datetime

import trio

ACCOUNT_ID = "000000000000"

# The address while no server is listening. The domain `.invalid` never resolves.
IN_PROCESS_URL = "http://local-aws.invalid"

# An event counts as due this many seconds early. Converting a time to Trio's clock and back rounds
# it, so without this a task could wake at its deadline and find that the event is not due yet.
TIME_TOLERANCE = 1e-6


class Clock:
    """Counts Trio's seconds from its first reading, and stands still outside Trio."""

    def __init__(self) -> None:
        self._epoch_origin = time.time()
        self._trio_clock: trio.abc.Clock | None = None
        self._trio_token: trio.lowlevel.TrioToken | None = None
        # What `_trio_clock` reads when this clock reads zero.
        self._trio_origin = 0.0
        self._now = 0.0

    def now(self) -> float:
        if trio.lowlevel.in_trio_run():
            trio_clock = trio.lowlevel.current_clock()
            if trio_clock is not self._trio_clock:
                # Each run of Trio has a clock with an origin of its own. Choose ours so that this
                # clock continues from its last reading.
                self._trio_clock = trio_clock
                self._trio_token = trio.lowlevel.current_trio_token()
                self._trio_origin = trio_clock.current_time() - self._now
            self._now = trio_clock.current_time() - self._trio_origin
        return self._now

    def trio_token(self) -> trio.lowlevel.TrioToken | None:
        """Return the token of the run that last read this clock, unless that run is over."""
        if token := self._trio_token:
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(lambda: None)
                return token
        return None

    def to_trio_time(self, moment: float) -> float:
        """Convert a time on this clock. `now` must have been called in this run of Trio."""
        return self._trio_origin + moment

    def to_epoch_time(self, moment: float) -> float:
        return self._epoch_origin + moment

    def to_iso_time(self, moment: float) -> str:
        instant = datetime.fromtimestamp(self.to_epoch_time(moment), UTC)
        return instant.isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Account:
    """The one AWS account that a `LocalAws` has."""

    def __init__(self, *, region: str) -> None:
        self.region = region
        self.url = IN_PROCESS_URL
        self.clock = Clock()
        self.last_error: logging.LogRecord | None = None
        self._serials = itertools.count(1)
        # This does not come from `random`, which a test or the user's program may have seeded.
        self._id_prefix = secrets.randbits(80)

    @property
    def is_serving(self) -> bool:
        return self.url != IN_PROCESS_URL

    def serving_began(self, url: str) -> None:
        self.url = url

    def serving_ended(self) -> None:
        self.url = IN_PROCESS_URL

    def remember_error(self, record: logging.LogRecord) -> bool:
        """Keep the latest error, to explain a wait that times out.

        This is a log filter, which lets every record through.
        """
        if record.levelno >= logging.ERROR:
            self.last_error = record
        return True

    def next_serial(self) -> int:
        return next(self._serials)

    def new_id(self) -> str:
        """Return a UUID that no other `LocalAws` gives, as a database may outlive this one.

        Only the start is random. The end is a counter, so ids sort the same way in every run.
        """
        return str(uuid.UUID(int=self._id_prefix << 48 | self.next_serial(), version=4))
