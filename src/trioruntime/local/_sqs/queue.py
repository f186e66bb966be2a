"""A queue as a test sees it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import trio

from ..._core.errors import describe
from ..._core.settings import Settings, is_number
from .._account import ACCOUNT_ID, Account
from .content import Attribute, Content
from .desk import Desk
from .lineup import StandardLineup, State
from .store import Store

LEVELS = ("visible", "hidden", "delayed")
TOTALS = ("sent", "received", "acked", "redriven")

_settings = Settings("LocalQueue")


class WaitTimeout(AssertionError):
    """A queue did not reach the counts that `LocalQueue.wait_for` was given."""


@dataclass(frozen=True, kw_only=True)
class QueueStatistics:
    """The first three are current levels, and the rest are totals.

    `sent` leaves out what was deduplicated, and includes what another queue redrove to this one.
    """

    visible: int
    hidden: int
    delayed: int
    sent: int
    received: int
    acked: int
    redriven: int


@dataclass(frozen=True, kw_only=True)
class LocalMessage:
    """A snapshot of a message in a queue."""

    id: str
    body: str
    attributes: Mapping[str, str | bytes]
    group: str | None
    receive_count: int
    visible: bool


class LocalQueue:
    """Made by `LocalAws`. Its methods make no call, so they meet no latency and no fault."""

    def __init__(self, account: Account, name: str, store: Store) -> None:
        self.name = name
        self.arn = store.arn
        self._account = account
        self._store = store
        self._desk = Desk(account, store)
        self._created_at = self._modified_at = account.clock.now()

    def __repr__(self) -> str:
        return f"<LocalQueue {self.name!r}>"

    @property
    def url(self) -> str:
        return f"{self._account.url}/{ACCOUNT_ID}/{self.name}"

    def send(
        self,
        body: object,
        *,
        attributes: Mapping[str, str | bytes | float] | None = None,
        group: str | None = None,
        dedup_id: str | None = None,
        delay: int | None = None,
    ) -> str:
        """Add a message and return its id. A `str` goes as it is, and anything else as JSON.

        On a FIFO queue a missing *dedup_id* gets a fresh one, so the message is never dropped as
        a repeat. Raises `ValueError` where SQS would refuse.
        """
        if dedup_id is None and self._store.settings.fifo:
            dedup_id = self._account.new_id()
        content = Content(
            message_body=body if isinstance(body, str) else msgspec.json.encode(body).decode(),
            message_attributes={name: _attribute(v) for name, v in (attributes or {}).items()},
            message_group_id=group,
            message_deduplication_id=dedup_id,
            delay_seconds=None if delay is None else _settings.whole("delay", delay, 0),
        )
        now = self._store.catch_up()
        sent = self._desk.send(content, now)
        self._store.changed(now)
        return sent.id

    def statistics(self) -> QueueStatistics:
        self._store.catch_up()
        return QueueStatistics(
            **{name: self._store.levels[State[name.upper()]] for name in LEVELS},
            **{name: self._store.totals[name] for name in TOTALS},
        )

    def messages(self) -> list[LocalMessage]:
        """Return every message that is still in the queue, in order of sending."""
        self._store.catch_up()
        return [
            LocalMessage(
                id=each.id,
                body=each.content.message_body,
                attributes={name: a.value for name, a in each.content.message_attributes.items()},
                group=each.content.message_group_id,
                receive_count=each.receive_count,
                visible=each.state is State.VISIBLE,
            )
            for each in self._store.messages.values()
        ]

    async def wait_for(self, *, timeout: float | None = None, **counts: int) -> None:
        """Wait until each total is at least, and each level exactly, what *counts* gives.

        Raises:
            WaitTimeout: After *timeout* seconds: by default 20, or an hour of virtual time.
        """
        if not counts or counts.keys() - {*LEVELS, *TOTALS}:
            raise TypeError(f"wait_for takes some of {LEVELS + TOTALS}, got {tuple(counts)}")
        await trio.lowlevel.checkpoint()
        if timeout is None:
            is_virtual = hasattr(trio.lowlevel.current_clock(), "autojump_threshold")
            timeout = 3600 if is_virtual else 20
        with trio.move_on_after(timeout):
            while not self._has_reached(counts):
                await self._store.wait_for_change()
            return
        if not self._has_reached(counts):
            self._give_up_on(counts, timeout)

    def duplicate(self, id: str) -> None:
        """Give a hidden message to the next poll too, as a standard queue can.

        Its old receipt handle works until then, and is stale afterwards.
        """
        store = self._store
        if not isinstance(store.lineup, StandardLineup):
            raise ValueError(f"the queue {self.name!r} is FIFO, and so delivers no duplicates")
        now = store.catch_up()
        message = next((each for each in store.messages.values() if each.id == id), None)
        if message is None or message.state is not State.HIDDEN:
            raise ValueError(f"the queue {self.name!r} has no hidden message with the id {id!r}")
        store.lineup.offer(message)
        store.changed(now)

    def _has_reached(self, counts: Mapping[str, int]) -> bool:
        actual = vars(self.statistics())
        return all(
            actual[name] == count if name in LEVELS else actual[name] >= count
            for name, count in counts.items()
        )

    def _give_up_on(self, counts: Mapping[str, int], timeout: float) -> NoReturn:
        wanted = ", ".join(f"{name}={count}" for name, count in counts.items())
        text = (
            f"the queue {self.name!r} did not reach {wanted} within {timeout:g} s; "
            f"it has {self.statistics()}"
        )
        record = self._account.last_error
        cause = record.exc_info[1] if record and record.exc_info else None
        if record:
            text += f"; the last error was: {record.getMessage()}"
        if cause:
            text += f": {describe(cause)}"
        raise WaitTimeout(text) from cause


def _attribute(value: object) -> Attribute:
    if isinstance(value, bytes):
        return Attribute("Binary", binary_value=value)
    if isinstance(value, str):
        return Attribute("String", value)
    if not is_number(value):
        _settings.refuse("an attribute", "a str, bytes or a number", type(value))
    return Attribute("Number", str(value))
