"""ReceiveMessage."""

from collections.abc import Callable

import msgspec

from .._account import ACCOUNT_ID, Clock
from .._service import Json, Refusal, Shape, within
from .content import md5, md5_of_attributes
from .lineup import State, Stored
from .queue import LocalQueue
from .settings import MAX_VISIBILITY, MAX_WAIT
from .store import Poll

MAX_BATCH = 10
MAX_IN_FLIGHT = 120_000


class Receive(Shape):
    max_number_of_messages: int = 1
    wait_time_seconds: int | None = None
    visibility_timeout: int | None = None
    attribute_names: tuple[str, ...] = ()
    message_system_attribute_names: tuple[str, ...] = ()
    message_attribute_names: tuple[str, ...] = ()


async def receive(queue: LocalQueue, asked: Receive, outlives_client: Callable[[], bool]) -> Json:
    store, settings = queue._store, queue._store.settings
    wait = settings.wait if asked.wait_time_seconds is None else asked.wait_time_seconds
    hide = settings.visibility if asked.visibility_timeout is None else asked.visibility_timeout
    now = store.catch_up()
    poll = Poll(
        most=within("MaxNumberOfMessages", asked.max_number_of_messages, 1, MAX_BATCH),
        visibility=within("VisibilityTimeout", hide, 0, MAX_VISIBILITY),
        ends_at=now + within("WaitTimeSeconds", wait, 0, MAX_WAIT),
    )
    if not settings.fifo and store.levels[State.HIDDEN] >= MAX_IN_FLIGHT:
        raise Refusal("OverLimit", f"{MAX_IN_FLIGHT:,} messages are in flight.", status=403)
    await store.receive(poll, now, outlives_client)
    return {"Messages": [_render(queue, each, asked) for each in poll.taken]} if poll.taken else {}


def sequence_number(serial: int) -> str:
    return str(10**19 + serial)


def _render(queue: LocalQueue, message: Stored, asked: Receive) -> Json:
    content = message.content
    rendered: Json = {
        "MessageId": message.id,
        "ReceiptHandle": queue._desk.handle_of(message),
        "Body": content.message_body,
        "MD5OfBody": md5(content.message_body),
    }
    names = asked.message_system_attribute_names + asked.attribute_names
    system = {
        name: value
        for name, value in _system_attributes(message, queue._account.clock).items()
        if value and (name in names or "All" in names)
    }
    if system:
        rendered["Attributes"] = system
    attributes = {
        name: attribute
        for name, attribute in content.message_attributes.items()
        if any(_matches(name, pattern) for pattern in asked.message_attribute_names)
    }
    if attributes:
        rendered["MD5OfMessageAttributes"] = md5_of_attributes(attributes)
        rendered["MessageAttributes"] = {
            name: {key: value for key, value in fields.items() if value}
            for name, fields in msgspec.to_builtins(attributes).items()
        }
    return rendered


def _matches(name: str, pattern: str) -> bool:
    return pattern in ("All", name) or (pattern.endswith(".*") and name.startswith(pattern[:-2]))


def _system_attributes(message: Stored, clock: Clock) -> dict[str, str | None]:
    trace = message.content.message_system_attributes.get("AWSTraceHeader")
    first_received_at = clock.in_epoch(message.first_received_at or 0)
    return {
        "SenderId": ACCOUNT_ID,
        "SentTimestamp": str(int(clock.in_epoch(message.sent_at) * 1000)),
        "ApproximateReceiveCount": str(message.receive_count),
        "ApproximateFirstReceiveTimestamp": str(int(first_received_at * 1000)),
        "MessageGroupId": message.content.message_group_id,
        "MessageDeduplicationId": message.dedup_id,
        "SequenceNumber": message.dedup_id and sequence_number(message.serial),
        "AWSTraceHeader": trace.string_value if trace else None,
        "DeadLetterQueueSourceArn": message.source_arn,
    }
