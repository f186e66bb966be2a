"""What `Publisher` and `TopicPublisher` share: an `AwsDestination` that any thread can send to."""

import dataclasses
import os
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import Unpack

import sniffio
import trio

from .. import ComponentOptions, LifecycleError, Need, Statistics
from .._core.portal import PortalCall
from .._core.threads import is_on_event_loop
from ..aws import AwsClient, AwsComponent
from ..lowlevel import Validator, watched
from .calls import TargetAddress
from .destination import AwsDestination, Checked
from .needs import payload_needs, sending_need
from .outgoing import Encoded, Outgoing, SendLimits, as_outgoing, without_wrapper
from .payloads import S3Payloads
from .send_results import Results, id_or_raise, ids_or_raise
from .wire import Entry


class BasePublisher(AwsComponent):
    """Sends to *address* from its start until its close. See `AwsDestination` for the arguments."""

    backend: str

    def __init__(
        self,
        address: TargetAddress,
        limits: SendLimits,
        entry: Callable[[Encoded], Entry],
        *,
        aws: AwsClient | None,
        strict_order: bool,
        **options: Unpack[ComponentOptions],
    ) -> None:
        self.default_name = f"{address.name}-publisher"
        super().__init__(aws=aws, **options)
        if limits.payloads is not None:
            Validator(self).instance("payloads", limits.payloads, S3Payloads)
        self._address = address
        self._payloads = limits.payloads
        self._strict_order = Validator(self).instance("strict_order", strict_order, bool)
        self._destination = AwsDestination(lambda: self.name, address, limits, entry)
        self._trio_token: trio.lowlevel.TrioToken | None = None
        self._pid: int | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        # These are set first, because other threads read them once they see the sender.
        self._trio_token = trio.lowlevel.current_trio_token()
        self._pid = os.getpid()
        # The sender runs in `open` and not in `work`, because other components still send while
        # they drain, and `work` is stopped by then.
        async with (
            self.open_client(region=self._address.region) as aws,
            self._destination.open(
                aws, self.observe, service=self.backend.upper(), strict_order=self._strict_order
            ),
        ):
            yield

    @watched
    async def send_many(self, items: Iterable[object]) -> list[str]:
        """Send each body or `Outgoing`, and return the IDs in order.

        Once a message of a FIFO group has failed at AWS, the later messages of that group fail
        too, so that sending the failed ones again keeps the order.

        Raises:
            PublishError: Some were not sent; its `results` say which, and `failed` returns them.
            LifecycleError: The publisher is not open.
        """
        event_ids: list[str] = []
        checked = self._destination.encode_each(as_outgoing(items), event_ids)
        if self._is_in_own_run():
            results = await self._destination.publish(checked)
        else:
            results = await self._call_from_outside(checked).wait_in_loop()
        return ids_or_raise(self.name, results, event_ids)

    def send_many_sync(self, items: Iterable[object]) -> list[str]:
        """Like `send_many`, for a `def` handler or any other thread. It blocks as `send_sync` does.

        All of *items* are read and encoded in the calling thread before the first is sent.
        """
        self._require_plain_thread("send_many")
        event_ids: list[str] = []
        checked = self._destination.encode_each(as_outgoing(items), event_ids)
        results = self._call_from_outside(checked).wait_in_thread()
        return ids_or_raise(self.name, results, event_ids)

    def describe_needs(self) -> Iterator[Need]:
        yield sending_need(self._address, self._destination.kind, self._client_region)
        yield from payload_needs(self._payloads, writes=True)

    def statistics(self) -> Statistics:
        """`buffered_events` counts the sends that AWS has not answered yet."""
        pending = sender.pending_count if (sender := self._destination.sender) else 0
        return dataclasses.replace(super().statistics(), buffered_events=pending)

    async def _send_one(self, message: Outgoing) -> str:
        message = without_wrapper(message)
        if self._is_in_own_run():
            return await self._destination.send_one(message)
        call = self._call_from_outside(self._destination.encode_each([message], []))
        [result] = await call.wait_in_loop()
        return id_or_raise(result)

    def _send_one_sync(self, message: Outgoing) -> str:
        self._require_plain_thread("send")
        call = self._call_from_outside(
            self._destination.encode_each([without_wrapper(message)], [])
        )
        [result] = call.wait_in_thread()
        return id_or_raise(result)

    def _is_in_own_run(self) -> bool:
        """Say whether the caller is a task of the Trio run that opened this publisher."""
        return (
            sniffio.current_async_library() == "trio"
            and trio.lowlevel.current_trio_token() is self._trio_token
        )

    def _require_plain_thread(self, method: str) -> None:
        # A child of Trio's thread may seem to be on its loop, so the fork is named first.
        self._require_own_process()
        if is_on_event_loop():
            raise RuntimeError(
                f"{self.name}: {method}_sync() would block this thread's event loop; "
                f"in async code, await {method}()"
            )

    def _require_own_process(self) -> None:
        """Refuse a forked child, which has no Trio thread to send for it."""
        if self._pid not in (None, os.getpid()):
            raise LifecycleError(
                f"{self.name} cannot send from a process made by a fork; send from the parent, "
                "or open a new publisher in the child"
            )

    def _call_from_outside(self, messages: Iterator[Checked]) -> PortalCall[Results]:
        """Return the call that sends *messages* for a thread or another event loop.

        They are all read, and so encoded, here. The trace context is then the caller's, and the
        caller's objects, such as a query that runs when it is iterated, stay off Trio's thread.
        """
        self._require_own_process()
        self._destination.require_sender()
        assert self._trio_token is not None, "`open` sets the token before the sender"
        # The task is in no nursery of the publisher's. The close would cancel it there before it
        # had handed over the results of the final flush.
        publish = partial(self._destination.publish, list(messages))
        closed_text = f"{self.name} has closed, and Trio has ended"
        return PortalCall(self._trio_token, publish, closed_text, name=f"{self.name} send")
