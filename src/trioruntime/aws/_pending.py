"""The messages that a `BatchSender` holds, and how a batch is chosen from them. There is no I/O."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import trio

# One message, as the service's batch operation takes it.
Entry = dict[str, Any]

# Stores a message's payload, and returns the entry that points to it, with that entry's size.
# It raises `AwsError` if the payload was not stored.
Upload = Callable[[], Awaitable[tuple[Entry, int]]]


class SendRequest:
    """One call of `send` or `send_many`, which waits until all of its messages have results."""

    def __init__(self) -> None:
        # The number of accepted messages without a result, plus one until `wait` is called.
        # Without that one, the count could reach zero while `put` waits for room for a later
        # message, and `wait` would then return too early.
        self._unfinished = 1
        self._finished = trio.Event()
        # For each FIFO group with a failure, the position of its earliest message that failed.
        self._first_failures: dict[str | None, int] = {}

    def add_one(self) -> None:
        """Count a message that has been accepted."""
        self._unfinished += 1

    def finish_one(self) -> None:
        """Note that an accepted message has its result."""
        self._unfinished -= 1
        if self._unfinished == 0:
            self._finished.set()

    def record_failure(self, group: str, position: int) -> None:
        if not self.failed_before(group, position):
            self._first_failures[group] = position

    def failed_before(self, group: str | None, position: int) -> bool:
        """Say whether a message of *group* that comes before *position* has failed."""
        first_failure = self._first_failures.get(group)
        return first_failure is not None and first_failure < position

    async def wait(self) -> None:
        """Wait for the results of all accepted messages. Call this once, after the last `put`."""
        self.finish_one()
        await self._finished.wait()


@dataclass(eq=False, slots=True)
class PendingMessage:
    """One message of a request.

    Attributes:
        size: Its size in bytes, as the service counts it.
        group: Its FIFO group, or `None` if the order does not matter.
        position: Its index among the messages of its request.
        result: The ID that the service gave it, or an error. It is empty until then.
        upload: What must succeed before it can be sent. Until then *entry* is empty, and *size*
            is that of the payload in memory.
    """

    entry: Entry
    size: int
    group: str | None
    request: SendRequest
    position: int = 0
    result: str | Exception = ""
    upload: Upload | None = None

    @property
    def follows_failure(self) -> bool:
        """Whether an earlier message of the same group and request has failed."""
        return self.request.failed_before(self.group, self.position)

    def refuse(self, error: Exception) -> None:
        """Give *error* to a message that was never accepted, so its request does not count it."""
        self.result = error

    def set_uploaded(self, entry: Entry, size: int) -> None:
        """Make the message ready to send as *entry*, and let go of its payload."""
        self.entry = entry
        self.size = size
        self.upload = None

    def finish(self, result: str | Exception) -> None:
        """Give an accepted message its result."""
        self.result = result
        # A long `send_many` keeps this object until it ends. The body no longer counts towards
        # `MAX_PENDING_BYTES`, so it is dropped now.
        self.entry = {}
        self.upload = None
        self.request.finish_one()


def take_batch(
    waiting: deque[PendingMessage], busy_groups: set[str], *, max_entries: int, max_bytes: int
) -> list[PendingMessage]:
    """Remove the next batch from *waiting*.

    The messages of *busy_groups* stay, in order. So does a message that waits for its upload, with
    the later messages of its group.
    """
    held_groups = set(busy_groups)
    batch: list[PendingMessage] = []
    skipped: list[PendingMessage] = []
    bytes_left = max_bytes
    while waiting and len(batch) < max_entries:
        message = waiting[0]
        if message.group in held_groups:
            skipped.append(waiting.popleft())
        elif message.upload is not None:
            if message.group:
                held_groups.add(message.group)
            skipped.append(waiting.popleft())
        elif message.size <= bytes_left or not batch:
            # A message that is too large for any batch goes alone, for the service to refuse.
            bytes_left -= message.size
            batch.append(waiting.popleft())
        else:
            # A smaller message further back might fit, but it could be of this one's group and
            # would then be sent out of order. So the batch ends here.
            break
    waiting.extendleft(reversed(skipped))
    return batch
