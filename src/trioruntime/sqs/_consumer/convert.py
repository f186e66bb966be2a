"""The convert stage, which chooses each message's handler and decodes the body for it."""

import trio

from ... import Outcome, Stage
from .._handlers.envelopes import NothingToHandle
from .._handlers.routes import Route, Router
from .context import RECEIVES_PER_TURN, ConsumerContext
from .leases import Lease
from .payload import find_payload


async def convert(
    context: ConsumerContext,
    routing: Route | Router,
    received: trio.MemoryReceiveChannel[list[Lease]],
    converted: trio.MemorySendChannel[list[Lease]],
) -> None:
    """Pass on every lease, and close *converted* when *received* ends.

    A message that cannot be decoded is passed on with its error. The invoke stage fails it when it
    would have run, which keeps the order of a FIFO group. A pointer to S3 is passed on as it is,
    for `PayloadLoader` to convert.
    """
    # No stage closes the channel that it reads. A cancellation reaches the stages in any order,
    # and one that has not noticed it yet must still be able to send.
    with converted:
        async for leases in received:
            _convert_receive(context, routing, leases)
            # `async for` takes only one item in each turn of the scheduler.
            for _ in range(min(received.statistics().current_buffer_used, RECEIVES_PER_TURN - 1)):
                leases.extend(_convert_receive(context, routing, received.receive_nowait()))
            converted.send_nowait(leases)
            # An idle consumer must not keep its last receive in memory.
            del leases


def _convert_receive(
    context: ConsumerContext, routing: Route | Router, leases: list[Lease]
) -> list[Lease]:
    began = trio.current_time()
    failures = 0
    pointers = 0
    follows_pointers = context.options.payloads is not None
    # A batch takes its route from its first message, so even one that fails must have it.
    only_route = routing if isinstance(routing, Route) else None
    for lease in leases:
        route = only_route
        try:
            if follows_pointers and (payload := find_payload(lease.received)):
                lease.points_to(payload, route)
                pointers += 1
                continue
            route = routing.select(lease.received)
            lease.converted(route, route.decode(lease.received.body, lease.received))
        except Exception as error:
            lease.failed_to_convert(route, error)
            # AWS's test events are not decoding failures.
            if not isinstance(error, NothingToHandle):
                failures += 1
    if len(leases) > pointers:
        _report(context, len(leases) - pointers, failures, trio.current_time() - began)
    return leases


def _report(context: ConsumerContext, total: int, failures: int, seconds: float) -> None:
    """Report one receive. It is timed as a whole, and its messages share the time equally."""
    seconds_each = seconds / total
    successes = total - failures
    for outcome, count in ((Outcome.SUCCESS, successes), (Outcome.FAILURE, failures)):
        if count:
            context.observe(Stage.CONVERT, outcome, seconds=seconds_each * count, count=count)
