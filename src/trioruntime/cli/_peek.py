"""`trioruntime peek`: show or count messages, and leave them in their queue."""

from collections import Counter
from collections.abc import Callable

import click
import trio

from .._messaging.wire import NOTE
from ..sqs._queue import Queue
from ._reasons import summary_lines
from ._scan import MOVED_BY_SQS, QueueScan, ScannedMessage, refuse_redrive_policy
from ._text import escaped, messages, show_progress


async def show_messages(limit: int, queue: Queue, stop: trio.Event, *, force: bool = False) -> None:
    """Print up to *limit* messages of *queue*, and then make them visible again."""

    def show(message: ScannedMessage) -> None:
        show_progress("")
        click.echo(_describe(message))

    scan = await _new_scan(queue, force)
    unread = await _read(scan, limit, stop, show)
    click.echo(f"Showed {messages(scan.seen)} of {queue.address.name}.")
    if unread:
        click.echo(unread)


async def show_summary(limit: int, queue: Queue, stop: trio.Event, *, force: bool = False) -> None:
    """Count up to *limit* messages of *queue* by reason, and then make them visible again."""
    scan = await _new_scan(queue, force)
    reasons = Counter[str]()
    try:
        unread = await _read(scan, limit, stop, lambda message: reasons.update([message.reason]))
    finally:
        # What was counted before a failure is still of use.
        for line in summary_lines(reasons):
            click.echo(line)
        click.echo(f"Counted {messages(scan.seen)} of {queue.address.name}.")
    if unread:
        click.echo(unread)
    elif scan.seen == limit and scan.total is None:
        click.echo("The count stopped at --limit.")
    elif scan.total and scan.seen == limit < scan.total:
        click.echo(f"It holds about {scan.total:,}; the count stopped at --limit.")


async def _new_scan(queue: Queue, force: bool) -> QueueScan:
    attributes = await queue.attributes_if_allowed()
    if not force:
        refuse_redrive_policy(queue, attributes)
    return QueueScan(queue, attributes)


async def _read(
    scan: QueueScan, limit: int, stop: trio.Event, use: Callable[[ScannedMessage], None]
) -> str | None:
    """Give up to *limit* messages to *use*. Return a sentence on any that could not be read."""
    expected = "" if scan.total is None else f" of about {min(scan.total, limit):,}"
    async with scan.releasing():
        while scan.seen < limit and not stop.is_set():
            show_progress(f"{scan.seen:,}{expected} read")
            batch = await scan.take(limit - scan.seen)
            if not batch:
                return scan.describe_unread(scan.unread) if scan.unread else None
            for message in batch:
                use(message)
    return None


def _describe(message: ScannedMessage) -> str:
    received = message.received
    attributes = received.attribute_values()
    reason = message.note_field("reason")
    if reason:
        del attributes[NOTE]  # The rows from "died" to "died on" show what it says.
    elif message.source_arn:
        reason = MOVED_BY_SQS
    receive_count = message.note.get("receive_count")
    rows = [
        ("receives", received.attributes.approximate_receive_count),
        ("group", received.attributes.message_group_id),
        ("died", reason),
        ("from", message.source),
        # A forwarded message has a new ID. The consumer's log knows it by the first one.
        ("first id", message.note_field("message_id")),
        ("died on", f"receive {receive_count}" if isinstance(receive_count, int) else None),
        *(("attribute", f"{name} = {value!s}") for name, value in attributes.items()),
        ("body", received.body),
    ]
    lines = "".join(f"  {label:<10} {escaped(text)}\n" for label, text in rows if text)
    return f"{escaped(received.message_id)}\n{lines}"
