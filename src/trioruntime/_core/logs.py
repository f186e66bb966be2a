"""The runtime's logger, and what keeps a lasting fault from flooding it."""

import logging
from contextvars import ContextVar

logger = logging.getLogger("trioruntime")
current_message_id: ContextVar[str | None] = ContextVar("current_message_id", default=None)


def worth_logging(occurrence: int) -> bool:
    """Pick the 1st, 2nd, 4th, 8th... occurrence of a repeated fault."""
    return occurrence.bit_count() == 1
