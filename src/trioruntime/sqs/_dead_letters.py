"""Choosing a consumer's dead-letter queue, and the copies that a consumer sends."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from typing import Any

import msgspec

from .._messaging.content import FORBIDDEN_CHARACTER, attributes_size
from .._messaging.event_ids import EVENT_ID_ATTRIBUTE, event_id_of, sender_id_of
from .._messaging.outgoing import SendLimits
from .._messaging.wire import (
    COPY_ATTRIBUTE,
    MAX_ATTRIBUTES,
    MAX_DELAY,
    NOTE,
    Attribute,
    CopyMark,
    Entry,
    Received,
)
from ..aws import AwsError
from ..aws._errors import NO_QUEUE
from ..lowlevel import Validator, blank_secrets, get_logger
from ._queue import Address, Queue

logger = get_logger("trioruntime")

# How many characters of the reason the note keeps. The note counts towards the message's size.
MAX_REASON_LENGTH = 500

# The seconds that the start gives SQS to say whether the role may send to a queue.
PROBE_TIMEOUT = 2

# SQS checks the permission, and then refuses this. It breaks three rules, since an emulator may
# not enforce one of them.
INVALID_MESSAGE: dict[str, Any] = {
    "MessageBody": "",
    "DelaySeconds": MAX_DELAY + 1,
    "MessageAttributes": {"probe": {"DataType": "String"}},
}

Attributes = dict[str, Attribute]


@dataclass(frozen=True)
class DeadLetter:
    """Move a message to *queue* once it has failed *max_receives* tries, or is rejected."""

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
        # The dead-letter queue and what it accepts, once `find_target` has looked them up.
        self._target: Queue | None = None
        self._limits = SendLimits(fifo=address.fifo)

    async def find_target(self) -> Queue:
        # Several sends may get here before the first lookup has ended. Each then makes its own,
        # which is harmless because they all find the same queue.
        if self._target is None:
            target = await self._source.sibling(self.address)
            self._limits = self._limits.updated_from(await target.attributes_if_allowed())
            self._target = target
        return self._target

    def dead_letter(self, received: Received, reason: str, receive_count: int) -> Entry:
        """Return the copy of *received* for the queue that `find_target` has returned."""
        note = {
            # SQS would refuse the whole copy for one forbidden character in the reason.
            "reason": FORBIDDEN_CHARACTER.sub("?", blank_secrets(reason)[:MAX_REASON_LENGTH]),
            **self._origin,
            "message_id": received.first_id,
            "receive_count": receive_count,
        }
        if sequence_number := received.attributes.sequence_number:
            note["sequence_number"] = sequence_number
        return copy_of(received, self._limits, note)


@dataclass(frozen=True, kw_only=True)
class DeadLetterPlan:
    """When a consumer's messages become dead letters, and what its role may do about that.

    Attributes:
        max_tries: The limit of the `dead_letter` option.
        max_receives: The limit of the queue's redrive policy.
        may_forward: Whether the consumer moves messages to the dead-letter queue by itself.
        may_copy: Whether it replaces messages by copies, so that their receives are not used up.
        has_hidden_messages: Whether the queue had messages in flight at the start.
    """

    forwarder: Forwarder | None = None
    max_tries: float = math.inf
    max_receives: float = math.inf
    may_forward: bool = False
    may_copy: bool = False
    has_hidden_messages: bool = False


async def plan_dead_letters(
    name: str, source: Queue, dead_letter: DeadLetter | None, attributes: Mapping[str, str]
) -> DeadLetterPlan:
    """Make the plan for the consumer *name*, and log each permission that its role lacks for it.

    *attributes* are those of *source*, and are empty if the role may not read them.
    """
    if not attributes:
        _warn_of_missing(name, "sqs:GetQueueAttributes", source.address)
    policy = json.loads(attributes.get("RedrivePolicy") or "{}")
    target = dead_letter.queue if dead_letter else policy.get("deadLetterTargetArn")
    if not target:
        return DeadLetterPlan()
    max_tries = dead_letter.max_receives if dead_letter else math.inf
    max_receives = int(policy["maxReceiveCount"]) if "maxReceiveCount" in policy else math.inf
    if dead_letter and max_tries > max_receives:
        text = "%s: max_receives=%d can never be reached, as the queue redrives after %s receives"
        logger.warning(text, name, max_tries, max_receives)
    forwarder = Forwarder(source, attributes.get("QueueArn"), Address.parse(name, target))
    may_forward = True
    try:
        may_forward = await _may_send(name, await forwarder.find_target())
    except AwsError as error:
        if dead_letter:
            # The user named this queue, so a wrong name fails the start.
            raise
        if is_denial(error) or error.matches(*NO_QUEUE):
            _warn_of_missing(name, "sqs:GetQueueUrl", forwarder.address)
            may_forward = False
    return DeadLetterPlan(
        forwarder=forwarder,
        max_tries=max_tries,
        max_receives=max_receives,
        # Without a redrive policy nothing else would move a message, so the consumer keeps trying.
        may_forward=may_forward or max_receives == math.inf,
        # On a FIFO queue a copy would lose its place in its group.
        may_copy=not source.address.fifo and await _may_send(name, source),
        has_hidden_messages=attributes.get("ApproximateNumberOfMessagesNotVisible", "0") != "0",
    )


def is_denial(error: AwsError) -> bool:
    return error.matches("AccessDenied", "AccessDeniedException", "KmsAccessDenied")


async def _may_send(name: str, queue: Queue) -> bool:
    """Say whether the role may send to *queue*, as far as SQS says in time. Nothing is sent."""
    try:
        aws = queue.trying_once(PROBE_TIMEOUT).aws
        await aws.call("sqs", "SendMessage", QueueUrl=queue.url, **INVALID_MESSAGE)
    except AwsError as error:
        if is_denial(error):
            _warn_of_missing(name, "sqs:SendMessage", queue.address)
            return False
    return True


def _warn_of_missing(name: str, action: str, address: Address) -> None:
    text = (
        "%s lacks the permission %s on the queue %s. No message is lost without it, but one can "
        "reach a dead-letter queue for a stop, or for another message's fault"
    )
    logger.warning(text, name, action, address.name)


def copy_of(received: Received, limits: SendLimits, note: Mapping[str, Any] | None) -> Entry:
    """Return an entry for another queue, with the same body, attributes, group and trace.

    It has *note* if that fits, and no note or mark that *received* had.
    """
    attributes = dict(received.message_attributes or {})
    attributes.pop(COPY_ATTRIBUTE, None)
    if earlier := attributes.pop(NOTE, None):
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            event_id = json.loads(earlier.value)["event_id"]
            if isinstance(event_id, str) and not FORBIDDEN_CHARACTER.search(event_id) and event_id:
                attributes.setdefault(EVENT_ID_ATTRIBUTE, Attribute("String", event_id))
    if note:
        attributes = _with_note(received, attributes, note, limits.max_bytes)
    entry = _entry(received, attributes)
    if limits.fifo:
        # A FIFO queue needs a group, so a message without one gets a group of its own.
        entry.setdefault("MessageGroupId", received.message_id)
        # If the copy is sent again because an answer was lost, SQS drops the second one.
        entry["MessageDeduplicationId"] = received.message_id
    return entry


def marked_copy_of(received: Received, max_bytes: int, tries: int) -> Entry:
    """Return an entry that takes the place of *received*, which has had *tries* of its own."""
    attributes = dict(received.message_attributes or {})
    if len(attributes) > MAX_ATTRIBUTES:
        # Only a parked message can have a mark that SQS has no room for.
        del attributes[COPY_ATTRIBUTE]
    marked = attributes | {COPY_ATTRIBUTE: _mark(received, tries)}
    return _entry(received, marked if _fits(received, marked, max_bytes) else attributes)


def has_room_for_mark(received: Received, max_bytes: int) -> bool:
    marked = (received.message_attributes or {}) | {COPY_ATTRIBUTE: _mark(received, 10**9)}
    return _fits(received, marked, max_bytes)


def deferred_copy_of(received: Received, max_bytes: int) -> Entry:
    """Return an entry for a new message with no tries, which is the same event if that fits."""
    attributes = dict(received.message_attributes or {})
    attributes.pop(COPY_ATTRIBUTE, None)
    # Any other event ID is in the attributes or in the body, and so in the copy.
    if event_id_of(received) == received.first_id:
        same_event = attributes | {EVENT_ID_ATTRIBUTE: Attribute("String", received.first_id)}
        if _fits(received, same_event, max_bytes):
            attributes = same_event
    return _entry(received, attributes)


def _with_note(
    received: Received, attributes: Attributes, note: Mapping[str, Any], max_bytes: int
) -> Attributes:
    if len(attributes) == MAX_ATTRIBUTES and (event_id := sender_id_of(received)):
        # The note takes the place of the event ID, which a redrive puts back.
        note = {**note, "event_id": event_id}
        others = {name: each for name, each in attributes.items() if name != EVENT_ID_ATTRIBUTE}
    else:
        others = attributes
    noted = others | {NOTE: Attribute("String", json.dumps(note, ensure_ascii=False))}
    return noted if _fits(received, noted, max_bytes) else attributes


def _mark(received: Received, tries: int) -> Attribute:
    mark = CopyMark(received.first_id, received.first_sent_timestamp, tries)
    return Attribute("String", msgspec.json.encode(mark).decode())


def _fits(received: Received, attributes: Attributes, max_bytes: int) -> bool:
    size = len(received.body.encode()) + attributes_size(attributes)
    return len(attributes) <= MAX_ATTRIBUTES and size <= max_bytes


def _entry(received: Received, attributes: Attributes) -> Entry:
    entry: Entry = {"MessageBody": received.body}
    if attributes:
        entry["MessageAttributes"] = attributes
    if trace_header := received.attributes.aws_trace_header:
        # A system attribute counts towards neither the size nor the number of attributes.
        entry["MessageSystemAttributes"] = {"AWSTraceHeader": Attribute("String", trace_header)}
    if group := received.attributes.message_group_id:
        entry["MessageGroupId"] = group
    return entry
