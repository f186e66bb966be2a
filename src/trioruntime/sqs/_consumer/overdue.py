"""The warning about a message that has been held for unusually long."""

import trio

from ...lowlevel import get_logger
from .context import ConsumerContext
from .lease_states import HandlerState
from .leases import LeaseTable

logger = get_logger("trioruntime")

# How often the table is scanned for an overdue handler in each period of `warn_after`.
SCANS_PER_WARNING = 4


async def warn_of_overdue(context: ConsumerContext, leases: LeaseTable, after: float) -> None:
    """Log the oldest running message once it is *after* seconds old, and as its age doubles."""
    last_warned = None
    age_at_warning = 0.0
    while True:
        await trio.sleep(after / SCANS_PER_WARNING)
        oldest = _oldest_running(leases)
        if oldest is None:
            continue
        received_at, message_id = oldest
        age = context.now() - received_at
        threshold = 2 * age_at_warning if oldest == last_warned else after
        if age >= threshold:
            last_warned = oldest
            age_at_warning = age
            text = "%s has held message %s for %.0f s, and its handler is still running"
            logger.warning(text, context.name, message_id, age)


def _oldest_running(leases: LeaseTable) -> tuple[float, str] | None:
    """Return its time of arrival and its ID. The lease itself would keep the body in memory."""
    undecided = (lease for lease in leases if lease.verdict is None)
    running = (lease for lease in undecided if lease.handler_state is HandlerState.RUNNING)
    oldest = min(running, key=lambda lease: lease.received_at, default=None)
    return None if oldest is None else (oldest.received_at, oldest.received.first_id)
