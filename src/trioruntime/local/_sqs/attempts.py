"""The receives of a FIFO queue that a client can repeat, by their ReceiveRequestAttemptId."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from .ordering import StoredMessage

# For how many seconds after a receive its id can be used to repeat it.
ATTEMPT_WINDOW = 300


class Attempt(NamedTuple):
    at: float
    # The revision of each message that was returned, by the message's serial number.
    revisions: dict[int, int]


class ReceiveAttempts:
    """Remembers which of *messages*, a queue's messages by serial number, each receive returned."""

    def __init__(self, messages: Mapping[int, StoredMessage]) -> None:
        self._messages = messages
        # The oldest comes first.
        self._attempts: OrderedDict[str, Attempt] = OrderedDict()

    def record(self, attempt_id: str, taken: Iterable[StoredMessage], now: float) -> None:
        """Note what a receive returned. Using an id again does not lengthen its window."""
        earlier = self._attempts.get(attempt_id)
        revisions = {message.serial: message.revision for message in taken}
        self._attempts[attempt_id] = Attempt(earlier.at if earlier else now, revisions)

    def repeatable(self, attempt_id: str, now: float) -> list[StoredMessage]:
        """Return the messages of the receive with this id, or none if any of them has changed."""
        while self._attempts and next(iter(self._attempts.values())).at + ATTEMPT_WINDOW <= now:
            self._attempts.popitem(last=False)
        attempt = self._attempts.get(attempt_id)
        if attempt is None:
            return []
        for serial, revision in attempt.revisions.items():
            if serial not in self._messages or self._messages[serial].revision != revision:
                return []
        return [self._messages[serial] for serial in attempt.revisions]
