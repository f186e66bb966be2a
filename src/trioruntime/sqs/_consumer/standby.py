"""The thread that extends leases while Trio's thread is blocked.

It looks at the lease table at intervals, and does no more unless a lease has missed its ordinary
heartbeat and Trio's thread does not answer. It then makes the calls in a `trio.run` of its own.
It logs nothing, because Trio's thread may be blocked inside a log handler, and hold its lock.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import trio

from ..._core.component import lifecycle_of
from ..._messaging.wire import in_batches
from ...aws import AwsError
from ...lowlevel import call_in_trio, current_component
from .._queue import Queue
from .context import ConsumerContext
from .extensions import Report, Sender, due_extensions
from .lease import Lease
from .leases import LeaseTable

CHECKS_PER_VISIBILITY = 12

# Trio's thread begins to extend a lease before only this share of its time is left.
DUE_FRACTION = 1 / 2

# Trio's thread counts as blocked if it takes longer than this many seconds to run a callback. The
# time is short because a call needs many turns of Trio's loop, so a series of short blocks makes
# it time out as one long block does.
ANSWER_TIMEOUT = 0.05

# Code that computes on Trio's thread slows this thread, which must wait for the GIL after each
# system call. So few connections are opened, and a call has at least this many seconds.
MAX_OPEN_CALLS = 8
MIN_CALL_TIMEOUT = 3

# The second attempt has fresh credentials if AWS refused those of the first as expired.
ATTEMPTS = 2

# The most seconds to wait for the thread to end. Its calls are cancelled, so it ends at once.
JOIN_TIMEOUT = 1


def has_real_clock() -> bool:
    """Say whether Trio runs on its default clock, whose class it does not export."""
    return type(trio.lowlevel.current_clock()).__name__ == "SystemClock"


class Standby:
    """Create it in a task of the consumer. The thread passes each report to *on_report*."""

    def __init__(
        self,
        context: ConsumerContext,
        leases: LeaseTable,
        sender: Sender,
        call_timeout: float,
        on_report: Callable[[Report], None],
    ) -> None:
        consumer = current_component()
        assert consumer is not None
        self._lifecycle = lifecycle_of(consumer)
        self._context = context
        self._leases = leases
        self._sender = sender
        self._on_report = on_report
        self._margin = context.visibility * DUE_FRACTION
        timeout = max(call_timeout, MIN_CALL_TIMEOUT)
        self._aws = context.queue.aws.with_options(timeout=timeout, attempts=ATTEMPTS)
        self._answered = threading.Event()
        self._closed = threading.Event()
        # The thread's latest run of Trio, and the scope that cancels its calls.
        self._run: tuple[trio.lowlevel.TrioToken, trio.CancelScope] | None = None

    @contextmanager
    def running(self) -> Iterator[None]:
        """Run the thread during the block, if the clock and the client work in another thread."""
        if not (has_real_clock() and self._aws._can_have_twin):
            yield
            return
        name = f"trioruntime {self._context.name} heartbeat"
        thread = threading.Thread(target=self._watch, name=name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._closed.set()
            self._answered.set()
            if self._run is not None:
                token, scope = self._run
                call_in_trio(token, scope.cancel)
            thread.join(JOIN_TIMEOUT)

    def _watch(self) -> None:
        with suppress(trio.RunFinishedError):
            while not self._closed.wait(self._context.visibility / CHECKS_PER_VISIBILITY):
                if self._due() and not self._trio_answers():
                    trio.run(self._extend_due)

    def _due(self) -> list[Lease]:
        if not self._may_extend():
            return []
        context = self._context
        return due_extensions(
            self._leases, context.now(), visibility=context.visibility, margin=self._margin
        )

    def _may_extend(self) -> bool:
        return not (self._closed.is_set() or self._lifecycle.drain_is_over(self._context.now()))

    def _trio_answers(self) -> bool:
        self._answered.clear()
        # An idempotent call is queued only once, however long the block lasts.
        self._context.token.run_sync_soon(self._answered.set, idempotent=True)
        return self._answered.wait(ANSWER_TIMEOUT)

    async def _extend_due(self) -> None:
        try:
            twin = self._aws._twin("sqs")
        except AwsError as error:
            self._on_report(Report(errors=[error] * len(self._due())))
            return
        if twin is None:
            return
        queue = Queue(self._context.queue.address, self._context.queue.url, twin)
        async with twin, trio.open_nursery() as nursery:
            # This comes before `_due` reads `_closed`, so that a close is never missed.
            self._run = (trio.lowlevel.current_trio_token(), nursery.cancel_scope)
            due = sorted(self._due(), key=lambda lease: lease.expires_at)
            batches = iter(in_batches(due))
            for _ in range(MAX_OPEN_CALLS):
                nursery.start_soon(self._send, queue, batches)

    async def _send(self, queue: Queue, batches: Iterator[list[Lease]]) -> None:
        for batch in batches:
            if not self._may_extend():
                return
            claim = self._sender.claim(batch)
            self._on_report(await self._sender.send(queue, claim, self._margin))
