"""`trioruntime redrive`: send dead letters back, copying each before deleting it."""

from collections import Counter
from urllib.parse import urlsplit

import click
import trio

from .._core.errors import ConfigError
from ..aws import AwsError
from ..sqs._dead_letters import copy_of
from ..sqs._outgoing import Rules
from ..sqs._queue import Address, Queue
from ._sweep import Letter, Sweep
from ._text import escaped, messages

CAME_BACK = "it came back during this run"
BEHIND = "an earlier message of its group stayed"


async def send_back(to: str | None, limit: int | None, dlq: Queue, stop: trio.Event) -> None:
    run = Redrive(dlq, to)
    if to is not None:
        await run.find(to)
    present = await _depth(dlq)
    try:
        async with run.sweep.releasing():
            await run.move(min(present, limit or present), stop)
    finally:
        click.echo(f"Moved {messages(run.moved)} from {dlq.address.name}.")
        for reason, count in run.stayed.items():
            click.echo(f"{count:,} stayed: {escaped(reason)}")
    click.echo(f"About {messages(await _depth(dlq))} left.")
    if failed := run.stayed.total() - run.stayed[CAME_BACK]:
        raise click.ClickException(f"{messages(failed)} could not be moved")


async def _depth(queue: Queue) -> int:
    attributes = await queue.attributes()
    return sum(int(attributes[f"ApproximateNumberOfMessages{kind}"]) for kind in ("", "NotVisible"))


class Redrive:
    """One run of the command, and its account of the messages."""

    def __init__(self, dlq: Queue, to: str | None) -> None:
        self.sweep = Sweep(dlq)
        self.moved = 0
        self.stayed = Counter[str]()
        self._dlq = dlq
        self._to = to
        self._targets: dict[str, tuple[Queue, Rules]] = {}
        self._sources: list[str] | None = None
        self._copies: set[str] = set()
        self._stopped_groups: set[str] = set()

    async def find(self, name: str) -> tuple[Queue, Rules]:
        if name not in self._targets:
            address = Address.parse("the target", name)
            queue = await address.resolve(self._dlq.aws)
            if urlsplit(queue.url).path == urlsplit(self._dlq.url).path:
                raise click.ClickException("the target is the dead-letter queue itself")
            self._targets[name] = queue, Rules.of(address.fifo, await queue.attributes_if_allowed())
        return self._targets[name]

    async def move(self, most: int, stop: trio.Event) -> None:
        while most > 0 and not stop.is_set() and (letters := await self.sweep.take(most)):
            groups: dict[str, list[Letter]] = {}
            for letter in letters:
                own_id = letter.received.message_id
                if self._copies & {own_id, letter.noted("message_id")}:
                    self.stayed[CAME_BACK] += 1
                    continue
                most -= 1
                group = letter.received.attributes.message_group_id
                key = group if group and self._dlq.address.fifo else own_id
                groups.setdefault(key, []).append(letter)
            async with trio.open_nursery() as nursery:
                for key, members in groups.items():
                    nursery.start_soon(self._move_in_order, key, members)

    async def _move_in_order(self, group: str, letters: list[Letter]) -> None:
        for letter in letters:
            reason = BEHIND if group in self._stopped_groups else await self._move(letter)
            if reason:
                self._stopped_groups.add(group)
                self.stayed[reason] += 1
            else:
                self.moved += 1

    async def _move(self, letter: Letter) -> str | None:
        """Copy and delete the message, or return why it stays."""
        received = letter.received
        try:
            name = self._to or letter.source or await self._sole_source()
            if name is None:
                return "its source is not known; give --to"
            target, rules = await self.find(name)
        except (AwsError, ConfigError, click.ClickException) as error:
            return f"its source could not be found; give --to ({error})"
        [copy] = await target.batch("SendMessageBatch", [copy_of(received, rules, None)])
        if isinstance(copy, AwsError):
            return f"its copy failed ({copy})"
        self._copies.add(copy.message_id)
        receipt = {"ReceiptHandle": received.receipt_handle}
        [deletion] = await self._dlq.batch("DeleteMessageBatch", [receipt])
        if isinstance(deletion, AwsError):
            return f"it was copied but not deleted, so it is in both queues ({deletion})"
        del self.sweep.held[received.message_id]
        return None

    async def _sole_source(self) -> str | None:
        if self._sources is None:
            dlq = self._dlq
            reply = await dlq.aws.call("sqs", "ListDeadLetterSourceQueues", QueueUrl=dlq.url)
            self._sources = reply.get("queueUrls") or []
        return self._sources[0] if len(self._sources) == 1 else None
