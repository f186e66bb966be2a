"""Fetches and decodes the payloads that are stored in S3, just before their handler begins.

The fetch runs in the handler's task, and not in the convert stage. A message that waits in the
backlog therefore holds only its pointer, and a FIFO group is fetched in the order in which it runs.
"""

from collections.abc import Sequence

import trio

from ... import Outcome, Stage
from ...aws import AwsError
from ...s3 import S3Payloads
from ...s3._transfer import PayloadRefused, fetch
from .._handlers.decoders import DecodeError
from .._handlers.envelopes import NothingToHandle, is_pointer_like
from .._handlers.routes import Route, Router
from .._message import RELEASE
from .context import ConsumerContext
from .failures import excerpt_of
from .leases import Lease, LeaseTable
from .payload import Payload


class PayloadLoader:
    """Does the convert stage's job for the messages that it passed on with only a pointer."""

    def __init__(
        self,
        context: ConsumerContext,
        payloads: S3Payloads,
        routing: Route | Router,
        leases: LeaseTable,
        stopping: trio.Event,
    ) -> None:
        self._context = context
        self._payloads = payloads
        self._routing = routing
        self._leases = leases
        self._stopping = stopping

    async def load(self, batch: Sequence[Lease]) -> None:
        """Fetch the payloads of *batch* side by side.

        Afterwards each of those leases has a body, an error or a verdict, unless the stop has
        begun. The stop releases a lease whose payload is still pending.
        """
        async with trio.open_nursery() as nursery:
            for lease in batch:
                if lease.payload is not None:
                    name = f"{self._context.name} fetch"
                    nursery.start_soon(self._load_one, lease, lease.payload, name=name)

    def stop(self) -> None:
        """Cancel every fetch. Call this once `stopping` is set, after which none begins."""
        for lease in self._leases:
            if lease.payload is not None:
                lease.payload.fetch_scope.cancel()

    async def _load_one(self, lease: Lease, payload: Payload) -> None:
        began = self._context.now()
        if lease.expires_at <= began:
            # The lease ran out while it waited, so another consumer may have the message by now.
            self._leases.decide(lease, RELEASE)
        if lease.verdict is not None or self._stopping.is_set():
            return
        outcome = Outcome.CANCELLED  # It stays so unless the fetch returns or fails.
        try:
            # Only the stop and `LeaseTable.release_waiting` cancel this scope.
            with payload.fetch_scope:
                outcome = self._decode(lease, payload, await self._fetch_text(payload))
        except (AwsError, DecodeError) as error:
            payload.failed()
            # Without a traceback, the error is logged as one line.
            lease.failed_to_convert(None, error.with_traceback(None))
            outcome = error.outcome if isinstance(error, AwsError) else Outcome.FAILURE
        finally:
            self._context.observe(Stage.CONVERT, outcome, seconds=self._context.now() - began)

    async def _fetch_text(self, payload: Payload) -> str:
        try:
            text = (await fetch(self._context.aws, self._payloads, payload.pointer)).decode()
        except PayloadRefused as error:
            problem = str(error)
        except UnicodeDecodeError:
            problem = f"the payload at {payload.pointer} is not UTF-8"
        else:
            if not is_pointer_like(text):
                return text
            problem = f"the payload at {payload.pointer} is another pointer, which is not followed"
        # Raising outside `except` keeps the first error, which holds the payload, out of the chain.
        raise DecodeError(problem)

    def _decode(self, lease: Lease, payload: Payload, text: str) -> Outcome:
        payload.fetched(excerpt_of(text))
        try:
            # `lease.received` keeps the pointer, because a dead letter is copied from it.
            whole = payload.inlined(text, lease.received)
            route = self._routing.select(whole)
            lease.converted(route, route.decode(whole.body, whole))
        except Exception as error:
            lease.failed_to_convert(None, error)
            # AWS's test events are not decoding failures.
            if not isinstance(error, NothingToHandle):
                return Outcome.FAILURE
        return Outcome.SUCCESS
