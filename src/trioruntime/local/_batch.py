"""The rules of a batch request, which are the same in SQS and in SNS."""

import re
from collections.abc import Callable, Sequence

from ._service import ErrorReply, Json, Shape, parse

# The most entries in one batch request, which is also the most messages in one receive.
MAX_ENTRIES = 10

# The parameter in which the gateway passes the errors that a test injected, by the entry's index.
INJECTED_ERRORS = "InjectedErrors"

# The form of a batch entry's Id.
ENTRY_ID = re.compile(r"[\w-]{1,80}", re.ASCII)


class Entry(Shape):
    id: str


def check_entries(entries: Sequence[Json]) -> None:
    """Raise `ErrorReply` if the number of *entries*, or their ids, make the batch invalid."""
    if not entries:
        raise ErrorReply("EmptyBatchRequest", "There must be at least one entry in the request.")
    if len(entries) > MAX_ENTRIES:
        text = f"A batch may have {MAX_ENTRIES} entries at most, and this has {len(entries)}."
        raise ErrorReply("TooManyEntriesInBatchRequest", text)
    ids = [parse(entry, Entry).id for entry in entries]
    if not all(map(ENTRY_ID.fullmatch, ids)):
        text = "An entry's Id must be 1 to 80 letters, digits, hyphens and underscores."
        raise ErrorReply("InvalidBatchEntryId", text)
    if len(set(ids)) < len(ids):
        raise ErrorReply("BatchEntryIdsNotDistinct", "Two entries have the same Id.")


def perform_entries(params: Json, entries: Sequence[Json], perform: Callable[[Json], Json]) -> Json:
    """Perform the *entries* of *params* in order. One that fails does not affect the others."""
    reply: dict[str, list[Json]] = {"Successful": [], "Failed": []}
    for index, entry in enumerate(entries):
        error = params[INJECTED_ERRORS].get(index)
        if error is None:
            try:
                reply["Successful"].append({"Id": entry["Id"]} | perform(entry))
                continue
            except ErrorReply as raised:
                error = raised.in_batch or raised
        failure = {"Code": error.code, "Message": str(error), "SenderFault": error.is_sender_fault}
        reply["Failed"].append({"Id": entry["Id"]} | failure)
    return reply
