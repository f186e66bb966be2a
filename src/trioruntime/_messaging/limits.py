"""What a consumer knows of a limit, and what it exchanges with the database of its shared limits.

A consumer runs one transaction at a time. It sends everything that has come up since the last one
as a `Round`, and gets a `Reply`. The SQL is in `trioruntime.limits`.
"""

import abc
import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import Component
from .ledger import Answer, Key, Quota, Request, Room
from .message import Message
from .wire import Received

# The seconds after which the database forgets a permit, or the lease of a parked message, unless it
# is renewed. With the time that another replica needs to notice, that is within 30 seconds.
PERMIT_LIFE = 27

KeyFunction = Callable[[Message[Any]], object]

_serials = itertools.count(1)


class Limit:
    """The base of `Concurrency` and `Rate`.

    Attributes:
        _name: A shared limit's name. Any other limit gets one that no shared limit can have.
        _database: The component that holds a shared limit.
    """

    def __init__(
        self,
        quota: Quota,
        key: KeyFunction | None = None,
        database: Component | None = None,
        name: str | None = None,
    ) -> None:
        self._quota = quota
        self._key = key
        self._database = database
        self._name = name if name and database is not None else f"#{next(_serials)}"

    async def _open_store(self, shared: Sequence["Limit"], queue: str) -> "Store":
        """Prepare the database of the *shared* limits, of which this is one, for a consumer."""
        raise NotImplementedError


class Unparked(Received, kw_only=True):
    """A parked message that a consumer has leased. Its receipt handle is the lease's token.

    It has the mark of a copy, which holds the message's first ID and its tries.

    Attributes:
        line: The key that it has waited for, *since* that time of the database's clock.
        waited: The seconds since it was parked.
        delay: The seconds that are left of the delay of a retry.
    """

    row: int
    line: Key
    since: float
    waited: float
    delay: float


class Candidate(NamedTuple):
    """A message that asks to begin its try number *attempt*. It is parked if its key refuses."""

    request: Request
    received: Received
    attempt: int


class Settlement(NamedTuple):
    """A leased row is due again in *delay* seconds, with *tries* in all. `None` deletes it."""

    message: Unparked
    delay: float | None
    tries: int = 0


@dataclass(kw_only=True)
class Round:
    """What one transaction is to do. Doing it twice does no harm.

    Attributes:
        held: How many permits the consumer has of each key that has changed or is to be renewed.
        watched: The keys for which messages wait in memory, each with the oldest one's time.
        renewed: The leased rows, if they are to be renewed.
        room: How many parked messages to lease.
        unstarted: For each key, how many rows the consumer has leased and not begun.
        waiting: For each limit's name, how many messages wait in memory.
        has_one_slot: Whether each call needs at most one slot of one rate.
        is_upkeep: Whether to save `waiting`, count the parked messages, and purge idle keys.
        is_leaving: Whether the consumer has stopped. If it was the last of its queue, it leases
            rows after the ID *after*, to send them back to the queue.
    """

    held: dict[Key, int] = field(default_factory=dict)
    candidates: list[Candidate] = field(default_factory=list)
    watched: dict[Key, float] = field(default_factory=dict)
    settled: list[Settlement] = field(default_factory=list)
    renewed: list[Unparked] = field(default_factory=list)
    room: int = 0
    unstarted: Counter[Key] = field(default_factory=Counter)
    waiting: Counter[str] = field(default_factory=Counter)
    has_one_slot: bool = False
    is_upkeep: bool = False
    is_leaving: bool = False
    after: int = 0


@dataclass(kw_only=True)
class Reply:
    """The result of a `Round`.

    Attributes:
        read_at: The time of Trio's clock from which the delays count.
        lapsed: The keys whose permits the database no longer had.
        lost: The leased rows that it no longer had.
        next_due: In how many seconds more parked messages may be ready.
        parked: How many messages of the queue were parked before this round, if they were counted.
        parked_change: By how many this round has changed that number.
        is_last: Whether the consumer is leaving, and its queue has no other.
    """

    read_at: float
    quotas: dict[str, Quota]
    answers: list[Answer] = field(default_factory=list)
    rooms: dict[Key, Room] = field(default_factory=dict)
    lapsed: set[Key] = field(default_factory=set)
    lost: list[Unparked] = field(default_factory=list)
    unparked: list[Unparked] = field(default_factory=list)
    next_due: float = math.inf
    parked: int | None = None
    parked_change: int = 0
    is_last: bool = False


class Store(abc.ABC):
    """One consumer's use of the database that holds its shared limits."""

    @abc.abstractmethod
    async def exchange(self, work: Round) -> Reply:
        """Do *work* in one transaction.

        Raises:
            ServiceError: It failed, or it is not known whether it did.
        """

    @abc.abstractmethod
    def renew_without_trio(self, keys: list[Key], rows: list[Unparked]) -> bool:
        """Renew permits and leases from another thread, and say whether all were. This blocks."""
