"""A stored message, and the order in which each kind of queue delivers its messages."""

import enum
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from .content import Content
from .heap import Heap


class State(enum.Enum):
    """Where a message stands in its queue."""

    DELAYED = enum.auto()  # It was sent with a delay that has not passed yet.
    VISIBLE = enum.auto()  # It can be received.
    HIDDEN = enum.auto()  # It was received, and its visibility timeout has not passed yet.
    GONE = enum.auto()  # It has left the queue, or has not been added yet.


@dataclass(eq=False, kw_only=True, slots=True)
class StoredMessage:
    """A message in a `Store`, which alone calls its methods. Times are on the account's clock."""

    id: str
    # Serial numbers rise in the order of arrival. A redriven message gets a new one.
    serial: int
    content: Content
    sent_at: float
    dedup_id: str | None = None
    state: State = State.GONE
    # When the message entered this queue. The retention period counts from here.
    arrived_at: float = 0
    first_received_at: float | None = None
    received_at: float = 0
    # The number of receives in all queues, which clients see as ApproximateReceiveCount.
    receive_count: int = 0
    # The number of receives in this queue. Receipt handles and the redrive policy use it.
    receives_here: int = 0
    # The queue that redrove the message to this one, if any did.
    source_arn: str | None = None
    # This rises whenever the message's state or its visibility timeout is set.
    revision: int = 0

    def record_arrival(self, now: float) -> None:
        self.arrived_at = now

    def record_receive(self, now: float) -> None:
        if self.first_received_at is None:
            self.first_received_at = now
        self.received_at = now
        self.receive_count += 1
        self.receives_here += 1

    def move_to(self, state: State) -> None:
        self.state = state
        self.revision += 1


class StandardOrder:
    """The order of a standard queue: the oldest visible message comes first."""

    def __init__(self) -> None:
        self._ready: Heap[StoredMessage] = Heap()

    def state_changed(self, message: StoredMessage, previous: State) -> None:
        if message.state is State.VISIBLE:
            self.offer(message)
        elif message.state is State.GONE or previous is State.VISIBLE:
            self._ready.discard(message)
        # A message that stays hidden is here only if `LocalQueue.duplicate` offered it again, and
        # then it has to stay.

    def offer(self, message: StoredMessage) -> None:
        """Make *message* available to a receive, whatever its state."""
        self._ready.put(message, message.serial)

    def deliverable(self, limit: int) -> Iterator[StoredMessage]:
        """Yield messages for one receive. The caller stops when it has *limit* of them.

        The caller must hide or remove each message before it asks for the next.
        """
        while self._ready:
            message = self._ready.first()
            self._ready.discard(message)
            yield message


class MessageGroup:
    """The messages of a FIFO queue that share a MessageGroupId."""

    def __init__(self) -> None:
        # This is an ordered set, with the oldest message first.
        self._messages: OrderedDict[StoredMessage, None] = OrderedDict()

    @property
    def oldest(self) -> StoredMessage | None:
        return next(iter(self._messages), None)

    def state_changed(self, message: StoredMessage) -> None:
        if message.state is State.GONE:
            del self._messages[message]
        else:
            # A message that is already in the group keeps its position.
            self._messages[message] = None

    def leading_visible(self, limit: int) -> list[StoredMessage]:
        """Return up to *limit* of the oldest messages, stopping at one that is not visible."""
        leading: list[StoredMessage] = []
        for message in self._messages:
            if message.state is not State.VISIBLE or len(leading) == limit:
                break
            leading.append(message)
        return leading


class FifoOrder:
    """The order of a FIFO queue: each group in sequence, up to its first hidden message."""

    def __init__(self) -> None:
        # Invariant: no group is empty, so memory does not grow with the group ids ever used.
        self._groups: dict[str | None, MessageGroup] = {}
        # Invariant: a group is here exactly when its oldest message is visible. A later one may
        # still be hidden by an earlier receive, as on SQS.
        self._ready: Heap[MessageGroup] = Heap()

    def state_changed(self, message: StoredMessage, previous: State) -> None:
        group_id = message.content.message_group_id
        if group_id not in self._groups:
            self._groups[group_id] = MessageGroup()
        group = self._groups[group_id]
        group.state_changed(message)
        oldest = group.oldest
        if oldest is None:
            del self._groups[group_id]
        if oldest and oldest.state is State.VISIBLE:
            self._ready.put(group, oldest.serial)
        else:
            self._ready.discard(group)

    def deliverable(self, limit: int) -> Iterator[StoredMessage]:
        """Yield messages for one receive, on the same terms as `StandardOrder.deliverable`."""
        while self._ready:
            # Hiding the first message takes its group out of `_ready`. One receive may still have
            # several messages of a group, so they are listed before any is yielded.
            yield from self._ready.first().leading_visible(limit)
