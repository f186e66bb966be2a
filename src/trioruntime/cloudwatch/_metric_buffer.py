"""Samples in memory, as values with counts, and PutMetricData's rules for a batch."""

import itertools
from dataclasses import dataclass
from typing import Any

from ._buffer import Batch, Buffer
from ._series import Series

# PutMetricData's limits on the datums in one call, and on the distinct values in one datum.
MAX_BATCH_DATUMS = 1000
MAX_DATUM_VALUES = 150

# The bytes that the datums of one call may take. AWS limits the request to "1 MB", and the
# remainder is left for the namespace and the punctuation.
MAX_BATCH_BYTES = 990_000

# The JSON bytes that are reserved for a datum's timestamp, keys and punctuation.
DATUM_BYTES = 64

# The JSON bytes that are reserved for one value: the longest float, and its count.
VALUE_BYTES = 40

# With this many distinct values, the buffer has enough to fill a call.
FULL_BATCH_VALUES = MAX_BATCH_BYTES // VALUE_BYTES

# The distinct values that the buffer holds across all series. This bounds its memory.
MAX_BUFFERED_VALUES = 200_000

# How many samples had each value.
Counts = dict[float, int]


@dataclass(frozen=True)
class Datum:
    """Samples of one series in one minute."""

    series: Series
    minute: int  # The start of the minute, in seconds since the epoch.
    counts: Counts

    def to_wire(self) -> dict[str, Any]:
        return {
            **self.series.fields,
            "Timestamp": self.minute,
            "Values": list(self.counts),
            "Counts": list(self.counts.values()),
        }


class MetricBuffer(Buffer[Datum]):
    """Holds up to *max_series* series and `MAX_BUFFERED_VALUES` distinct values.

    A new sample that would exceed either limit is dropped.
    """

    def __init__(self, max_series: int) -> None:
        super().__init__()
        self._max_series = max_series
        # The counts by series and then by minute, each in the order of its first sample.
        # Invariant: none of the inner dictionaries is empty.
        self._series: dict[Series, dict[int, Counts]] = {}
        # Invariant: this is the total length of all the `Counts` in `_series`.
        self._distinct_values = 0

    def add(self, series: Series, minute: int, value: float, count: int = 1) -> bool:
        """Take *count* samples or count them as dropped, and return whether a batch is full."""
        with self.lock:
            # A value that is already there takes no more memory, so it is always accepted.
            is_new_value = value not in self._series.get(series, {}).get(minute, ())
            if self.closed or (is_new_value and not self._has_room_for_value(series)):
                self.dropped += count
                return False
            counts = self._series.setdefault(series, {}).setdefault(minute, {})
            counts[value] = counts.get(value, 0) + count
            if is_new_value:
                self._distinct_values += 1
            self.buffered += count
            return self.has_full_batch()

    def entries(self) -> int:
        return len(self._series)

    def has_full_batch(self) -> bool:
        return self._distinct_values >= FULL_BATCH_VALUES or len(self._series) >= MAX_BATCH_DATUMS

    def _has_room_for_value(self, series: Series) -> bool:
        series_fits = series in self._series or len(self._series) < self._max_series
        return series_fits and self._distinct_values < MAX_BUFFERED_VALUES

    def _take(self, max_items: int) -> Batch[Datum]:
        datums: list[Datum] = []
        bytes_left = MAX_BATCH_BYTES
        entries_before = self.entries()
        while self._series and len(datums) < min(max_items, MAX_BATCH_DATUMS):
            oldest_series = next(iter(self._series))
            bytes_left -= DATUM_BYTES + oldest_series.size
            # A datum is taken only if the largest one would fit, so none has to be put back.
            if bytes_left < MAX_DATUM_VALUES * VALUE_BYTES:
                break
            datum = self._take_datum(oldest_series)
            datums.append(datum)
            bytes_left -= len(datum.counts) * VALUE_BYTES
        events = sum(sum(datum.counts.values()) for datum in datums)
        self.buffered -= events
        return Batch(datums, events=events, entries=entries_before - self.entries())

    def _take_datum(self, series: Series) -> Datum:
        """Remove as many values as one datum may hold from the oldest minute of *series*."""
        minutes = self._series[series]
        minute, counts = next(iter(minutes.items()))
        values = list(itertools.islice(counts, MAX_DATUM_VALUES))
        taken = {value: counts.pop(value) for value in values}
        self._distinct_values -= len(taken)
        if not counts:
            del minutes[minute]
        if not minutes:
            del self._series[series]
        return Datum(series, minute, taken)

    def _put_back(self, batch: Batch[Datum]) -> None:
        for datum in batch.items:
            for value, count in datum.counts.items():
                self.add(datum.series, datum.minute, value, count)
        # The batch's series return to the front, so that a flush in progress still covers them.
        returned = (datum.series for datum in batch.items if datum.series in self._series)
        self._series = {series: self._series[series] for series in returned} | self._series
