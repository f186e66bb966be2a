"""The ticks of a cron expression. There is no I/O here, and every time is in UTC.

cronsim finds the times on the wall that match, and is given no zone, because its own rules lose
ticks when the clocks change. Python compares two times of one zone by their wall clocks, so it
finds the two 02:30s of an autumn night equal. That is why each time is put in UTC at once.
"""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from itertools import takewhile
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from cronsim import CronSim, CronSimError

from ..lowlevel import Validator


class Cron:
    """*expression*, read on the clocks of *timezone*. Raises `ConfigError` if either is bad.

    Attributes:
        text: The six fields and the zone. It is stored, so its form must never change.
    """

    def __init__(self, expression: str, timezone: str, validator: Validator) -> None:
        self._expression = validator.instance("cron", expression, str)
        try:
            self.zone = ZoneInfo(validator.instance("timezone", timezone, str))
        except (ZoneInfoNotFoundError, ValueError, OSError):
            validator.refuse("timezone", "an IANA name such as 'Europe/Berlin'", timezone)
        fields = expression.upper().split()
        if len(fields) == 5:
            fields.insert(0, "0")
        self.text = " ".join([*fields, timezone])
        # As in Debian's cron, a fixed time of day has one tick even if it is skipped or repeated.
        self._is_fixed_time = not any(field.startswith("*") for field in fields[:3])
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
        for tick in self._ticks_from_about(time):
            if tick > time:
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

    def _ticks_from_about(self, time: datetime) -> Iterator[datetime]:
        """Yield the ticks in order, from *time* or a little earlier. Some may come twice."""
        wall = time.astimezone(self.zone).replace(tzinfo=None)
        # During the first pass of a repeated hour, earlier times on the wall are still to come.
        start = wall - (self._in_utc(wall, fold=1) - time)
        repeats: deque[datetime] = deque()
        for wall in CronSim(self._expression, start):
            first, second = self._in_utc(wall, fold=0), self._in_utc(wall, fold=1)
            # For a time that the clocks skip, Python gives the two in reverse.
            if first > second:
                if not self._is_fixed_time:
                    continue
                first = second = self._end_of_gap(wall)
            while repeats and repeats[0] < first:
                yield repeats.popleft()
            yield first
            if second > first and not self._is_fixed_time:
                repeats.append(second)
        yield from repeats

    def _end_of_gap(self, wall: datetime) -> datetime:
        wall = wall.replace(second=0)
        while self._in_utc(wall, fold=0) > self._in_utc(wall, fold=1):
            wall += timedelta(minutes=1)
        return self._in_utc(wall, fold=0)

    def _in_utc(self, wall: datetime, *, fold: int) -> datetime:
        return wall.replace(tzinfo=self.zone, fold=fold).astimezone(UTC)
