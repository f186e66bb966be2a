"""`trioruntime peek`: show or count messages, and leave them in their queue."""

from collections import Counter

import click
import trio

from .._messaging.wire import NOTE
from ..sqs._queue import Queue
from ._progress import show_progress
from ._reasons import summary_lines
from ._scan import MOVED_BY_SQS, QueueScan, ScannedMessage, refuse_redrive_policy
from ._text import escaped, messages


async def show_messages(limit: int, queue: Queue, stop: trio.Event, *, force: bool = False) -> None:
    """Print up to *limit* messages of *queue*, and then make them visible again."""
    scan = await _new_scan(queue, force)
    unread = None
    async with scan.releasing():
        while scan.seen < limit and not stop.is_set():
            batch = await scan.take(limit - scan.seen)
            if not batch:
                unread = _describe_unread(scan)
                break
            show_progress("")
            for message in batch:
                click.echo(_describe(message))
            show_progress(f"{scan.seen:,} read")
    click.echo(f"Showed {messages(scan.seen)} of {queue.address.name}.")
    if unread:
        click.echo(unread)


async def show_summary(limit: int, queue: Queue, stop: trio.Event, *, force: bool = False) -> None:
    """Count up to *limit* messages of *queue* by reason, and then make them visible again."""
    scan = await _new_scan(queue, force)
    expected = "" if scan.total is None else f" of about {min(scan.total, limit):,}"
    reasons = Counter[str]()
    unread = None
    try:
        async with scan.releasing():
            while scan.seen < limit and not stop.is_set():
                show_progress(f"{scan.seen:,}{expected} read")
                batch = await scan.take(limit - scan.seen)
                if not batch:
                    unread = _describe_unread(scan)
                    break
                reasons.update(message.reason for message in batch)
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


def _describe_unread(scan: QueueScan) -> str | None:
    return scan.describe_unread(scan.unread) if scan.unread else None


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
