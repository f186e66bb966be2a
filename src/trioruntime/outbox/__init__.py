"""A transactional outbox, an inbox and schedules, on PostgreSQL or SQLite."""

from .._core.extras import needing_extra

with needing_extra("postgres", "trioruntime.outbox (for SQLite alone, the 'sqlite' extra will do)"):
    from ._inbox import Inbox
    from ._monitor import OutboxStatistics
    from ._outbox import Outbox
    from ._schedule import Missed, Schedule

__all__ = ["Inbox", "Missed", "Outbox", "OutboxStatistics", "Schedule"]
