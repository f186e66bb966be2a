"""The order in which `redrive` sends the dead letters of FIFO groups. There is no I/O."""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from ._scan import ScannedMessage

T = TypeVar("T")

# A sequence number has 128 bits, which is 39 digits at most.
NUMBER = re.compile("[0-9]{1,39}")


def in_source_order(messages: Iterable[ScannedMessage]) -> list[ScannedMessage]:
    """Sort the messages of a standard queue so that each group is in the order of its source.

    A note's sequence number decides, but it compares only within one group of one source, and not
    every message has one. So the messages are sorted by the time at which they were dead-lettered,
    and then those whose numbers compare exchange places among themselves.
    """
    by_time = sorted(messages, key=lambda each: _number(each.received.attributes.sent_timestamp))
    places = defaultdict[tuple[str | None, str | None], list[int]](list)
    for place, message in enumerate(by_time):
        if _sequence_number(message):
            group = message.received.attributes.message_group_id
            places[message.source, group].append(place)
    ordered = list(by_time)
    for comparable in places.values():
        by_number = sorted((by_time[place] for place in comparable), key=_sequence_number)
        for place, message in zip(comparable, by_number, strict=True):
            ordered[place] = message
    return ordered


def in_rounds(items: Iterable[T], group_of: Callable[[T], str | None]) -> Iterator[list[T]]:
    """Yield the first item of every group, then the second of every group, and so on.

    An item that has no group is in the first round.
    """
    groups = defaultdict[str | int, deque[T]](deque)
    for position, item in enumerate(items):
        groups[group_of(item) or position].append(item)
    waiting = list(groups.values())
    while waiting:
        yield [members.popleft() for members in waiting]
        waiting = [members for members in waiting if members]


def _sequence_number(message: ScannedMessage) -> int:
    return _number(message.note_field("sequence_number"))


def _number(text: str | None) -> int:
    """Return the number in *text*, or 0 if it is missing or malformed."""
    return int(text) if text and NUMBER.fullmatch(text) else 0
