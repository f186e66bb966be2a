"""Where failed messages go, and the copy that goes there."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Self

from .._core.logs import logger
from .._core.settings import Settings
from ..aws import AwsError
from ._outgoing import FORBIDDEN_CHARACTER, Rules, attributes_size
from ._queue import Address, Queue
from ._wire import MAX_ATTRIBUTES, Accepted, Attribute, Entry, Received

NOTE = "trioruntime.dead_letter"
LONGEST_REASON = 500


@dataclass(frozen=True)
class DeadLetter:
    """Move a message to *queue* once it fails on receive number *max_receives*, or is rejected."""

    queue: str
    _: KW_ONLY
    max_receives: int = 5

    def __post_init__(self) -> None:
        Address.parse("DeadLetter", self.queue)
        Settings("DeadLetter").whole("max_receives", self.max_receives, 1)


class Forwarder:
    """Copies messages from *source* to the queue at *address*."""

    def __init__(self, source: Queue, address: Address) -> None:
        self.address = address
        self._source = source
        self._target: tuple[Queue, Rules] | None = None

    @classmethod
    async def choose(
        cls, name: str, source: Queue, dead_letter: DeadLetter | None, attributes: Mapping[str, str]
    ) -> Self | None:
        """Return the forwarder for *dead_letter*, or else for the queue's redrive policy."""
        policy = json.loads(attributes.get("RedrivePolicy") or "{}")
        if dead_letter is None:  # A role that never rejects needs no right to that queue.
            target = policy.get("deadLetterTargetArn")
            return cls(source, Address.parse(name, target)) if target else None
        wanted = dead_letter.max_receives
        if wanted > int(policy.get("maxReceiveCount", wanted)):
            logger.warning(
                "%s: max_receives=%d can never be reached, as the queue redrives after %s receives",
                name,
                wanted,
                policy["maxReceiveCount"],
            )
        forwarder = cls(source, Address.parse(name, dead_letter.queue))
        await forwarder._find_target()
        return forwarder

    async def send(self, received: Received, reason: str, timeout: float) -> Accepted | AwsError:
        try:
            target, rules = await self._find_target()
        except AwsError as error:
            return error
        note = {
            "reason": FORBIDDEN_CHARACTER.sub("?", reason[:LONGEST_REASON]),
            "source": self._source.url,
            "message_id": received.message_id,
            "receive_count": received.attributes.receive_count,
        }
        entry = copy_of(received, rules, note)
        [result] = await target.trying_once(timeout).batch("SendMessageBatch", [entry])
        return result

    async def _find_target(self) -> tuple[Queue, Rules]:
        if self._target is None:
            target = await self.address.resolve(self._source.aws)
            rules = Rules.of(self.address.fifo, await target.attributes_if_allowed())
            self._target = replace(target, batches_out=self._source.batches_out), rules
        return self._target


def copy_of(received: Received, rules: Rules, note: Mapping[str, Any] | None) -> Entry:
    """Return an entry with the same body, attributes and group, and *note* if there is room."""
    attributes = dict(received.message_attributes or {})
    attributes.pop(NOTE, None)
    if note:
        noted = attributes | {NOTE: Attribute("String", json.dumps(note, ensure_ascii=False))}
        size = len(received.body.encode()) + attributes_size(noted)
        if len(noted) <= MAX_ATTRIBUTES and size <= rules.max_bytes:
            attributes = noted
    entry: Entry = {"MessageBody": received.body}
    if attributes:
        entry["MessageAttributes"] = attributes
    if (group := received.attributes.message_group_id) or rules.fifo:
        entry["MessageGroupId"] = group or received.message_id
    if rules.fifo:
        entry["MessageDeduplicationId"] = received.message_id
    return entry
