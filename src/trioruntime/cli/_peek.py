"""`trioruntime peek`: show messages, and leave them in their queue."""

import click
import trio

from ..sqs._dead_letters import NOTE
from ..sqs._queue import Queue
from ._sweep import Letter, Sweep
from ._text import escaped, messages


async def show(limit: int, queue: Queue, stop: trio.Event) -> None:
    sweep, shown = Sweep(queue), 0
    async with sweep.releasing():
        while shown < limit and not stop.is_set() and (letters := await sweep.take(limit - shown)):
            shown += len(letters)
            for letter in letters:
                click.echo(_describe(letter))
    click.echo(f"Showed {messages(shown)} of {queue.address.name}.")


def _describe(letter: Letter) -> str:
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
