"""The ReceiveMessage operation: its parameters, its limits and its reply."""

from collections.abc import Callable

import msgspec

from .._account import ACCOUNT_ID, Clock
from .._batch import MAX_ENTRIES
from .._service import ErrorReply, Json, Shape, check_range
from .content import check_token, md5, md5_of_attributes
from .ordering import State, StoredMessage
from .queue import LocalQueue
from .settings import MAX_VISIBILITY, MAX_WAIT
from .store import Poll

# A standard queue refuses receives while this many of its messages are hidden.
MAX_IN_FLIGHT = 120_000


class ReceiveRequest(Shape):
    max_number_of_messages: int = 1
    wait_time_seconds: int | None = None
    visibility_timeout: int | None = None
    attribute_names: tuple[str, ...] = ()
    message_system_attribute_names: tuple[str, ...] = ()
    message_attribute_names: tuple[str, ...] = ()
    receive_request_attempt_id: str | None = None


async def receive(
    queue: LocalQueue, request: ReceiveRequest, outlives_client: Callable[[], bool]
) -> Json:
    store = queue._store
    settings = store.settings
    wait = settings.wait if request.wait_time_seconds is None else request.wait_time_seconds
    visibility = (
        settings.visibility if request.visibility_timeout is None else request.visibility_timeout
    )
    attempt_id = request.receive_request_attempt_id if settings.fifo else None
    check_token("ReceiveRequestAttemptId", attempt_id)
    now = store.catch_up()
    poll = Poll(
        max_messages=check_range(
            "MaxNumberOfMessages", request.max_number_of_messages, 1, MAX_ENTRIES
        ),
        visibility=check_range("VisibilityTimeout", visibility, 0, MAX_VISIBILITY),
        ends_at=now + check_range("WaitTimeSeconds", wait, 0, MAX_WAIT),
        attempt_id=attempt_id,
    )
    if not settings.fifo and store.levels[State.HIDDEN] >= MAX_IN_FLIGHT:
        raise ErrorReply("OverLimit", f"{MAX_IN_FLIGHT:,} messages are in flight.", status=403)
    await store.receive(poll, now, outlives_client)
    if not poll.taken:
        return {}
    return {"Messages": [_render(queue, message, request) for message in poll.taken]}


def sequence_number(serial: int) -> str:
    """Return a FIFO SequenceNumber. All have 20 digits, so they also sort correctly as text."""
    return str(10**19 + serial)


def _render(queue: LocalQueue, message: StoredMessage, request: ReceiveRequest) -> Json:
    content = message.content
    rendered: Json = {
        "MessageId": message.id,
        "ReceiptHandle": queue._operations.handle_of(message),
        "Body": content.message_body,
        "MD5OfBody": md5(content.message_body),
    }
    # AttributeNames is the older name of MessageSystemAttributeNames. SQS accepts both.
    names = request.message_system_attribute_names + request.attribute_names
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
        if any(_matches(name, pattern) for pattern in request.message_attribute_names)
    }
    if attributes:
        rendered["MD5OfMessageAttributes"] = md5_of_attributes(attributes)
        rendered["MessageAttributes"] = {
            name: {key: value for key, value in fields.items() if value}
            for name, fields in msgspec.to_builtins(attributes).items()
        }
    return rendered


def _matches(name: str, pattern: str) -> bool:
    if pattern in ("All", "*", name):
        return True
    return pattern.endswith(".*") and name.startswith(pattern[:-2])


def _system_attributes(message: StoredMessage, clock: Clock) -> dict[str, str | None]:
    trace = message.content.message_system_attributes.get("AWSTraceHeader")
    first_received_at = clock.to_epoch_time(message.first_received_at or 0)
    return {
        "SenderId": ACCOUNT_ID,
        "SentTimestamp": str(int(clock.to_epoch_time(message.sent_at) * 1000)),
        "ApproximateReceiveCount": str(message.receive_count),
        "ApproximateFirstReceiveTimestamp": str(int(first_received_at * 1000)),
        "MessageGroupId": message.content.message_group_id,
        "MessageDeduplicationId": message.dedup_id,
        # Only the messages of a FIFO queue have a deduplication id and a sequence number.
        "SequenceNumber": sequence_number(message.serial) if message.dedup_id else None,
        "AWSTraceHeader": trace.string_value if trace else None,
        "DeadLetterQueueSourceArn": message.source_arn,
    }
