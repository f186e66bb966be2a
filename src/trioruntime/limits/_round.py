"""The steps of one consumer's transaction. They block, and run wherever the database runs them.

The transaction locks the consumer's limits and its queue, so everything below is free of races.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import msgspec
from sqlalchemy import Connection, Executable, Table, func, select

from .._messaging.ledger import Answer, Key, Ledger, Quota
from .._messaging.limits import PERMIT_LIFE, Candidate, Reply, Round, Unparked
from . import _keys
from ._parked import ParkedMessages
from ._tables import Tables, consumers_key, waiters_key

# A rate's slot may be taken this many seconds ahead, which hides the time that transactions take.
HORIZON = 0.1

# A slot needs two transactions, and a slow database would lower the rate. A call that sleeps for a
# rate without a key keeps no other from running, so it may ask earlier. A call that needs several
# slots may not, because it uses them all at the time of the last.
KEYLESS_HORIZON = 0.5

# A line is looked at again after at most the first time, in seconds. One whose oldest messages have
# been leased waits for them to ask, or else for the second.
MAX_LINE_DELAY = 300
LEASED_LINE_DELAY = 1

# One transaction looks at this many more due lines than it has room for messages.
EXTRA_LINES = 100

# Counting stops here, since a count reads every row that it counts.
MAX_PARKED_COUNT = 100_000


@dataclass(frozen=True, kw_only=True)
class Member:
    """A consumer of *queue*, whose code has these *quotas*. *clock* is Trio's."""

    tables: Tables
    quotas: Mapping[str, Quota]
    queue: str
    holder: str
    clock: Callable[[], float]

    def lock(self, connection: Connection) -> None:
        _keys.lock(connection, [*self.quotas, self.queue])

    def ledger(
        self,
        quotas: Mapping[str, Quota],
        stored: _keys.StoredStates,
        now: float,
        *,
        has_one_slot: bool = False,
    ) -> Ledger:
        return Ledger(
            quotas,
            stored.states,
            holder=self.holder,
            now=now,
            life=PERMIT_LIFE,
            horizon=HORIZON,
            keyless_horizon=KEYLESS_HORIZON if has_one_slot else 0,
        )


def renew(connection: Connection, member: Member, keys: list[Key], rows: list[Unparked]) -> bool:
    """Extend what *member* holds and change nothing else. Say whether it still had all of that."""
    _keys.begin(connection)
    member.lock(connection)
    now = _keys.read_clock(connection)
    stored = _keys.StoredStates(connection, member.tables.keys, keys)
    ledger = member.ledger(member.quotas, stored, now)
    for key in keys:
        ledger.hold(key, ledger.held(key))
    stored.save(ledger, now)
    lost = ParkedMessages(connection, member.tables.messages, member.queue, now).renew(rows)
    return not lost and all(map(ledger.held, keys))


