"""Samples in memory, as values with counts, and PutMetricData's rules for a batch."""

import itertools
from dataclasses import dataclass
from typing import Any

from ._buffer import Batch, Buffer
from ._series import Series

MAX_DATUMS = 1000
MAX_VALUES = 150
MAX_BATCH_BYTES = 990_000  # AWS says "1 MB". The rest is for the namespace and the punctuation.
DATUM_BYTES = 64
VALUE_BYTES = 40  # The longest float, and its count.
FULL_AT = MAX_BATCH_BYTES // VALUE_BYTES
MOST_VALUES = 200_000

Counts = dict[float, int]


@dataclass(frozen=True)
class Datum:
    series: Series
    minute: int  # In epoch seconds.
    counts: Counts

    def to_wire(self) -> dict[str, Any]:
        samples = {"Values": list(self.counts), "Counts": list(self.counts.values())}
        return {**self.series.fields, "Timestamp": self.minute, **samples}


class MetricBuffer(Buffer[Datum]):
    """Holds up to *max_series* series and `MOST_VALUES` distinct values. Others are dropped."""

    def __init__(self, max_series: int) -> None:
        super().__init__()
        self._max_series = max_series
        self._series: dict[Series, dict[int, Counts]] = {}
        self._values = 0

    def add(self, series: Series, minute: int, value: float, count: int = 1) -> bool:
        """Take *count* samples or count them as dropped, and return whether a batch is full."""
        with self.lock:
            known = value in self._series.get(series, {}).get(minute, ())
            fits = series in self._series or len(self._series) < self._max_series
            if self.closed or not (known or (fits and self._values < MOST_VALUES)):
                self.dropped += count
                return False
            counts = self._series.setdefault(series, {}).setdefault(minute, {})
            counts[value] = counts.get(value, 0) + count
            self._values += not known
            self.held += count
            return self.has_full_batch()

    def entries(self) -> int:
        return len(self._series)

    def has_full_batch(self) -> bool:
        return self._values >= FULL_AT or len(self._series) >= MAX_DATUMS

    def _take(self) -> Batch[Datum]:
        datums, room, before = list[Datum](), MAX_BATCH_BYTES, self.entries()
        while self._series and len(datums) < MAX_DATUMS:
            series = next(iter(self._series))
            room -= DATUM_BYTES + series.size
            if room < MAX_VALUES * VALUE_BYTES:
                break
            datums.append(self._take_datum(series))
            room -= len(datums[-1].counts) * VALUE_BYTES
        events = sum(sum(datum.counts.values()) for datum in datums)
        self.held -= events
        return Batch(datums, events=events, entries=before - self.entries())

    def _take_datum(self, series: Series) -> Datum:
        minutes = self._series[series]
        minute, counts = next(iter(minutes.items()))
        taken = {value: counts.pop(value) for value in list(itertools.islice(counts, MAX_VALUES))}
        self._values -= len(taken)
        if not counts:
            del minutes[minute]
        if not minutes:
            del self._series[series]
        return Datum(series, minute, taken)

    def _put_back(self, batch: Batch[Datum]) -> None:
        for datum in batch.items:
            for value, count in datum.counts.items():
                self.add(datum.series, datum.minute, value, count)
