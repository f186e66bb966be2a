"""Telling a PostgreSQL writer that has turned read-only from a replica that is meant to be."""

from ..lowlevel import get_logger

logger = get_logger("trioruntime")


class WriteAccess:
    """What is known of whether the server takes writes, and whether the program needs it to.

    A read-only server is an outage only if it has been seen to take writes, and has since refused
    one. So a program that only reads is never affected, and neither is a replica.

    Any thread may use this. Each field is a flag that is assigned in one step.
    """

    def __init__(self) -> None:
        self._was_writable = False
        self._refused_a_write = False
        self._needs_writes = False
        self._is_read_only = False

    @property
    def is_lost(self) -> bool:
        """Whether the program needs to write, and the server was read-only when last asked."""
        return self._needs_writes and self._is_read_only

    def record_answer(self, *, read_only: bool) -> None:
        """Note what the server said when it was asked whether it is read-only."""
        self._is_read_only = read_only
        if not read_only:
            self._was_writable = True

    def record_refused_write(self, database_name: str) -> None:
        """Note that a write failed because the server is read-only."""
        self._is_read_only = True
        if self._was_writable:
            self._needs_writes = True
        elif not self._refused_a_write:
            logger.warning(
                "%s refused a write. It has never been seen to take writes, so it counts as a "
                "replica and stays UP. If it must take writes, add "
                "target_session_attrs=read-write to its URL.",
                database_name,
            )
        self._refused_a_write = True
