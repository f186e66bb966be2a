"""The messages that a `BatchSender` holds, and how a batch is chosen from them. There is no I/O."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from .wire import MAX_BATCH, Entry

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
        remove_optional: Takes out of *entry* what it can do without, if it has any such part.
        fallback: Gives a smaller entry, for a message that the service refuses even so.
    """

    entry: Entry
    size: int
    group: str | None
    request: SendRequest
    position: int = 0
    result: str | Exception = ""
    upload: Upload | None = None
    remove_optional: Callable[[Entry], None] | None = None
    fallback: Upload | None = None

    @property
    def follows_failure(self) -> bool:
        """Whether an earlier message of the same group and request has failed."""
        return self.request.failed_before(self.group, self.position)

    @property
    def can_shrink(self) -> bool:
        return self.remove_optional is not None or self.fallback is not None

    def refuse(self, error: Exception) -> None:
        """Give *error* to a message that was never accepted, so its request does not count it."""
        self.result = error

    def set_uploaded(self, entry: Entry, size: int) -> None:
        """Make the message ready to send as *entry*, and let go of its payload."""
        self.entry = entry
        self.size = size
        self.upload = self.fallback = None

    def shrink(self) -> None:
        """Remove what is optional, for one more try of a message that the service has refused."""
        assert self.remove_optional is not None
        self.remove_optional(self.entry)
        self.remove_optional = None

    def finish(self, result: str | Exception) -> None:
        """Give an accepted message its result."""
        self.result = result
        # A long `send_many` keeps this object until it ends. The body no longer counts towards
        # `MAX_PENDING_BYTES`, so it is dropped now.
        self.entry = {}
        self.upload = self.fallback = None
        self.request.finish_one()


class WaitingMessages:
    """The accepted messages that are not yet in a batch.

    A FIFO group is in at most one batch at a time, and a message that waits for its upload holds
    back the rest of its group.

    Args:
        max_bytes: How many bytes one batch may hold.
        strict_order: Whether a batch holds at most one message of each group.
    """

    def __init__(self, *, max_bytes: int, strict_order: bool) -> None:
        self._max_bytes = max_bytes
        self._strict_order = strict_order
        # The messages that the next batch may take. Only the first of a group is ever here.
        self._ready: deque[PendingMessage] = deque()
        # The other messages of each group, in order. No deque is empty.
        self._groups: dict[str, deque[PendingMessage]] = {}
        # The groups that have a message in `_ready` or in a batch.
        self._busy_groups: set[str] = set()

    def add(self, message: PendingMessage) -> None:
        if message.group:
            self._groups.setdefault(message.group, deque()).append(message)
            self._advance(message.group)
        elif message.upload is None:
            self._ready.append(message)

    def mark_uploaded(self, message: PendingMessage) -> None:
        """Let *message* be taken, once its `set_uploaded` has been called."""
        if message.group:
            self._advance(message.group)
        else:
            self._ready.append(message)

    def discard_upload(self, message: PendingMessage) -> None:
        """Remove *message*, whose upload has failed."""
        if message.group:
            self._remove_from_group(message.group, message)
            self._advance(message.group)

    def take_batch(self) -> list[PendingMessage]:
        """Remove the next batch, which may be empty. Call `release` for each of its groups."""
        batch: list[PendingMessage] = []
        bytes_left = self._max_bytes
        ready = self._ready
        while ready and len(batch) < MAX_BATCH:
            # A message that is too large for any batch goes alone, for the service to refuse.
            if batch and ready[0].size > bytes_left:
                break
            message = ready.popleft()
            batch.append(message)
            bytes_left -= message.size
            while message.group and not self._strict_order and len(batch) < MAX_BATCH:
                follower = self._first_uploaded(message.group)
                if follower is None or follower.size > bytes_left:
                    break
                self._remove_from_group(message.group, follower)
                batch.append(follower)
                bytes_left -= follower.size
        return batch

    def release(self, group: str) -> None:
        """Let the next message of *group* be taken, because its batch is done."""
        self._busy_groups.remove(group)
        self._advance(group)

    def _advance(self, group: str) -> None:
        if group not in self._busy_groups and (first := self._first_uploaded(group)):
            self._remove_from_group(group, first)
            self._busy_groups.add(group)
            self._ready.append(first)

    def _first_uploaded(self, group: str) -> PendingMessage | None:
        """Return the first message of *group*, unless it has none or that waits for its upload."""
        messages = self._groups.get(group)
        return messages[0] if messages and messages[0].upload is None else None

    def _remove_from_group(self, group: str, message: PendingMessage) -> None:
        self._groups[group].remove(message)
        if not self._groups[group]:
            del self._groups[group]