class Transaction:
    """Does *work* for *member*. Making one waits for the locks."""

    _ledger: Ledger

    def __init__(self, connection: Connection, member: Member, work: Round) -> None:
        self._connection = connection
        self._member = member
        self._tables = member.tables
        self._work = work
        _keys.begin(connection)
        parked = self._count_parked() if work.is_upkeep or work.is_leaving else None
        member.lock(connection)
        self._now = _keys.read_clock(connection)
        self._reply = Reply(read_at=member.clock(), quotas=self._read_quotas(), parked=parked)
        self._messages = ParkedMessages(connection, self._tables.messages, member.queue, self._now)
        # The `since` of the queue's lines that have been read, and those that are to be looked at.
        self._lines: dict[Key, float] = {}
        self._to_visit: dict[Key, None] = {}

    def run(self) -> Reply:
        work, reply, now = self._work, self._reply, self._now
        self._messages.settle(work.settled)
        reply.lost.extend(self._messages.renew(work.renewed))
        next_due = self._next_due() if work.room and not work.is_leaving else math.inf
        ids = self._read_due() if next_due <= now else []

        presence = consumers_key(self._member.queue)
        census = self._census() if work.is_upkeep or work.is_leaving else {}
        asked = {key for each in work.candidates for key in each.request.keys}
        keys = {*work.held, *asked, *work.watched, *self._lines, *census}
        stored = _keys.StoredStates(self._connection, self._tables.keys, keys)
        ledger = self._member.ledger(reply.quotas, stored, now, has_one_slot=work.has_one_slot)
        self._ledger = ledger
        for key, count in census.items():
            ledger.hold(key, 0 if work.is_leaving else count)
        self._read_lines(asked, freed=self._save_counts())
        self._decide()
        reply.rooms.update((key, ledger.room(key, since)) for key, since in work.watched.items())

        ids += self._visit_lines(0 if work.is_leaving else work.room - len(ids))
        reply.unparked.extend(self._messages.lease(dict.fromkeys(ids, 0)))
        is_last = work.is_leaving and not ledger.has_other_holders(presence)
        if is_last and work.room:
            reply.unparked.extend(self._messages.lease_any(work.after, work.room))
        if len(ids) >= work.room or work.is_leaving:
            next_due = math.inf
        elif next_due <= now or self._to_visit or work.settled:
            next_due = self._next_due()
        stored.save(ledger, now)
        if work.is_upkeep:
            _keys.purge(self._connection, self._tables.keys, now)
        return replace(
            reply, next_due=next_due - now, parked_change=self._messages.change, is_last=is_last
        )

    def _census(self) -> dict[Key, int]:
        """Return what the consumer tells others of itself, which expires as a permit does."""
        waiting = {waiters_key(name): self._work.waiting[name] for name in self._member.quotas}
        return {consumers_key(self._member.queue): 1, **waiting}

    def _count_parked(self) -> int:
        columns = self._tables.messages.c
        rows = select(columns.queue).where(columns.queue == self._member.queue)
        count = select(func.count()).select_from(rows.limit(MAX_PARKED_COUNT).subquery())
        return self._connection.execute(count).scalar_one()

    def _read_quotas(self) -> dict[str, Quota]:
        quotas = dict(self._member.quotas)
        query = _overrides(self._tables.limits, *quotas)
        for name, override, paused in self._connection.execute(query):
            number = override or quotas[name].number
            quotas[name] = quotas[name]._replace(number=number, is_paused=paused)
        return quotas

    def _next_due(self) -> float:
        """Return when the queue's next line or row is due."""
        found = self._connection.execute(_due_times(self._tables, self._member.queue)).one()
        return min((time for time in found if time is not None), default=math.inf)

    def _read_due(self) -> list[int]:
        """Read the lines that are due, and return the IDs of the rows that are."""
        columns = self._tables.lines.c
        query = select(*columns["name", "key", "since"]).order_by(columns.due_at)
        query = query.where(columns.queue == self._member.queue, columns.due_at <= self._now)
        for name, key, since in self._connection.execute(
            query.limit(self._work.room + EXTRA_LINES)
        ):
            self._lines[Key(name, key)] = since
            self._to_visit[Key(name, key)] = None
        return self._messages.due(self._work.room)

    def _save_counts(self) -> set[Key]:
        """Write how many permits the consumer has, and return the keys of which it has fewer."""
        freed = set()
        for key, count in self._work.held.items():
            before = self._ledger.held(key)
            if before > count:
                freed.add(key)
            elif before < count:
                self._reply.lapsed.add(key)
            self._ledger.hold(key, count)
        return freed

    def _read_lines(self, asked: set[Key], freed: set[Key]) -> None:
        """Read the queue's lines for these keys, and make every line of a *freed* key due."""
        woken = []
        keys = sorted(key for key in asked | freed if key.value)
        for row in _keys.rows_of(self._connection, self._tables.lines, keys):
            key = Key(row.name, row.key)
            if row.queue == self._member.queue:
                self._lines[key] = row.since
            if key not in freed:
                continue
            if row.queue == self._member.queue:
                self._to_visit[key] = None
            elif row.due_at > self._now:
                woken.append(row._asdict() | {"due_at": self._now})
        _keys.upsert(self._connection, self._tables.lines, woken)

    def _decide(self) -> None:
        """Answer the candidates, and park those that a key refuses."""
        candidates = self._work.candidates
        requests = []
        for request, received, _ in candidates:
            if isinstance(received, Unparked):
                # It has had its turn. Two lines could otherwise pass it to each other for ever.
                requests.append(request)
                self._to_visit.update({key: None for key in request.keys if key in self._lines})
            else:
                behind = [*request.behind, *(key for key in request.keys if key in self._lines)]
                requests.append(msgspec.structs.replace(request, behind=behind))
        parked: list[tuple[Candidate, Answer]] = []
        started = []
        for candidate, answer in zip(candidates, self._ledger.decide(requests), strict=True):
            key = answer.refused_by
            if key is not None and key.value and candidate.request.group is None:
                parked.append((candidate, answer))
                if answer.since < self._lines.get(key, math.inf):
                    self._lines[key] = answer.since
                    self._to_visit[key] = None
                self._reply.answers.append(msgspec.structs.replace(answer, is_parked=True))
                continue
            if key is None and not candidate.request.is_probe:
                started.append(candidate)
            self._reply.answers.append(answer)
        self._messages.park(parked)
        self._messages.count_tries(started)

    def _visit_lines(self, room: int) -> list[int]:
        """Return the IDs of up to *room* messages that may run, and say when each line is due."""
        asking = Counter(
            candidate.received.line
            for candidate, answer in zip(self._work.candidates, self._reply.answers, strict=True)
            if isinstance(candidate.received, Unparked)
            and (answer.is_parked or not answer.refused_by)
        )
        ids: list[int] = []
        changed, emptied = [], []
        for key in self._to_visit:
            row = {"name": key.name, "key": key.value, "queue": self._member.queue}
            since = self._lines[key]
            # The messages of a limit that the code no longer has may all run.
            is_known = key.name in self._reply.quotas
            free, delay = self._ledger.room(key, since) if is_known else (math.inf, 0)
            if free:
                free -= self._work.unstarted[key] - asking[key]
                count = int(min(free, room - len(ids)))
                delay = LEASED_LINE_DELAY if count >= free else 0
                if count > 0:
                    found = self._messages.first_in_line(key, count + 1)
                    ids += [each.id for each in found[:count]]
                    if len(found) <= count:
                        emptied.append(row)
                        continue
                    since = found[count].since
            changed.append(
                {**row, "since": since, "due_at": self._now + min(delay, MAX_LINE_DELAY)}
            )
        _keys.upsert(self._connection, self._tables.lines, changed)
        _keys.delete(self._connection, self._tables.lines, emptied)
        return ids


@_keys.built_once
def _overrides(limits: Table, *names: str) -> Executable:
    return select(*limits.c["name", "override", "paused"]).where(limits.c.name.in_(names))


@_keys.built_once
def _due_times(tables: Tables, queue: str) -> Executable:
    earliest = (
        select(func.min(each.c.due_at)).where(each.c.queue == queue, each.c.due_at.is_not(None))
        for each in (tables.lines, tables.messages)
    )
    return select(*(each.scalar_subquery() for each in earliest))
