"""The ticks of a cron expression. There is no I/O here, and every time is in UTC.

Python compares two times of one zone by their wall clocks, so it finds the two 02:30s of an autumn
night equal. That is why a tick leaves its zone as soon as cronsim has given it.
"""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ..lowlevel import Validator


class Cron:
    """*expression*, read on the clocks of *timezone*. Raises `ConfigError` if either is bad."""

    def __init__(self, expression: str, timezone: str, validator: Validator) -> None:
        self._expression = validator.instance("cron", expression, str)
        try:
            self.zone = ZoneInfo(validator.instance("timezone", timezone, str))
        except (ZoneInfoNotFoundError, ValueError, OSError):
            validator.refuse("timezone", "an IANA name such as 'Europe/Berlin'", timezone)
        try:
            first = self.next_after(datetime.now(UTC))
        except CronSimError as error:
            allowed = f"a cron expression such as '0 9 * * MON' ({str(error).lower()})"
            validator.refuse("cron", allowed, expression)
        if first is None:
            validator.refuse("cron", "an expression that some date matches", expression)

    def next_after(self, time: datetime) -> datetime | None:
        """Return the first tick after *time*, or `None` if there is none in 50 years."""
        return next(self.ticks_after(time), None)

    def ticks_after(self, time: datetime) -> Iterator[datetime]:
        """Yield each tick after *time* once, in order."""
        for local in CronSim(self._expression, time.astimezone(self.zone)):
            # When it starts inside a repeated hour, cronsim can give a tick that has passed.
            if (tick := local.astimezone(UTC)) > time:
                time = tick
                yield tick

    def latest(self, count: int, *, after: datetime, until: datetime) -> list[datetime]:
        """Return the last *count* ticks that are after *after* and not after *until*, in order."""
        # cronsim can miss a tick of a repeated hour when it runs backwards. Running forwards from
        # *after* could visit millions of ticks, so the search begins near *until* and widens.
        span = timedelta(seconds=count)
        while True:
            start = max(after, until - span)
            ticks = takewhile(lambda tick: tick <= until, self.ticks_after(start))
            found = deque(ticks, maxlen=count)
            if len(found) == count or start == after:
                return list(found)
            span *= 2
