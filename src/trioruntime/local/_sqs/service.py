"""The SQS service: it dispatches each operation, and applies the rules of batch requests."""

from collections.abc import Callable, Mapping

from .._account import Account
from .._batch import check_entries, failed_entry
from .._json_codec import JsonCodec
from .._service import ErrorReply, Json, Shape, parse
from .content import MAX_BYTES, Content
from .operations import StaleHandle
from .queue import LocalQueue
from .queues import Queues
from .receive import ReceiveRequest, receive, sequence_number

# The errors that had another name in SQS's query protocol. SQS still sends that name in a header.
LEGACY_PREFIX = "AWS.SimpleQueueService."
LEGACY_CODES = {
    "QueueDoesNotExist": f"{LEGACY_PREFIX}NonExistentQueue",
    "QueueNameExists": "QueueAlreadyExists",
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

    def __init__(self, account: Account, *, auto_create: bool) -> None:
        self.queues = Queues(account, auto_create=auto_create)
        self.polls_outlive_clients = False
        batches = (f"{name}Batch" for name in ACTIONS)
        self.operations = {"ReceiveMessage", *ACTIONS, *batches, *self.queues.operations}

    def set_polls_outlive_clients(self, outlive: bool) -> None:
        self.polls_outlive_clients = outlive

    async def perform(
        self, operation: str, params: Json, entry_errors: Mapping[int, ErrorReply]
    ) -> Json:
        if operation in self.queues.operations:
            return self.queues.operations[operation](params)
        queue = self.queues.find_by_url(params)
        if operation == "ReceiveMessage":
            # The setting is passed as a function because a test may change it during the poll.
            return await receive(
                queue, parse(params, ReceiveRequest), lambda: self.polls_outlive_clients
            )
        action = ACTIONS[operation.removesuffix("Batch")]
        now = queue._store.catch_up()
        if operation in ACTIONS:
            reply = action(queue, params, now)
        else:
            entries = parse(params, Batch).entries
            check_entries(entries)
            if action is _send:
                _check_sends(queue, [parse(entry, Content) for entry in entries])
            reply = _perform_batch(action, queue, entries, now, entry_errors)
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


def _perform_batch(
    action: Action,
    queue: LocalQueue,
    entries: tuple[Json, ...],
    now: float,
    entry_errors: Mapping[int, ErrorReply],
) -> Json:
    """Perform *action* for each entry. An entry that fails does not affect the others."""
    reply: dict[str, list[Json]] = {"Successful": [], "Failed": []}
    for index, entry in enumerate(entries):
        if index in entry_errors:
            reply["Failed"].append(failed_entry(entry, entry_errors[index]))
            continue
        try:
            reply["Successful"].append({"Id": entry["Id"]} | action(queue, entry, now))
        except StaleHandle as error:
            reply["Failed"].append(failed_entry(entry, error.entry_error))
        except ErrorReply as error:
            reply["Failed"].append(failed_entry(entry, error))
    return reply
