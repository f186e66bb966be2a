"""Sends the copy that a verdict needs. The original is deleted only if SQS accepts that."""

import math
from collections.abc import Awaitable, Callable

import trio

from ... import Outcome, Stage
from ..._messaging.calls import EntryResult
from ..._messaging.message import DELETE, Action, Verdict
from ..._messaging.wire import MAX_DELAY
from ...aws import AwsError
from ...lowlevel import get_logger
from .._dead_letters import deferred_copy_of, is_denial, marked_copy_of
from .lease import Lease
from .parts import ConsumerParts
from .redaction import reason_for_log
from .tries import Requeue

logger = get_logger("trioruntime")

# How often a copy is attempted, before the original is retried instead.
MAX_ATTEMPTS = 5

Results = list[tuple[Lease, EntryResult]]


class Copier:
    """Makes the copies of up to ten leases at a time, and then gives each its next verdict.

    Args:
        timeout: The seconds that SQS has to answer one call.
        wait_before_retry: Waits after that many failed attempts.
    """

    def __init__(
        self,
        parts: ConsumerParts,
        timeout: float,
        wait_before_retry: Callable[[int], Awaitable[None]],
    ) -> None:
        self._context = parts.context
        self._leases = parts.leases
        self._polls = parts.polls
        self._tries = parts.tries
        self._failures = parts.failures
        self._forwarder = parts.forwarder
        self._timeout = timeout
        self._wait_before_retry = wait_before_retry

    async def forward(self, leases: list[Lease]) -> None:
        """Copy *leases*, which have been rejected, to the dead-letter queue."""
        # Without a forwarder, `verdict_for` never lets a rejection become the verdict.
        assert self._forwarder is not None
        name, target = self._context.name, self._forwarder.address.name
        for lease, result in await self._send(Stage.FORWARD, self._send_dead_letters, leases):
            message_id = lease.received.first_id
            if isinstance(result, AwsError):
                text = "%s could not move message %s to %s, so it stays: %s"
                logger.error(text, name, message_id, target, result)
                self._leases.forwarded(lease, self._failures.retry_verdict(lease, result))
            else:
                text = "%s moved message %s to %s: %s"
                reason = reason_for_log(lease, _reason_of(lease))
                logger.warning(text, name, message_id, target, reason)
                self._leases.forwarded(lease, DELETE)

    async def copy_to_own_queue(self, stage: Stage, leases: list[Lease]) -> None:
        """Replace *leases* by delayed copies, for `defer` or in place of a release."""
        for lease, result in await self._send(stage, self._send_to_own_queue, leases):
            if not isinstance(result, AwsError):
                self._leases.forwarded(lease, DELETE)
                continue
            if stage is Stage.DEFER:
                text = "%s could not defer message %s, so it is retried after the same delay: %s"
            else:
                text = "%s could not copy message %s to its queue, so it uses up a receive: %s"
            if is_denial(result):
                text += " (the role needs sqs:SendMessage on the queue)"
                self._tries.stop_copying()
            logger.error(text, self._context.name, lease.received.first_id, result)
            self._leases.forwarded(lease, Verdict(action=Action.RETRY, delay=lease.retry_delay))

    async def _send(
        self,
        stage: Stage,
        send: Callable[[list[Lease]], Awaitable[list[EntryResult]]],
        leases: list[Lease],
    ) -> Results:
        began = trio.current_time()
        results: dict[Lease, EntryResult] = {}
        for attempt in range(MAX_ATTEMPTS):
            if attempt:
                await self._wait_before_retry(attempt)
            results.update(zip(leases, await send(leases), strict=True))
            leases = [each for each in leases if getattr(results[each], "retryable", False)]
            if not leases:
                break
        seconds = trio.current_time() - began
        for result in results.values():
            outcome = result.outcome if isinstance(result, AwsError) else Outcome.SUCCESS
            self._context.observe(stage, outcome, seconds=seconds)
        return list(results.items())

    async def _send_dead_letters(self, leases: list[Lease]) -> list[EntryResult]:
        assert self._forwarder is not None
        try:
            target = await self._forwarder.find_target()
        except AwsError as error:
            return [error] * len(leases)
        entries = [
            self._forwarder.dead_letter(lease.received, _reason_of(lease), lease.receive_count)
            for lease in leases
        ]
        return await target.trying_once(self._timeout).send_all(entries)

    async def _send_to_own_queue(self, leases: list[Lease]) -> list[EntryResult]:
        min_delay = self._polls.min_delay(trio.current_time())
        entries = []
        for lease in leases:
            if isinstance(lease.verdict, Requeue):
                entry = marked_copy_of(lease.received, self._context.max_bytes, lease.verdict.tries)
            else:
                entry = deferred_copy_of(lease.received, self._context.max_bytes)
            entry["DelaySeconds"] = min(math.ceil(max(lease.retry_delay, min_delay)), MAX_DELAY)
            entries.append(entry)
        return await self._context.queue.trying_once(self._timeout).send_all(entries)


def _reason_of(lease: Lease) -> str:
    assert lease.verdict is not None
    return lease.verdict.reason or ""
