"""The asyncio and `def` handlers, which trioruntime and fanferro both run."""

import time
from collections.abc import Awaitable, Callable

from ..workload import Order, Workload


def asyncio_handler(workload: Workload) -> Callable[[Order], Awaitable[None]]:
    import asyncio

    async def handle(order: Order) -> None:
        if workload.handler_time:
            await asyncio.sleep(workload.handler_time)

    return handle


def def_handler(workload: Workload) -> Callable[[Order], None]:
    def handle(order: Order) -> None:
        if workload.handler_time:
            time.sleep(workload.handler_time)

    return handle
