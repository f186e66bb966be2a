"""`trioruntime send`, `peek` and `redrive`: the commands. Each has its work in a module."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import click

from ._local import DEFAULT_PORT

F = TypeVar("F", bound=Callable[..., None])


def local_options(command: F) -> F:
    local = "Use `trioruntime local` or `run --local`, with dummy keys, instead of AWS."
    port = f"The port for --local.  [default: {DEFAULT_PORT}]"
    command = click.option("--port", type=click.IntRange(1, 65_535), help=port)(command)
    return click.option("--local", is_flag=True, help=local)(command)


@click.command(short_help="Send each line of a JSON Lines file as a message.")
@click.argument("queue")
@click.argument("file", default="-", type=click.Path(readable=False))
@click.option("--group", help="The message group, which a FIFO queue needs.")
@local_options
def send(queue: str, file: str, group: str | None, local: bool, port: int | None) -> None:
    """Send each line of FILE, or of standard input, to QUEUE (a name, URL or ARN).

    Each line is one JSON value; blank lines are skipped. Sending stops at a bad line, a failure or
    Ctrl-C, and the output says which lines were sent. On a FIFO queue every line gets a fresh
    deduplication id, so equal lines all arrive.
    """
    from ._queues import work_on
    from ._send import Sending

    work_on(queue, local, port, Sending(file, group).run)


@click.command(short_help="Show messages, and why they died, without deleting them.")
@click.argument("queue")
@click.option(
    "--limit",
    type=click.IntRange(1, 10_000),
    default=10,
    show_default=True,
    help="The most messages to show.",
)
@local_options
def peek(queue: str, limit: int, local: bool, port: int | None) -> None:
    """Show messages of QUEUE (a name, URL or ARN), then make them visible again.

    Peeking counts as a receive: it raises each message's receive count, which brings it nearer to
    the queue's dead-letter queue. A FIFO queue shows at most the first 10 messages of each group.
    """
    from ._peek import show
    from ._queues import work_on

    work_on(queue, local, port, partial(show, limit))


@click.command(short_help="Send dead letters back to the queues that they came from.")
@click.argument("dlq")
@click.option("--to", metavar="QUEUE", help="Send every message here, whatever its source.")
@click.option("--limit", type=click.IntRange(1), help="The most messages to try.")
@local_options
def redrive(dlq: str, to: str | None, limit: int | None, local: bool, port: int | None) -> None:
    """Move the messages of DLQ (a name, URL or ARN) back to where they came from.

    A message is deleted only after its copy was accepted. One with no known source or a failed copy
    stays, as does the rest of its FIFO group, and the exit status is then 1. A run tries no more
    messages than DLQ reported at its start, so it ends even if they keep coming back.
    """
    from ._queues import work_on
    from ._redrive import send_back

    work_on(dlq, local, port, partial(send_back, to, limit))
