"""The convert stage: turns each body into what its handler asked for."""

import trio

from .._core.observations import Outcome, Stage
from ._handlers import Route
from ._leases import Lease
from ._pipeline import Pipeline


async def convert(
    pipeline: Pipeline,
    route: Route,
    received: trio.MemoryReceiveChannel[list[Lease]],
    converted: trio.MemorySendChannel[list[Lease]],
) -> None:
    """Pass on every lease. One that won't decode carries its error, to fail in its turn."""
    with received, converted:
        async for leases in received:
            began, failed = trio.current_time(), 0
            for lease in leases:
                try:
                    lease.route = route
                    lease.body = route.decode(lease.received.body)
                except Exception as error:
                    lease.error = error
                    failed += 1
            each = (trio.current_time() - began) / len(leases)
            for outcome, count in (
                (Outcome.SUCCESS, len(leases) - failed),
                (Outcome.FAILURE, failed),
            ):
                if count:
                    pipeline.observe(Stage.CONVERT, outcome, seconds=each * count, count=count)
            converted.send_nowait(leases)
