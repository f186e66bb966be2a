"""A stored message, and which of them come next."""

import enum
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from .content import Content
from .heap import Heap


class State(enum.Enum):
    DELAYED = enum.auto()
    VISIBLE = enum.auto()
    HIDDEN = enum.auto()
    GONE = enum.auto()


@dataclass(eq=False, kw_only=True, slots=True)
class Stored:
    id: str
    serial: int
    content: Content
    sent_at: float
    dedup_id: str | None = None
    state: State = State.GONE
    arrived_at: float = 0
    first_received_at: float | None = None
    received_at: float = 0
    receive_count: int = 0  # In all queues.
    receipts: int = 0  # In this one.
    source_arn: str | None = None


class StandardLineup:
    """Offers the oldest visible message first."""

    def __init__(self) -> None:
        self._ready: Heap[Stored] = Heap()

    def moved(self, message: Stored, was: State) -> None:
        if message.state is State.VISIBLE:
            self.offer(message)
        elif message.state is State.GONE:  # A hidden one is in line only as a duplicate.
            self._ready.discard(message)

    def offer(self, message: Stored) -> None:
        self._ready.put(message, message.serial)

    def next_in_line(self, most: int) -> Iterator[Stored]:
        """Yield messages for one receive. The caller moves each before it asks for another."""
        while self._ready:
            message = self._ready.first()
            self._ready.discard(message)
            yield message


@dataclass(eq=False)
class Group:
    messages: OrderedDict[Stored, None] = field(default_factory=OrderedDict)
    hidden: int = 0


class FifoLineup:
    """Offers each group in order, and none of it while a message of it is hidden."""

    def __init__(self) -> None:
        self._groups: dict[str | None, Group] = {}
        self._ready: Heap[Group] = Heap()

    def moved(self, message: Stored, was: State) -> None:
        name = message.content.message_group_id
        group = self._groups.get(name) or self._groups.setdefault(name, Group())
        group.hidden += (message.state is State.HIDDEN) - (was is State.HIDDEN)
        if message.state is State.GONE:
            del group.messages[message]
        else:
            group.messages[message] = None
        head = next(iter(group.messages), None)
        if head is None:
            del self._groups[name]
        if head and head.state is State.VISIBLE and not group.hidden:
            self._ready.put(group, head.serial)
        else:
            self._ready.discard(group)

    def next_in_line(self, most: int) -> Iterator[Stored]:
        while self._ready:
            run: list[Stored] = []
            for message in self._ready.first().messages:
                if message.state is not State.VISIBLE or len(run) == most:
                    break
                run.append(message)
            yield from run
