"""`LocalAws`: its services, how clients reach them, and how tests inject faults."""

import json
import math
from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import AbstractContextManager, asynccontextmanager
from functools import partial
from types import MappingProxyType
from typing import Any

import httpx
import trio

from .. import LifecycleError
from ..aws._override import EndpointOverride
from ..lowlevel import Validator
from ._access import AccessControl, Denial
from ._account import IN_PROCESS_URL, Account
from ._faults import Fault, Injection
from ._gateway import Call, Gateway, Transport
from ._logs import LogEvent, Logs
from ._metrics import MetricDatum, Metrics
from ._policy import Policy
from ._s3.bucket import LocalBucket
from ._s3.service import S3
from ._server import LOOPBACK, serve_connection, url_of
from ._sns.service import Sns
from ._sns.settings import DEFAULT_SIZE_LIMIT
from ._sns.topic import LocalTopic
from ._sqs.queue import LocalQueue
from ._sqs.queues import QUEUE_NAME
from ._sqs.service import Sqs
from ._sts import Sts

_validator = Validator("LocalAws")


class LocalAws:
    """An in-process SQS, SNS, S3 and CloudWatch on Trio's clock, with AWS's limits and errors.

    It can be made and filled outside Trio, where its time stands still. It is not thread-safe.

    Args:
        auto_create: Make a queue, a topic or a bucket when a client first names it. A later
            call that creates it still decides its settings.
        policy: An IAM policy document. A client's call that it does not allow gets the service's
            own error. The partition, the region and the account of an ARN are not compared. Of
            conditions, only `StringEquals` on `cloudwatch:namespace` and `ForAnyValue:StringEquals`
            on `kms:ResourceAliases` are evaluated. Any other, `NotAction`, `NotResource`,
            `Principal` or a policy variable raises `ConfigError`.

    Attributes:
        polls_outlive_clients: Whether a long poll whose client has gone still takes messages, as
            on SQS it can.
    """

    def __init__(
        self,
        *,
        region: str = "us-east-1",
        auto_create: bool = False,
        policy: Mapping[str, Any] | None = None,
    ) -> None:
        self._account = Account(region=region)
        self.polls_outlive_clients = False
        self._sqs = Sqs(self._account, lambda: self.polls_outlive_clients, auto_create=auto_create)
        self._sns = Sns(self._account, self._sqs.queues, auto_create=auto_create)
        self._s3 = S3(self._account, auto_create=auto_create)
        self._logs = Logs(self._account)
        self._metrics = Metrics(self._account)
        # A service of the JSON protocol is known by the start of its X-Amz-Target header, and one
        # of the query protocol by the version of its API.
        self._gateway = Gateway(
            {
                "AmazonSQS": self._sqs,
                "Logs_20140328": self._logs,
                "GraniteServiceVersion20100801": self._metrics,
                "query API 2010-03-31": self._sns,
                "query API 2011-06-15": Sts(),
                "s3": self._s3,
            },
            AccessControl(self._account, None if policy is None else Policy(policy)),
        )
        self.transport: httpx.AsyncBaseTransport = Transport(self._gateway)

    @property
    def queues(self) -> Mapping[str, LocalQueue]:
        return MappingProxyType(self._sqs.queues.by_name)

    @property
    def topics(self) -> Mapping[str, LocalTopic]:
        return MappingProxyType(self._sns.topics.by_name)

    @property
    def buckets(self) -> Mapping[str, LocalBucket]:
        return MappingProxyType(self._s3.buckets)

    @property
    def calls(self) -> deque[Call]:
        """The latest 10,000 requests, oldest first, also those that failed."""
        return self._gateway.calls

    @property
    def denials(self) -> deque[Denial]:
        """The latest 1,000 times that the policy denied a call, oldest first."""
        return self._gateway.access.denials

    @property
    def latency(self) -> float:
        """The seconds added to each call, half before the operation and half after it."""
        return self._gateway.latency

    @latency.setter
    def latency(self, seconds: float) -> None:
        self._gateway.set_latency(_validator.between("latency", seconds, 0))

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
            "VisibilityTimeout": str(_validator.whole("visibility_timeout", visibility_timeout, 0)),
            "DelaySeconds": str(_validator.whole("delay", delay, 0)),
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

    def create_topic(
        self,
        name: str,
        *,
        content_based_deduplication: bool = False,
        max_message_size: int = DEFAULT_SIZE_LIMIT,
    ) -> LocalTopic:
        """Make a topic, or return the one that has this name and these settings.

        A name that ends in `.fifo` makes a FIFO topic. Raises `ValueError` where SNS would refuse.
        """
        size_limit = _validator.whole("max_message_size", max_message_size, 0)
        attributes = {"MaximumMessageSize": str(size_limit)}
        if name.endswith(".fifo"):
            attributes["FifoTopic"] = "true"
        if content_based_deduplication:
            attributes["ContentBasedDeduplication"] = "true"
        return self._sns.topics.create(name, attributes)

    def delete_topic(self, name: str) -> None:
        """Remove a topic and its subscriptions. Raises `ValueError` if there is none."""
        self._sns.topics.delete(name)

    def create_bucket(self, name: str, *, region: str | None = None) -> LocalBucket:
        """Make a bucket, or return the one that has this name and this region.

        With a *region*, it refuses requests that are signed for another. Raises `ValueError` where
        S3 would refuse.
        """
        return self._s3.create(name, region)

    def delete_bucket(self, name: str) -> None:
        """Remove a bucket and its objects. Raises `ValueError` if there is none."""
        self._s3.delete(name)

    def log_events(self, group: str, stream: str) -> list[LogEvent]:
        """Return the latest 200,000 events of a stream as they arrived; none if it is missing."""
        return list(self._logs.groups.get(group, {}).get(stream, ()))

    def metric_data(self, name: str | None = None) -> list[MetricDatum]:
        """Return the latest 100,000 datums as they arrived, or those of them with this *name*."""
        return [datum for datum in self._metrics.data if name in (None, datum.name)]

    def inject(
        self,
        operation: str,
        fault: Fault,
        *,
        times: int | None = 1,
        queue: LocalQueue | str | None = None,
    ) -> None:
        """Give *fault* to the next calls of *operation*, or of any if that is `"*"`.

        A call gets one fault, the earliest injected. With `times=None` it lasts until cleared.
        With a *queue*, or its name, calls to anything else are not affected.
        """
        services = self._gateway.services.values()
        if operation != "*" and not any(operation in each.operations for each in services):
            _validator.refuse("operation", "'*' or an operation that it serves", operation)
        call_count = math.inf if times is None else _validator.whole("times", times, 1)
        queue_name = queue.name if isinstance(queue, LocalQueue) else queue
        if queue_name is not None:
            if not (isinstance(queue_name, str) and QUEUE_NAME.fullmatch(queue_name)):
                _validator.refuse("queue", "a LocalQueue or a queue's name", queue)
            if operation != "*" and operation not in self._sqs.operations:
                _validator.refuse("operation", "one of SQS if a queue is given", operation)
        _validator.instance("fault", fault, Fault)
        injection = Injection(operation, fault, call_count, queue_name)
        if operation != "*" and not injection.applies_to(operation):
            _validator.refuse("operation", "a batch operation for Fault.entries", operation)
        self._gateway.injections.append(injection)

    def clear_faults(self) -> None:
        """Remove every injected fault. A call that already hangs goes on hanging."""
        self._gateway.injections.clear()

    def standing_in(self, url: str | None = None) -> AbstractContextManager[None]:
        """Serve every `AwsClient` made in this block: in process, or over sockets to *url*."""
        return EndpointOverride(
            region=self._account.region,
            endpoint_url=url or IN_PROCESS_URL,
            transport=None if url else self.transport,
            trio_token=self._account.clock.trio_token,
        ).installed()

    @asynccontextmanager
    async def serving(self, port: int = 0, *, host: str = LOOPBACK) -> AsyncIterator[str]:
        """Listen, by default on loopback, and yield the URL. The exit drops every connection.

        Whoever can reach *host* can use it, since it checks no credentials. An exception from the
        block passes through unchanged.
        """
        port = _validator.whole("port", port, 0, 65_535)
        if self._account.is_serving:
            raise LifecycleError(f"LocalAws is already serving at {self._account.url}")
        listeners = await trio.open_tcp_listeners(port, host=_validator.instance("host", host, str))
        self._account.serving_began(url_of(*listeners[0].socket.getsockname()[:2]))
        failure: BaseException | None = None
        try:
            async with trio.open_nursery() as nursery:
                handler = partial(serve_connection, self._gateway)
                await nursery.start(trio.serve_listeners, handler, listeners)
                try:
                    yield self._account.url
                except trio.Cancelled:
                    raise
                except BaseException as error:
                    # The nursery would wrap this in an exception group, so it is raised after the
                    # nursery has closed.
                    failure = error
                nursery.cancel_scope.cancel()
        finally:
            for listener in listeners:
                listener.socket.close()
            self._account.serving_ended()
            if failure is not None:
                raise failure
