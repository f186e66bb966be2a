"""What every logging contender is asked to do."""

import logging
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import msgspec

from . import meter

GROUP = "benchmark"
STREAM = "orders"
LINE_SIZE = 120
TEMPLATE = "Order %09d was accepted: ".ljust(LINE_SIZE - 5, "x")  # The number adds five bytes.
BURST = 1_000
FLUSH_EVERY = 50_000  # Under half of what trioruntime's default buffer holds.


@dataclass(frozen=True, kw_only=True)
class LogWorkload:
    lines: int
    outage: str | None = None

    @classmethod
    def from_command_line(cls) -> Self:
        return msgspec.json.decode(sys.argv[1], type=cls)

    def to_argument(self) -> str:
        return msgspec.json.encode(self).decode()

    def bursts(self, handler: logging.Handler) -> Iterator[bool]:
        """Log distinct lines to *handler*, and after each burst yield whether a flush is due."""
        logger = logging.getLogger("orders")
        logger.setLevel(logging.INFO)
        logger.addHandler(handler)
        meter.ready()
        for start in range(0, self.lines, BURST):
            end = min(start + BURST, self.lines)
            for number in range(start, end):
                logger.info(TEMPLATE, number)
            pause = end % FLUSH_EVERY == 0 or end == self.lines
            yield pause and not self.outage
            if pause:
                meter.report(done=False)  # A long run must not look like a stalled one.
