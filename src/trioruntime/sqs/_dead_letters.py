"""Choosing a consumer's dead-letter queue, and copying failed messages to it."""

import json
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Self

from ..aws import AwsError
from ..lowlevel import Validator, get_logger
from ._content import FORBIDDEN_CHARACTER, attributes_size
from ._outgoing import SendLimits
from ._queue import Address, EntryResult, Queue
from ._wire import MAX_ATTRIBUTES, Attribute, Entry, Received

logger = get_logger("trioruntime")

# The attribute in which a copy says where it came from and why, as JSON. Dead letters stay in
# queues across releases and `redrive` reads them, so the name and the keys are a stored format.
NOTE = "trioruntime.dead_letter"

# How many characters of the reason the note keeps. The note counts towards the message's size.
MAX_REASON_LENGTH = 500


@dataclass(frozen=True)
class DeadLetter:
    """Move a message to *queue* once it fails on receive number *max_receives*, or is rejected."""

    queue: str
    _: KW_ONLY
    max_receives: int = 5

    def __post_init__(self) -> None:
        Address.parse("DeadLetter", self.queue)
        Validator("DeadLetter").whole("max_receives", self.max_receives, 1)


class Forwarder:
    """Copies messages from *source* to the queue at *address*.

    *source_arn* is the ARN of *source*, or `None` if the role may not read its attributes.
    """

    def __init__(self, source: Queue, source_arn: str | None, address: Address) -> None:
        self.address = address
        self._source = source
        # The keys of the note that say where a copy came from.
        self._origin = {"source": source.url}
        # A URL that gives no region, such as an emulator's, is taken to be in the dead-letter
        # queue's region. So a copy that leaves its region names its source by ARN as well.
        if source_arn and address.region and f":sqs:{address.region}:" not in source_arn:
            self._origin["source_arn"] = source_arn
        # The dead-letter queue and what it accepts, once `_find_target` has looked them up.
        self._target: tuple[Queue, SendLimits] | None = None

    @classmethod
    async def choose(
        cls, name: str, source: Queue, dead_letter: DeadLetter | None, attributes: Mapping[str, str]
    ) -> Self | None:
        """Return the forwarder for *dead_letter*, or else for the queue's redrive policy.

        *name* is the consumer's, and *attributes* are those of *source*. If there is neither a
        *dead_letter* nor a policy, return `None`.
        """
        policy = json.loads(attributes.get("RedrivePolicy") or "{}")
        source_arn = attributes.get("QueueArn")
        if dead_letter is None:
            target_arn = policy.get("deadLetterTargetArn")
            if not target_arn:
                return None
            # The queue is looked up only at the first rejection, so that a consumer that never
            # rejects a message needs no permission for it.
            return cls(source, source_arn, Address.parse(name, target_arn))
        max_receives = dead_letter.max_receives
        if max_receives > int(policy.get("maxReceiveCount", max_receives)):
            logger.warning(
                "%s: max_receives=%d can never be reached, as the queue redrives after %s receives",
                name,
                max_receives,
                policy["maxReceiveCount"],
            )
        forwarder = cls(source, source_arn, Address.parse(name, dead_letter.queue))
        # The user named this queue, so look it up now and let a wrong name fail the start.
        await forwarder._find_target()
        return forwarder

    async def send(self, received: Received, reason: str, timeout: float) -> EntryResult:
        """Make one attempt to copy *received*. An `AwsError` is returned, not raised.

        The original is not deleted. The caller may do that only if the copy was accepted.
        """
        try:
            target, limits = await self._find_target()
        except AwsError as error:
            return error
        note = {
            # SQS would refuse the whole copy for one forbidden character in the reason.
            "reason": FORBIDDEN_CHARACTER.sub("?", reason[:MAX_REASON_LENGTH]),
            **self._origin,
            "message_id": received.message_id,
            "receive_count": received.attributes.receive_count,
        }
        entry = copy_of(received, limits, note)
        [result] = await target.trying_once(timeout).send([entry])
        return result

    async def _find_target(self) -> tuple[Queue, SendLimits]:
        # Several sends may get here before the first lookup has ended. Each then makes its own,
        # which is harmless because they all find the same queue.
        if self._target is None:
            target = await self._source.sibling(self.address)
            limits = SendLimits.of(self.address.fifo, await target.attributes_if_allowed())
            self._target = (target, limits)
        return self._target


def copy_of(received: Received, limits: SendLimits, note: Mapping[str, Any] | None) -> Entry:
    """Return an entry with the same body, attributes, group and trace, and *note* if it fits.

    Any note that *received* already has is left out.
    """
    attributes = dict(received.message_attributes or {})
    attributes.pop(NOTE, None)
    if note:
        with_note = attributes | {NOTE: Attribute("String", json.dumps(note, ensure_ascii=False))}
        size = len(received.body.encode()) + attributes_size(with_note)
        if len(with_note) <= MAX_ATTRIBUTES and size <= limits.max_bytes:
            attributes = with_note
    entry: Entry = {"MessageBody": received.body}
    if attributes:
        entry["MessageAttributes"] = attributes
    if trace_header := received.attributes.aws_trace_header:
        # A system attribute counts towards neither the size nor the number of attributes.
        entry["MessageSystemAttributes"] = {"AWSTraceHeader": Attribute("String", trace_header)}
    group = received.attributes.message_group_id
    if limits.fifo:
        # A FIFO queue needs a group, so a message without one gets a group of its own.
        entry["MessageGroupId"] = group or received.message_id
        # If the copy is sent again because an answer was lost, SQS drops the second one.
        entry["MessageDeduplicationId"] = received.message_id
    elif group:
        entry["MessageGroupId"] = group
    return entry
