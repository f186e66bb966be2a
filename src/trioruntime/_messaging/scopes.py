"""Keeps the inbox handlers of one `Router` from taking each other's events for duplicates.

A handler with no `name` records its events in the scope of its queue. If two have keys of their
own, such as an order's ID, then "paid" and "shipped" for one order would count as one event.
"""

from collections import Counter
from collections.abc import Hashable, Iterable

from .. import ConfigError

# This is an attribute of the handler, so that a decorator with `functools.wraps` keeps it.
MARK = "_keyed_in_queue_scope"


def mark_keyed_in_queue_scope(handler: object, table: Hashable) -> None:
    """Note that *handler* writes keys of the user's own to *table*, in the scope of its queue."""
    setattr(handler, MARK, (table, id(handler)))


def refuse_shared_scope(handlers: Iterable[object]) -> None:
    """Raise `ConfigError` if two different *handlers* have been marked with the same table."""
    marks = {mark for handler in handlers if isinstance(mark := getattr(handler, MARK, 0), tuple)}
    if any(count > 1 for count in Counter(table for table, _ in marks).values()):
        raise ConfigError(
            "Router: several inbox.once handlers have a key= and no name=, so one would skip "
            "another's event with the same key; give each a name= of its own. If they are meant "
            "to share their records, or their keys always differ, give each the queue's name"
        )
