"""Does for a handler's thread what Django does around a request."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.db import Error, connections


class ThreadConnections:
    """Closes the connections that a thread has kept, when the thread ends and drops this.

    Trio ends a thread that has been idle for some seconds. Django would leave its connections open
    until the garbage collector found them.
    """

    def __init__(self) -> None:
        self.wrappers: set[Any] = set()
        self._pid = os.getpid()

    def __del__(self) -> None:
        # A forked child drops the other threads' objects, and must not end its parent's sessions.
        if os.getpid() == self._pid:
            for wrapper in self.wrappers:
                if wrapper.connection is not None:
                    wrapper.connection.close()


_thread = threading.local()


class Upkeep:
    """Looks after the connections of the threads that run handlers for the database *alias*."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        self._lock = threading.Lock()
        self._idle: weakref.WeakSet[Any] = weakref.WeakSet()

    @contextmanager
    def around_handler(self) -> Iterator[Any]:
        """Give this thread's connection, and discard those that are broken or too old."""
        wrapper = connections[self._alias]
        with self._lock:
            self._idle.discard(wrapper)
        for each in _outside_transactions():
            each.queries_log.clear()
            each.close_if_unusable_or_obsolete()
            # A message must not use up a try on a connection that the server closed long ago.
            if each.connection is not None and not each.health_check_done:
                if each.health_check_enabled:
                    each.close_if_health_check_failed()
                elif not each.is_usable():
                    each.close()
        try:
            yield wrapper
        finally:
            kept = vars(_thread).get("kept") or vars(_thread).setdefault(
                "kept", ThreadConnections()
            )
            for each in _outside_transactions():
                each.close_if_unusable_or_obsolete()
                kept.wrappers.add(each)
            with self._lock:
                self._idle.add(wrapper)

    def close_idle(self) -> None:
        """Close the connections that CONN_MAX_AGE has kept open. This blocks."""
        with self._lock:
            for wrapper in list(self._idle):
                if not wrapper.in_atomic_block:
                    wrapper.inc_thread_sharing()
                    with suppress(Error):
                        wrapper.close()
                    wrapper.dec_thread_sharing()
            self._idle.clear()


def take_live_connection(wrapper: Any) -> None:
    """Go past the connections in Django's pool that the server has closed, if there is a pool."""
    pool = getattr(wrapper, "pool", None)
    if pool is None or wrapper.in_atomic_block or wrapper.settings_dict["CONN_HEALTH_CHECKS"]:
        return
    for _ in range(pool.max_size):
        wrapper.ensure_connection()
        if wrapper.is_usable():
            return
        wrapper.close()


def _outside_transactions() -> list[Any]:
    # A wrapped function may be called inside a test's transaction, or inside another handler's.
    return [each for each in connections.all(initialized_only=True) if not each.in_atomic_block]
