"""The publisher: checks each message, and waits for the outbox to deliver it."""

import copy
import dataclasses
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from .._core.component import ComponentOptions
from .._core.errors import LifecycleError, describe
from .._core.health import Statistics
from .._core.observations import Outcome, Stage
from ..aws import AwsClient, AwsComponent
from ._outbox import Caller, Outbox, Send
from ._outgoing import AttributeValue, InvalidMessage, Outgoing, Rules
from ._queue import Address
from ._trace_context import trace_attributes


class PublishError(Exception):
    """Some messages of a `send_many` failed. The others were sent.

    Attributes:
        results: For each item in order, its message ID or its error.
    """

    def __init__(self, message: str, results: Sequence[str | Exception] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


class Publisher(AwsComponent):
    """Sends to *queue*: a name, URL or ARN. Concurrent sends share batches.

    It can send from its start until its close, so list it before whatever uses it. Sends that it
    has accepted are flushed when it closes.

    Args:
        aws: A client to borrow. Without one, the publisher makes and closes its own.
    """

    backend = "sqs"

    def __init__(
        self, queue: str, *, aws: AwsClient | None = None, **options: Unpack[ComponentOptions]
    ) -> None:
        self._address = Address.parse(type(self).__name__, queue)
        self.default_name = f"{self._address.name}-publisher"
        super().__init__(aws=aws, **options)
        self._outbox: Outbox | None = None

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with self.open_client(region=self._address.region) as aws:
            queue = await self._address.resolve(aws)
            self._rules = Rules.of(self._address.fifo, await queue.attributes_if_allowed())
            self._outbox = Outbox(self.name, queue, self.observe)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._outbox.run, name=f"{self.name} outbox")
                yield
                await self._outbox.close()
                nursery.cancel_scope.cancel()

    async def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, AttributeValue] | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
        delay: float | None = None,
    ) -> str:
        """Send *body* and return the ID that SQS gave it.

        Text goes as it is, bytes as UTF-8, and anything else as JSON. If this call is cancelled
        the message may still arrive.

        Raises:
            InvalidMessage: SQS would refuse the message, so it was not sent.
            AwsError: SQS did refuse it, or didn't answer.
            LifecycleError: The publisher is not open.
        """
        message = Outgoing(body, attributes=attributes, group=group, dedup_id=dedup_id, delay=delay)
        [result] = await self._publish([message])
        if isinstance(result, Exception):
            raise copy.copy(result)  # The senders of a batch share its error, not a traceback.
        return result

    async def send_many(self, items: Iterable[object]) -> list[str]:
        """Send each body or `Outgoing`, and return the IDs in order.

        Once SQS has failed a message of a FIFO group, its later batches are held back.

        Raises:
            PublishError: Some were not sent; its `results` say which.
            LifecycleError: The publisher is not open.
        """
        if isinstance(items, str | bytes | Mapping):
            raise TypeError(f"send_many takes a list of messages, not a {type(items).__name__}")
        results = await self._publish(
            item if isinstance(item, Outgoing) else Outgoing(item) for item in items
        )
        errors = [(at, each) for at, each in enumerate(results) if isinstance(each, Exception)]
        if errors:
            at, first = errors[0]
            counts = f"{len(errors)} of {len(results)} messages were not sent"
            text = f"{self.name}: {counts}; item {at} gave {describe(first)}"
            raise PublishError(text, results) from first
        return [str(each) for each in results]

    def statistics(self) -> Statistics:
        """`buffered_events` counts the sends that SQS has not answered yet."""
        held = len(self._outbox.held) if self._outbox else 0
        return dataclasses.replace(super().statistics(), buffered_events=held)

    async def _publish(self, messages: Iterable[Outgoing]) -> list[str | Exception]:
        outbox, caller = self._outbox, Caller()
        sends: list[Send] = []
        if outbox is None or outbox.closed:
            raise LifecycleError(f"{self.name} is not open; list it before whatever uses it")
        await trio.lowlevel.checkpoint_if_cancelled()
        trace = trace_attributes()
        for position, message in enumerate(messages):
            try:
                entry, size = self._rules.entry(message, trace)
            except InvalidMessage as error:
                self.observe(Stage.SEND, Outcome.FAILURE)
                sends.append(Send({}, 0, None, caller, result=error))
            else:
                group = message.group if self._rules.fifo else None
                sends.append(Send(entry, size, group, caller, position))
                await outbox.put(sends[-1])
        caller.count_down()
        await caller.answered.wait()
        return [send.result for send in sends]
