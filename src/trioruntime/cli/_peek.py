"""`trioruntime peek`: show messages, and leave them in their queue."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

import click

from ._queues import Letter, Sweep, escaped, local_options, messages, work_on

if TYPE_CHECKING:
    import trio

    from ..sqs._queue import Queue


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
    work_on(queue, local, port, partial(_show, limit))


async def _show(limit: int, queue: Queue, stop: trio.Event) -> None:
    sweep, shown = Sweep(queue), 0
    async with sweep.releasing():
        while shown < limit and not stop.is_set() and (letters := await sweep.take(limit - shown)):
            shown += len(letters)
            for letter in letters:
                click.echo(_describe(letter))
    click.echo(f"Showed {messages(shown)} of {queue.address.name}.")


def _describe(letter: Letter) -> str:
    from ..sqs._dead_letters import NOTE

    received, reason = letter.received, letter.noted("reason")
    attributes = received.attribute_values()
    if reason:
        del attributes[NOTE]
    elif letter.source_arn:
        reason = "SQS moved it after too many receives"
    rows = [
        ("receives", received.attributes.approximate_receive_count),
        ("group", received.attributes.message_group_id),
        ("died", reason),
        ("from", letter.source),
        *(("attribute", f"{name} = {value!s}") for name, value in attributes.items()),
        ("body", received.body),
    ]
    lines = "".join(f"  {label:<10} {escaped(text)}\n" for label, text in rows if text)
    return f"{escaped(received.message_id)}\n{lines}"
