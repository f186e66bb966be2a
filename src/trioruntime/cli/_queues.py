"""What the commands on queues share: reaching SQS, and stopping at a signal."""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import nullcontext

import click
import trio

from .. import ConfigError
from ..aws import AwsClient, AwsError
from ..aws._override import OPERATOR_PATH, EndpointOverride
from ..lowlevel import flatten_group
from ..sqs._queue import Address, Queue
from ._local import DEFAULT_PORT
from ._text import escaped


def run_on_queue(
    name: str, local: bool, port: int | None, work: Callable[[Queue, trio.Event], Awaitable[None]]
) -> None:
    """Find the queue and run *work* on it, as `run_with_client` does.

    After a signal, the command ends with the status that stands for that signal.
    """

    async def find_and_work(aws: AwsClient, addresses: Sequence[Address], stop: trio.Event) -> None:
        await work(await addresses[0].resolve(aws), stop)

    exit_if_interrupted(run_with_client([name], local, port, find_and_work))


def run_with_client(
    names: Sequence[str],
    local: bool,
    port: int | None,
    work: Callable[[AwsClient, Sequence[Address], trio.Event], Awaitable[None]],
) -> int | None:
    """Run *work* with a client and the addresses in *names*. An expected error is one line.

    The first SIGINT or SIGTERM sets the event that *work* is given, and the second cancels it.
    Return the number of the first signal, if there was one.
    """
    if port and not local:
        raise click.ClickException("--port needs --local")
    local_endpoint = EndpointOverride(
        region="us-east-1", endpoint_url=f"http://127.0.0.1:{port or DEFAULT_PORT}{OPERATOR_PATH}"
    )
    stop = trio.Event()
    received_signals: list[int] = []

    async def watch_signals(signals: AsyncIterator[int], scope: trio.CancelScope) -> None:
        async for number in signals:
            received_signals.append(number)
            if stop.is_set():
                scope.cancel()
            stop.set()

    async def main() -> None:
        addresses = [Address.parse("the argument", name) for name in names]
        # The environment need not give a region if every address gives its own.
        region = addresses[0].region if all(each.region for each in addresses) else None
        with trio.open_signal_receiver(signal.SIGINT, signal.SIGTERM) as signals:
            async with AwsClient(region=region) as aws, trio.open_nursery() as nursery:
                nursery.start_soon(watch_signals, signals, nursery.cancel_scope)
                await work(aws, addresses, stop)
                nursery.cancel_scope.cancel()

    try:
        with local_endpoint.installed() if local else nullcontext():
            trio.run(main)
    except* (AwsError, ConfigError, click.ClickException, BrokenPipeError) as group:
        first_error = flatten_group(group)[0]
        raise click.ClickException(escaped(str(first_error))) from None
    return received_signals[0] if received_signals else None


def exit_if_interrupted(signal_number: int | None) -> None:
    if signal_number is not None:
        click.echo("Interrupted.", err=True)
        # A shell reports the same status for a process that the signal killed.
        raise click.exceptions.Exit(128 + signal_number)
