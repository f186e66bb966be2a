"""Decides whether a message may begin under its limits. There is no I/O here.

The same code decides for a limit in this process and for one in a database. The caller loads the
state of some keys, lets a `Ledger` change it, and saves it.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec

# A message that has waited this many seconds longer than another is ahead of it, on any replica.
# Without that margin, every permit would wait for the replica whose turn it is.
PATIENCE = 1

# A free permit is kept for the message that is ahead for this many seconds. The others ask again
# at the second interval.
KEEP_TIME = 1
KEPT_INTERVAL = 0.1

# The seconds for which an idle key remembers that a message waits for it.
WAITER_MEMORY = 30

# Times are floats, so a rate's slot that is this many seconds away counts as due.
ROUNDING = 1e-5


class Key(NamedTuple):
    """One key of the limit *name*. A limit without a key function has only the empty *value*."""

    name: str
    value: str


class Quota(NamedTuple):
    """At most *number* handlers at once or, with *per*, that many starts in *per* seconds."""

    number: float
    per: float | None = None
    burst: int = 1
    is_paused: bool = False


class KeyState(msgspec.Struct, omit_defaults=True):
    """What is known of one key. Its JSON is a stored format.

    Attributes:
        holders: For each consumer, how many permits it has and when they expire.
        level: The starts that a rate had not yet made up for at the time `level_at`.
        oldest: Since when the message that has waited longest has been waiting.
        kept_until: Until when a free permit is kept for that message.
    """

    holders: dict[str, tuple[int, float]] = {}
    level: float = 0
    level_at: float = 0
    oldest: float | None = None
    kept_until: float | None = None


class Request(msgspec.Struct, kw_only=True):
    """One message's request for all of its *keys*.

    Attributes:
        since: When it began to wait for each key that has refused it before.
        behind: The keys for which earlier messages wait, so that it must wait too.
        group: Its FIFO group. A refusal holds for the group's later requests too.
        is_probe: Whether another limit has refused it already, so that it takes nothing.
    """

    keys: list[Key]
    since: Mapping[Key, float]
    behind: Collection[Key] = ()
    group: str | None = None
    is_probe: bool = False


class Answer(msgspec.Struct, kw_only=True):
    """The message may begin in *delay* seconds, unless a key has refused it *since* that time."""

    refused_by: Key | None = None
    since: float = 0
    delay: float = 0
    is_parked: bool = False


class Room(NamedTuple):
    """How many more messages may begin. If none may, that lasts *delay* seconds at most."""

    free: int
    delay: float


class Ledger:
    """Changes *states* on behalf of the consumer *holder*, at the time *now*.

    Args:
        life: The seconds after which the holder's permits expire.
        horizon: How many seconds ahead a rate's slot may be taken.
        keyless_horizon: The same for a rate without a key, if that is longer. It does not apply
            while another message is ahead, whose consumer may not have it.
    """

    def __init__(
        self,
        quotas: Mapping[str, Quota],
        states: dict[Key, KeyState],
        *,
        holder: str,
        now: float,
        life: float,
        horizon: float,
        keyless_horizon: float = 0,
    ) -> None:
        self._quotas = quotas
        self._states = states
        self._holder = holder
        self._now = now
        self._life = life
        self._horizon = horizon
        self._keyless_horizon = max(horizon, keyless_horizon)
        self._used: set[Key] = set()

    def decide(self, requests: Iterable[Request]) -> list[Answer]:
        """Give each request all of its keys, or none."""
        answers = []
        refused_groups: dict[str | None, Answer] = {}
        for request in requests:
            answer = refused_groups.get(request.group) or self._refusal(request)
            if answer is None:
                answer = Answer() if request.is_probe else self._take(request)
            elif request.group is not None:
                refused_groups[request.group] = answer
            answers.append(answer)
        return answers

    def room(self, key: Key, since: float) -> Room:
        """Return the room for a message that has waited *since* then, and note if it must wait."""
        quota, state, now = self._quotas[key.name], self._state(key), self._now
        if quota.is_paused:
            return Room(0, math.inf)
        is_behind = state.oldest is not None and state.oldest < since - PATIENCE
        if quota.per is None:
            free = int(quota.number) - sum(count for count, _ in state.holders.values())
            delay = min((until for _, until in state.holders.values()), default=now) - now
        else:
            interval = quota.per / quota.number
            horizon = self._horizon if key.value or is_behind else self._keyless_horizon
            delay = (self._level(key) + 1 - quota.burst) * interval - horizon
            free = math.floor((ROUNDING - delay) / interval) + 1
        if free > 0 and is_behind:
            if state.kept_until is None:
                state = self._change(key, kept_until=now + KEEP_TIME)
            if now < (state.kept_until or 0):
                return Room(free - 1, KEPT_INTERVAL)
            self._change(key, oldest=None, kept_until=None)
        if free <= 0 and (state.oldest is None or since <= state.oldest):
            self._change(key, oldest=since, kept_until=None)
        return Room(max(0, free), max(0, delay))

    def held(self, key: Key) -> int:
        """Return how many permits of *key* the holder has."""
        return self._state(key).holders.get(self._holder, (0, 0))[0]

    def has_other_holders(self, key: Key) -> bool:
        return bool(self._state(key).holders.keys() - {self._holder})

    def hold(self, key: Key, count: int) -> None:
        """Record that the holder has *count* permits, and renew them. This can be repeated."""
        holders = self._state(key).holders | {self._holder: (count, self._now + self._life)}
        if not count:
            del holders[self._holder]
        self._change(key, holders=holders)

    def spent_until(self, key: Key) -> float:
        """Return when a rate will have made up for the starts so far."""
        quota = self._quotas[key.name]
        return self._now + (self._level(key) * quota.per / quota.number if quota.per else 0)

    def undo(self, key: Key, count: int = 1, spent_until: float = math.inf) -> None:
        """Give back *count* permits, or slots of a rate that were not used.

        *spent_until* is from when the slots were taken. Those that time has given back since then
        are not given back again, because other messages may have used them.
        """
        quota = self._quotas[key.name]
        if quota.per is None:
            self.hold(key, self.held(key) - count)
        else:
            slots = min(count, max(0, spent_until - self._now) * quota.number / quota.per)
            self._change(key, level=max(0, self._level(key) - slots), level_at=self._now)

    def expiries(self) -> Iterator[tuple[Key, float]]:
        """Yield each key that was used, with the time from which its state may be forgotten."""
        for key in self._used:
            state, quota = self._states[key], self._quotas.get(key.name)
            times = [until for _, until in state.holders.values()]
            if quota is not None and quota.per is not None:
                times.append(state.level_at + state.level * quota.per / quota.number)
            if state.oldest is not None:
                times.append(self._now + WAITER_MEMORY)
            yield key, max(times, default=self._now)

    def _refusal(self, request: Request) -> Answer | None:
        for key in request.keys:
            since = request.since.get(key, self._now)
            if key in request.behind or not self.room(key, since).free:
                # The other keys must not be kept for a message that cannot use them.
                self._end_waits(request, but=key)
                return Answer(refused_by=key, since=since)
        return None

    def _take(self, request: Request) -> Answer:
        delay = 0.0
        for key in request.keys:
            quota = self._quotas[key.name]
            if quota.per is None:
                self.hold(key, self.held(key) + 1)
            else:
                level = self._level(key) + 1
                self._change(key, level=level, level_at=self._now)
                delay = max(delay, (level - quota.burst) * quota.per / quota.number)
        self._end_waits(request, but=None)
        return Answer(delay=delay if delay > ROUNDING else 0)

    def _end_waits(self, request: Request, *, but: Key | None) -> None:
        for key in request.keys:
            oldest = self._state(key).oldest
            if key != but and oldest is not None and request.since.get(key, self._now) <= oldest:
                self._change(key, oldest=None, kept_until=None)

    def _level(self, key: Key) -> float:
        quota, state = self._quotas[key.name], self._state(key)
        assert quota.per is not None
        # A database's clock can be set back.
        elapsed = max(0, self._now - state.level_at)
        return max(0, state.level - elapsed * quota.number / quota.per)

    def _state(self, key: Key) -> KeyState:
        if key not in self._used:
            self._used.add(key)
            state = self._states.setdefault(key, KeyState())
            live = {name: each for name, each in state.holders.items() if each[1] > self._now}
            self._states[key] = msgspec.structs.replace(state, holders=live)
        return self._states[key]

    def _change(self, key: Key, **fields: object) -> KeyState:
        state = self._states[key] = msgspec.structs.replace(self._state(key), **fields)
        return state
