"""The warning about a handler that has held its message for unusually long."""

import trio

from .._core.logs import logger
from ._leases import Phase
from ._pipeline import Pipeline

ROUNDS = 4


async def warn_of_overdue(pipeline: Pipeline, after: float) -> None:
    """Name the oldest running message once it is *after* seconds old, and as its age doubles."""
    warned_of, warned_at = None, 0.0
    while True:
        await trio.sleep(after / ROUNDS)
        undecided = (lease for lease in pipeline.leases if lease.verdict is None)
        running = (lease for lease in undecided if lease.phase is Phase.RUNNING)
        if oldest := min(running, key=lambda lease: lease.received_at, default=None):
            age = pipeline.now() - oldest.received_at
            if age >= (2 * warned_at if oldest is warned_of else after):
                warned_of, warned_at = oldest, age
                text = "%s has held message %s for %.0f s, and its handler is still running"
                logger.warning(text, pipeline.name, oldest.received.message_id, age)
