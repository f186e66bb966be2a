"""SQS's operations, and what its batches have in common."""

import re
from collections.abc import Callable, Mapping

from .._account import Account
from .._service import Json, Refusal, Shape, parse
from .content import MAX_BYTES, Content
from .queue import LocalQueue
from .queues import Queues
from .receive import MAX_BATCH, Receive, receive, sequence_number

ENTRY_ID = re.compile(r"[\w-]{1,80}", re.ASCII)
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


class Entry(Shape):
    id: str


class Delete(Shape):
    receipt_handle: str


class ChangeVisibility(Shape):
    receipt_handle: str
    visibility_timeout: int


def _send(queue: LocalQueue, params: Json, now: float) -> Json:
    content = parse(params, Content)
    sent = queue._desk.send(content, now)
    reply = {"MessageId": sent.id} | content.checksums()
    if queue._store.settings.fifo:
        reply["SequenceNumber"] = sequence_number(sent.serial)
    return reply


def _delete(queue: LocalQueue, params: Json, now: float) -> Json:
    queue._desk.delete(parse(params, Delete).receipt_handle)
    return {}


def _change_visibility(queue: LocalQueue, params: Json, now: float) -> Json:
    change = parse(params, ChangeVisibility)
    queue._desk.change_visibility(change.receipt_handle, change.visibility_timeout, now)
    return {}


Action = Callable[[LocalQueue, Json, float], Json]
ACTIONS: dict[str, Action] = {
    "SendMessage": _send,
    "DeleteMessage": _delete,
    "ChangeMessageVisibility": _change_visibility,
}


class Sqs:
    content_type = "application/x-amz-json-1.0"

    def __init__(self, account: Account, *, auto_create: bool) -> None:
        self.queues = Queues(account, auto_create=auto_create)
        self.polls_outlive_clients = False
        batches = (f"{name}Batch" for name in ACTIONS)
        self.operations = {"ReceiveMessage", *ACTIONS, *batches, *self.queues.operations}

    def legacy_code(self, code: str) -> str:
        return LEGACY_CODES.get(code, code)

    async def perform(self, operation: str, params: Json, failing: Mapping[int, Refusal]) -> Json:
        if operation in self.queues.operations:
            return self.queues.operations[operation](params)
        queue = self.queues.addressed(params)
        if operation == "ReceiveMessage":
            return await receive(queue, parse(params, Receive), lambda: self.polls_outlive_clients)
        action, now = ACTIONS[operation.removesuffix("Batch")], queue._store.catch_up()
        if operation in ACTIONS:
            reply = action(queue, params, now)
        else:
            reply = _each_entry(action, queue, _entries(params, action), now, failing)
        queue._store.changed(now)
        return reply


def _entries(params: Json, action: Action) -> tuple[Json, ...]:
    entries = parse(params, Batch).entries
    if not entries:
        raise Refusal("EmptyBatchRequest", "There must be at least one entry in the request.")
    if len(entries) > MAX_BATCH:
        text = f"A batch may have {MAX_BATCH} entries at most, and this has {len(entries)}."
        raise Refusal("TooManyEntriesInBatchRequest", text)
    ids = [parse(entry, Entry).id for entry in entries]
    if not all(map(ENTRY_ID.fullmatch, ids)):
        text = "An entry's Id must be 1 to 80 letters, digits, hyphens and underscores."
        raise Refusal("InvalidBatchEntryId", text)
    if len(set(ids)) < len(ids):
        raise Refusal("BatchEntryIdsNotDistinct", "Two entries have the same Id.")
    if action is _send and sum(parse(entry, Content).size() for entry in entries) > MAX_BYTES:
        raise Refusal("BatchRequestTooLong", f"A batch may have {MAX_BYTES} bytes at most.")
    return entries


def _each_entry(
    action: Action,
    queue: LocalQueue,
    entries: tuple[Json, ...],
    now: float,
    failing: Mapping[int, Refusal],
) -> Json:
    reply: dict[str, list[Json]] = {"Successful": [], "Failed": []}
    for index, entry in enumerate(entries):
        if index in failing:
            reply["Failed"].append(_failed(entry, failing[index]))
            continue
        try:
            reply["Successful"].append({"Id": entry["Id"]} | action(queue, entry, now))
        except Refusal as refusal:
            reply["Failed"].append(_failed(entry, refusal))
    return reply


def _failed(entry: Json, refusal: Refusal) -> Json:
    return {
        "Id": entry["Id"],
        "Code": refusal.code,
        "Message": str(refusal),
        "SenderFault": refusal.status < 500,
    }
