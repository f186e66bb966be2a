"""An operator's queries. They block, and may run while consumers do."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import msgspec
from sqlalchemy import Connection, Table, func, select

from .. import ConfigError
from .._messaging.ledger import Key, KeyState
from .._messaging.limits import Settlement, Unparked
from . import _keys
from ._limits import MAX_COUNT, MAX_PER
from ._parked import ParkedMessages
from ._tables import Tables, waiters_key


@dataclass(frozen=True, kw_only=True)
class StoredLimit:
    """One limit. The names of the fields are the keys that --json prints.

    Attributes:
        limit: The number that applies, which is `override` if there is one, and else `in_code`.
        running: The permits that are held. A rate has none.
        waiting: The parked messages that no consumer has leased, and those that wait in memory.
    """

    name: str
    kind: Literal["concurrency", "rate"]
    limit: float
    per: float | None
    burst: int | None
    in_code: float
    override: float | None
    paused: bool
    running: int | None
    waiting: int


def list_limits(connection: Connection, tables: Tables) -> list[StoredLimit]:
    limits, keys, _, messages = tables
    now = _keys.read_clock(connection)
    held: Counter[Key] = Counter()
    running: Counter[str] = Counter()
    with_permits = select(limits.c.name).where(limits.c.per.is_(None))
    states = select(keys).where(keys.c.name.in_(with_permits) | (keys.c.name == ""))
    for row in connection.execute(states):
        holders = msgspec.json.decode(row.state, type=KeyState).holders.values()
        held[Key(row.name, row.key)] = total = sum(count for count, until in holders if until > now)
        running[row.name] += total
    is_free = messages.c.lease.is_(None) | (messages.c.due_at <= now)
    counts = select(messages.c.name, func.count()).where(is_free).group_by(messages.c.name)
    waiting = {name: count for name, count in connection.execute(counts)}  # noqa: C416
    return [
        StoredLimit(
            name=row.name,
            kind="concurrency" if row.per is None else "rate",
            limit=_plain(row.override or row.number),
            per=row.per and _plain(row.per),
            burst=None if row.per is None else row.burst,
            in_code=_plain(row.number),
            override=row.override and _plain(row.override),
            paused=row.paused,
            running=running[row.name] if row.per is None else None,
            waiting=waiting.get(row.name, 0) + held[waiters_key(row.name)],
        )
        for row in connection.execute(select(limits).order_by(limits.c.name))
    ]


def change_limit(connection: Connection, tables: Tables, name: str, **values: float | None) -> None:
    """Give the limit an `override` or `paused`, and have its parked messages looked at."""
    limits, lines = tables.limits, tables.lines
    _keys.begin(connection)
    _keys.lock(connection, [name])
    row = connection.execute(select(limits).where(limits.c.name == name)).first()
    if row is None:
        raise ConfigError(f"no consumer has used a limit named {name!r}; see `limits list`")
    if (number := values.get("override")) is not None:
        if row.per is None and not (1 <= number <= MAX_COUNT and number == int(number)):
            raise ConfigError(
                f"{name!r} needs a whole number, 1 to {MAX_COUNT:,}; for 0, use pause"
            )
        if row.per is not None and not 1 / MAX_PER <= number / row.per <= MAX_COUNT:
            raise ConfigError(f"{name!r} needs one a year to a million a second; for 0, use pause")
    connection.execute(limits.update().where(limits.c.name == name).values(**values))
    if row.per is not None and "override" in values:
        ratio = (number or row.number) / (row.override or row.number)
        _scale_levels(connection, tables.keys, name, row.burst, ratio)
    now = _keys.read_clock(connection)
    is_later = (lines.c.name == name, lines.c.due_at > now)
    connection.execute(lines.update().where(*is_later).values(due_at=now))


def _scale_levels(connection: Connection, keys: Table, name: str, burst: int, ratio: float) -> None:
    """Have the slots that were given ahead last as long at the new rate as at the old."""
    changed = []
    for row in connection.execute(select(keys).where(keys.c.name == name)):
        state = msgspec.json.decode(row.state, type=KeyState)
        if state.level > burst:
            state = msgspec.structs.replace(state, level=burst + (state.level - burst) * ratio)
            changed.append(row._asdict() | {"state": msgspec.json.encode(state).decode()})
    _keys.upsert(connection, keys, changed)


def queues_of(connection: Connection, tables: Tables, name: str) -> list[str]:
    """Return the queues of the messages that are parked under the limit *name*."""
    columns = tables.messages.c
    return list(connection.scalars(select(columns.queue).where(columns.name == name).distinct()))


def swap_parked(
    connection: Connection,
    tables: Tables,
    name: str,
    queue: str,
    settled: Sequence[Settlement],
    count: int,
) -> list[Unparked]:
    """Save what became of the *settled* messages, and lease *count* that come after them."""
    _keys.begin(connection)
    _keys.lock(connection, [queue])
    messages = ParkedMessages(connection, tables.messages, queue, _keys.read_clock(connection))
    messages.settle(settled)
    after = max((each.message.row for each in settled), default=0)
    return messages.lease_any(after, count, tables.messages.c.name == name)


def _plain(number: float) -> float:
    return int(number) if number == int(number) else number
