"""What `send`, `peek` and `redrive` share: reaching a queue, and stopping at a signal."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import nullcontext

import click
import trio

from .._core.errors import ConfigError, leaves
from ..aws import AwsClient, AwsError
from ..aws._stand_in import StandIn
from ..sqs._queue import Address, Queue
from ._local import DEFAULT_PORT
from ._text import escaped


def work_on(
    name: str, local: bool, port: int | None, work: Callable[[Queue, trio.Event], Awaitable[None]]
) -> None:
    """Find the queue and run *work*, turning a mistake into one line.

    The first SIGINT or SIGTERM sets the event that *work* is given, and the second cancels it.
    """
    if port and not local:
        raise click.ClickException("--port needs --local")
    stand_in = StandIn(region="us-east-1", endpoint_url=f"http://127.0.0.1:{port or DEFAULT_PORT}")
    stop, received = trio.Event(), list[int]()

    async def watch(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        async for number in signals:
            received.append(number)
            if stop.is_set():
                scope.cancel()
            stop.set()

    async def main() -> None:
        address = Address.parse("the argument", name)
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with AwsClient(region=address.region) as aws, trio.open_nursery() as nursery:
                nursery.start_soon(watch, signals, nursery.cancel_scope)
                await work(await address.resolve(aws), stop)
                nursery.cancel_scope.cancel()

    try:
        with stand_in.installed() if local else nullcontext():
            trio.run(main)
    except* (AwsError, ConfigError, click.ClickException, BrokenPipeError) as group:
        raise click.ClickException(escaped(str(leaves(group)[0]))) from None
    if received:
        click.echo("Interrupted.", err=True)
        raise click.exceptions.Exit(128 + received[0])
