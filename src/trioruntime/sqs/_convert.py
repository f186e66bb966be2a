"""The convert stage: turns each body into what its handler asked for."""

import trio

from .._core.observations import Outcome, Stage
from ._handlers import Route
from ._leases import Lease
from ._pipeline import Pipeline
from ._router import Router
from ._unwrap import NothingToHandle


async def convert(
    pipeline: Pipeline,
    routing: Route | Router,
    received: trio.MemoryReceiveChannel[list[Lease]],
    converted: trio.MemorySendChannel[list[Lease]],
) -> None:
    """Pass on every lease. One that won't decode carries its error, to fail in its turn.

    No stage closes the end that it reads. A cancellation reaches them in any order, and one that
    has yet to notice must still be able to send.
    """
    with converted:
        async for leases in received:
            began, bad = trio.current_time(), 0
            for lease in leases:
                try:
                    route = lease.route = routing.select(lease.received)
                    lease.needs_thread = not route.is_async
                    lease.body = route.decode(lease.received.body, lease.received)
                except Exception as error:
                    lease.error = error
                    bad += not isinstance(error, NothingToHandle)
            each = (trio.current_time() - began) / len(leases)
            if good := len(leases) - bad:
                pipeline.observe(Stage.CONVERT, Outcome.SUCCESS, seconds=each * good, count=good)
            if bad:
                pipeline.observe(Stage.CONVERT, Outcome.FAILURE, seconds=each * bad, count=bad)
            converted.send_nowait(leases)
