"""The SQS service: it dispatches each operation, and applies the rules of batch requests."""

from collections.abc import Callable, Iterator

from .._access import key_permissions
from .._account import Account
from .._batch import check_entries, perform_entries
from .._json_codec import JsonCodec
from .._service import ErrorReply, Json, Permission, Shape, parse
from .content import MAX_BYTES, Content
from .queue import LocalQueue
from .queues import Queues
from .receive import ReceiveRequest, receive, sequence_number

# The errors that had another name in SQS's query protocol. SQS still sends that name in a header.
LEGACY_PREFIX = "AWS.SimpleQueueService."
LEGACY_CODES = {
    "QueueDoesNotExist": f"{LEGACY_PREFIX}NonExistentQueue",
    "QueueNameExists": "QueueAlreadyExists",
    "KmsAccessDenied": "KMS.AccessDeniedException",
    "KmsThrottled": "KMS.ThrottlingException",
} | {
    code: LEGACY_PREFIX + code
    for code in (
        "BatchEntryIdsNotDistinct",
        "BatchRequestTooLong",
        "EmptyBatchRequest",
        "InvalidBatchEntryId",
        "MessageNotInflight",
        "TooManyEntriesInBatchRequest",
        "UnsupportedOperation",
    )
}


class Batch(Shape):
    entries: tuple[Json, ...] = ()


class Delete(Shape):
    receipt_handle: str


class ChangeVisibility(Shape):
    receipt_handle: str
    visibility_timeout: int


def _send(queue: LocalQueue, params: Json, now: float) -> Json:
    content = parse(params, Content)
    sent = queue._operations.send(content, now)
    reply = {"MessageId": sent.id} | content.checksums()
    if queue._store.settings.fifo:
        reply["SequenceNumber"] = sequence_number(sent.serial)
    return reply


def _delete(queue: LocalQueue, params: Json, now: float) -> Json:
    queue._operations.delete(parse(params, Delete).receipt_handle)
    return {}


def _change_visibility(queue: LocalQueue, params: Json, now: float) -> Json:
    change = parse(params, ChangeVisibility)
    queue._operations.change_visibility(change.receipt_handle, change.visibility_timeout, now)
    return {}


# An action handles one message. It serves both the operation named here and each entry of the
# operation that has "Batch" after that name.
Action = Callable[[LocalQueue, Json, float], Json]
ACTIONS: dict[str, Action] = {
    "SendMessage": _send,
    "DeleteMessage": _delete,
    "ChangeMessageVisibility": _change_visibility,
}


class Sqs:
    """Implements `Service` for SQS."""

    codec = JsonCodec("application/x-amz-json-1.0", lambda code: LEGACY_CODES.get(code, code))

    def __init__(
        self, account: Account, polls_outlive_clients: Callable[[], bool], *, auto_create: bool
    ) -> None:
        self.queues = Queues(account, auto_create=auto_create)
        # The setting is a function because a test may change it during a poll.
        self._polls_outlive_clients = polls_outlive_clients
        batches = (f"{name}Batch" for name in ACTIONS)
        self.operations = {"ReceiveMessage", *ACTIONS, *batches, *self.queues.operations}

    def permissions(self, operation: str, params: Json) -> Iterator[Permission]:
        action = operation.removesuffix("Batch")
        field = "QueueName" if action in ("CreateQueue", "GetQueueUrl") else "QueueUrl"
        name = "" if action == "ListQueues" else str(params.get(field, "")).rpartition("/")[2]
        yield Permission(f"sqs:{action}", name)
        if action in ("SendMessage", "ReceiveMessage") and (queue := self.queues.by_name.get(name)):
            key = queue._store.settings.attributes.get("KmsMasterKeyId")
            yield from key_permissions(key, writes=action == "SendMessage")

    async def perform(self, operation: str, params: Json) -> Json:
        if operation in self.queues.operations:
            return self.queues.operations[operation](params)
        queue = self.queues.find_by_url(params)
        if operation == "ReceiveMessage":
            return await receive(queue, parse(params, ReceiveRequest), self._polls_outlive_clients)
        action = ACTIONS[operation.removesuffix("Batch")]
        now = queue._store.catch_up()
        if operation in ACTIONS:
            reply = action(queue, params, now)
        else:
            entries = parse(params, Batch).entries
            check_entries(entries)
            if action is _send:
                _check_sends(queue, [parse(entry, Content) for entry in entries])
            reply = perform_entries(params, entries, lambda entry: action(queue, entry, now))
        queue._store.notify_changed(now)
        return reply


def _check_sends(queue: LocalQueue, contents: list[Content]) -> None:
    """Raise `ErrorReply` for the mistakes that fail a whole SendMessageBatch, not one entry."""
    if sum(content.size() for content in contents) > MAX_BYTES:
        raise ErrorReply("BatchRequestTooLong", f"A batch may have {MAX_BYTES} bytes at most.")
    for content in contents:
        try:
            queue._operations.check_fifo_ids(content)
        except ErrorReply as error:
            # A batch gets this code even where a single send gets MissingParameter.
            raise ErrorReply("InvalidParameterValue", str(error)) from None
