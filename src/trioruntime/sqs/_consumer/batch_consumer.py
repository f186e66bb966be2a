"""The consumer whose handler takes many messages at once."""

from collections.abc import Callable, Sequence
from typing import Any, Unpack

import trio

from ... import Capacity, Component, ComponentOptions
from ...aws import AwsClient
from ...s3 import S3Payloads
from .._dead_letters import DeadLetter
from .._handlers.routes import Handler, Middleware
from .consumer import Consumer
from .invoke_batch import BatchInvoker
from .options import DEFAULT_CONCURRENCY, OnInterrupt, OnLeaseLost, Retry


class BatchConsumer(Consumer):
    """Calls *handler* with a `list[Message[T]]`, or a `list[T]`. It takes `Consumer`'s options.

    Each message can be given its own verdict. Returning acknowledges the rest, and raising fails
    the rest. *concurrency* counts batches, and *middleware* gets the list.

    Args:
        batch_size: The most messages in a batch. It may be over SQS's 10.
        batch_wait: The seconds that a message may wait for its batch to fill.
    """

    _invoker_type = BatchInvoker

    def __init__(
        self,
        queue: str,
        handler: Handler,
        *,
        batch_size: int = 10,
        batch_wait: float = 1.0,
        aws: AwsClient | None = None,
        concurrency: int = DEFAULT_CONCURRENCY,
        prefetch: int = 0,
        wait_time: int = 5,
        finish_polls: bool = True,
        visibility_timeout: int | None = None,
        heartbeat: bool = True,
        on_lease_lost: OnLeaseLost | str = OnLeaseLost.CANCEL,
        handler_timeout: float | None = None,
        limiter: trio.CapacityLimiter | None = None,
        retry: Retry = None,
        on_interrupt: OnInterrupt | str = OnInterrupt.RELEASE,
        dead_letter: DeadLetter | None = None,
        decode: Callable[[str], Any] | None = None,
        payloads: S3Payloads | None = None,
        middleware: Sequence[Middleware] = (),
        rate_limit: float | None = None,
        warn_after: float | None = 900,
        requires: Sequence[Component] = (),
        capacity: Capacity | None = None,
        priority: int = 0,
        weight: float = 1,
        stop_when_idle: float | None = None,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(
            queue,
            handler,
            aws=aws,
            concurrency=concurrency,
            prefetch=prefetch,
            wait_time=wait_time,
            finish_polls=finish_polls,
            visibility_timeout=visibility_timeout,
            heartbeat=heartbeat,
            on_lease_lost=on_lease_lost,
            handler_timeout=handler_timeout,
            limiter=limiter,
            retry=retry,
            on_interrupt=on_interrupt,
            dead_letter=dead_letter,
            decode=decode,
            middleware=middleware,
            payloads=payloads,
            rate_limit=rate_limit,
            warn_after=warn_after,
            capacity=capacity,
            priority=priority,
            weight=weight,
            stop_when_idle=stop_when_idle,
            requires=requires,
            **options,
        )
        self._options.set_batching(self._validator, batch_size, batch_wait)
