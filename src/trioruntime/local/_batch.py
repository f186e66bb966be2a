"""The rules of a batch request, which are the same in SQS and in SNS."""

import re
from collections.abc import Sequence

from ._service import ErrorReply, Json, Shape, parse

MAX_ENTRIES = 10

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


def failed_entry(entry: Json, error: ErrorReply) -> Json:
    return {
        "Id": entry["Id"],
        "Code": error.code,
        "Message": str(error),
        "SenderFault": error.is_sender_fault,
    }
