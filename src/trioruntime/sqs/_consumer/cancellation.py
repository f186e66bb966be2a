"""Tells a handler that swallowed its cancellation from one that finished late without meeting it.

Both return normally from a cancelled scope, and Trio has no public way to tell them apart. So this
module uses private names of Trio, which `tests/sqs/test_cancellation.py` checks. It does no
work until a handler is cancelled.
"""

from collections import deque
from typing import Any, NoReturn, cast

import trio

# This code catches `Cancelled` only to report work that was completed all the same: a commit that
# had begun, or a thread that ran to its end. The handler that called it has met no cancellation.
COMPLETING_MODULES = ("trioruntime.db.", "trioruntime._core.threads")

# A handler that catches `Cancelled` in a loop could otherwise make the record grow without end.
MAX_RECORDED = 16


class CancellationRecord:
    """Records each `Cancelled` that is raised inside *scope*, whichever outer scope caused it.

    Trio builds every `Cancelled` from the `_cancel_reason` of a scope, and a scope that has none
    inherits its parent's. This object takes the place of that reason. So it also sees those that
    are raised in a handler's child tasks, and by `trio.from_thread.check_cancelled`.

    An inner scope that was cancelled first has a reason of its own. Its `Cancelled` is not seen,
    but goes on past that scope if *scope* is cancelled meanwhile. To notice that moment, this
    object also takes a place among the tasks that Trio tells of the cancellation.

    *scope* must have been entered, and `close` must be called before it is left.

    Attributes:
        raised: The latest exceptions. Other classes only read it.
    """

    def __init__(self, scope: trio.CancelScope) -> None:
        self.raised: deque[trio.Cancelled] = deque(maxlen=MAX_RECORDED)
        cast(Any, scope)._cancel_reason = self
        self._status = cast(Any, scope)._cancel_status
        self._status._tasks.add(self)

    @property
    def source(self) -> NoReturn:
        """Raise and record the `Cancelled` that Trio is reading this attribute to build."""
        cancelled = trio.Cancelled._create(
            source="explicit", reason="a handler_timeout, a lost lease or the consumer's stop"
        )
        self.raised.append(cancelled)
        try:
            raise cancelled
        finally:
            # The traceback refers to this frame. The cycle would keep the messages in memory.
            del cancelled

    def was_swallowed(self) -> bool:
        """For a handler that has returned, say whether it caught a cancellation on the way."""
        # A thread may append at any time, so the loop runs over a copy.
        return any(not _catcher(each).startswith(COMPLETING_MODULES) for each in self.raised.copy())

    def close(self) -> None:
        """Stop recording. Drop the exceptions, whose tracebacks refer to the handler's messages."""
        self._status._tasks.discard(self)
        self.raised.clear()

    def _attempt_delivery_of_any_pending_cancel(self) -> None:
        """Trio calls this when the scope is cancelled, before it updates the inner scopes."""
        inner = list(self._status._children)
        while inner:
            status = inner.pop()
            if status._scope.shield:
                continue
            if status.effectively_cancelled:
                # Whether its `Cancelled` has been raised is unknown. A repeat is safer than a loss.
                self.raised.append(trio.Cancelled._create(source="explicit"))
                return
            inner.extend(status._children)


def _catcher(error: BaseException) -> str:
    """Return the name of the module that caught *error*, which is where its traceback begins."""
    traceback = error.__traceback__
    return str(traceback.tb_frame.f_globals.get("__name__")) if traceback else ""
