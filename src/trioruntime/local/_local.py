"""`LocalAws`: the services, and the ways to reach and disturb them."""

import json
import math
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from types import MappingProxyType

import httpx
import trio

from .._core.errors import LifecycleError
from .._core.settings import Settings
from ..aws._stand_in import StandIn
from ._account import IN_PROCESS_URL, Account
from ._faults import Fault, Injection
from ._gateway import Call, Gateway, Transport
from ._logs import LogEvent, Logs
from ._metrics import MetricDatum, Metrics
from ._server import serve_connection
from ._sqs.queue import LocalQueue
from ._sqs.service import Sqs

_settings = Settings("LocalAws")


class LocalAws:
    """An in-process SQS and CloudWatch on Trio's clock, with AWS's limits and errors.

    It can be made and filled outside Trio, where its time stands still. It is not thread-safe.

    Args:
        auto_create: Make a queue when a client first looks it up.
    """

    def __init__(self, *, region: str = "us-east-1", auto_create: bool = False) -> None:
        self._account = Account(region=region)
        self._sqs = Sqs(self._account, auto_create=auto_create)
        self._logs, self._metrics = Logs(self._account), Metrics(self._account)
        self._gateway = Gateway(
            {
                "AmazonSQS": self._sqs,
                "Logs_20140328": self._logs,
                "GraniteServiceVersion20100801": self._metrics,
            }
        )
        self.transport: httpx.AsyncBaseTransport = Transport(self._gateway)

    @property
    def queues(self) -> Mapping[str, LocalQueue]:
        return MappingProxyType(self._sqs.queues.by_name)

    @property
    def calls(self) -> deque[Call]:
        """The latest 10,000 requests, oldest first, also those that failed."""
        return self._gateway.calls

    @property
    def latency(self) -> float:
        """The seconds added to each call, half before the operation and half after it."""
        return self._gateway.latency

    @latency.setter
    def latency(self, seconds: float) -> None:
        self._gateway.latency = _settings.between("latency", seconds, 0)

    @property
    def polls_outlive_clients(self) -> bool:
        """Whether a long poll whose client has gone still takes messages, as on SQS it can."""
        return self._sqs.polls_outlive_clients

    @polls_outlive_clients.setter
    def polls_outlive_clients(self, outlive: bool) -> None:
        self._sqs.polls_outlive_clients = outlive

    def create_queue(
        self,
        name: str,
        *,
        visibility_timeout: int = 30,
        delay: int = 0,
        content_based_deduplication: bool = False,
        dead_letter_queue: LocalQueue | str | None = None,
        max_receives: int = 5,
    ) -> LocalQueue:
        """Make a queue, or return the one that has this name and these settings.

        A name that ends in `.fifo` makes a FIFO queue. Raises `ValueError` where SQS would refuse.
        """
        attributes = {
            "VisibilityTimeout": str(_settings.whole("visibility_timeout", visibility_timeout, 0)),
            "DelaySeconds": str(_settings.whole("delay", delay, 0)),
        }
        if name.endswith(".fifo"):
            attributes["FifoQueue"] = "true"
        if content_based_deduplication:
            attributes["ContentBasedDeduplication"] = "true"
        if isinstance(dead_letter_queue, str):
            dead_letter_queue = self._sqs.queues.find(dead_letter_queue)
        if dead_letter_queue is not None:
            policy = {"deadLetterTargetArn": dead_letter_queue.arn, "maxReceiveCount": max_receives}
            attributes["RedrivePolicy"] = json.dumps(policy)
        return self._sqs.queues.create(name, attributes)

    def delete_queue(self, name: str) -> None:
        """Remove a queue and end its long polls. Raises `ValueError` if there is none."""
        self._sqs.queues.delete(name)

    def log_events(self, group: str, stream: str) -> list[LogEvent]:
        """Return the latest 200,000 events of a stream as they arrived; none if it is missing."""
        return list(self._logs.groups.get(group, {}).get(stream, ()))

    def metric_data(self, name: str | None = None) -> list[MetricDatum]:
        """Return the latest 100,000 datums as they arrived, or those of them with this *name*."""
        return [datum for datum in self._metrics.data if name in (None, datum.name)]

    def inject(self, operation: str, fault: Fault, *, times: int | None = 1) -> None:
        """Give *fault* to the next calls of *operation*, or of any if that is `"*"`.

        A call gets one fault, the earliest injected. With `times=None` it lasts until cleared.
        """
        services = self._gateway.services.values()
        if operation != "*" and not any(operation in each.operations for each in services):
            _settings.refuse("operation", "'*' or an operation that it serves", operation)
        turns = math.inf if times is None else _settings.whole("times", times, 1)
        injection = Injection(operation, _settings.instance("fault", fault, Fault), turns)
        if operation != "*" and not injection.applies_to(operation):
            _settings.refuse("operation", "a batch operation for Fault.entries", operation)
        self._gateway.plan.append(injection)

    def clear_faults(self) -> None:
        """Spare the calls to come. One that already hangs goes on hanging."""
        self._gateway.plan.clear()

    def standing_in(self, url: str | None = None) -> AbstractContextManager[None]:
        """Serve every `AwsClient` made in this block: in process, or over sockets to *url*."""
        return StandIn(
            region=self._account.region,
            endpoint_url=url or IN_PROCESS_URL,
            transport=None if url else self.transport,
        ).installed()

    @asynccontextmanager
    async def serving(self, port: int = 0) -> AsyncIterator[str]:
        """Listen on loopback, and yield the URL. Leaving the block drops every connection.

        An exception from the block passes through unchanged.
        """
        port = _settings.whole("port", port, 0, 65_535)
        if self._account.url != IN_PROCESS_URL:
            raise LifecycleError(f"LocalAws is already serving at {self._account.url}")
        [listener] = await trio.open_tcp_listeners(port, host="127.0.0.1")
        self._account.url = f"http://127.0.0.1:{listener.socket.getsockname()[1]}"
        failure: BaseException | None = None
        try:
            async with trio.open_nursery() as nursery:
                handler = partial(serve_connection, self._gateway)
                await nursery.start(trio.serve_listeners, handler, [listener])
                try:
                    yield self._account.url
                except trio.Cancelled:
                    raise
                except BaseException as error:  # Raised below, so that it is not put in a group.
                    failure = error
                nursery.cancel_scope.cancel()
        finally:
            listener.socket.close()
            self._account.url = IN_PROCESS_URL
            if failure is not None:
                raise failure
