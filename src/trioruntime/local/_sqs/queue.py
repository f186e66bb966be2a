"""`LocalQueue`, through which a test fills and inspects a queue."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import msgspec
import trio

from ..._core.validation import is_number
from ...lowlevel import Validator, describe_error
from .._account import ACCOUNT_ID, Account
from .content import Attribute, Content
from .operations import MessageOperations
from .ordering import StandardOrder, State
from .store import Store

# The fields of `QueueStatistics`. A level can rise and fall, and a total only rises.
LEVELS = ("visible", "hidden", "delayed")
TOTALS = ("sent", "received", "acked", "redriven")

# The default timeouts of `wait_for`, in seconds. Virtual time passes at no cost, so its timeout is
# long enough for many visibility timeouts and retry delays.
REAL_TIME_TIMEOUT = 20
VIRTUAL_TIME_TIMEOUT = 3600

_validator = Validator("LocalQueue")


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
    """Made by `LocalAws`. Its methods send no request, so latency and faults do not apply."""

    def __init__(self, account: Account, name: str, store: Store) -> None:
        self.name = name
        self.arn = store.arn
        # These three are hidden from users, but the other modules of this package read them.
        self._account = account
        self._store = store
        self._operations = MessageOperations(account, store)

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
            message_body=to_body(body),
            message_attributes=to_attributes(attributes, _validator),
            message_group_id=group,
            message_deduplication_id=dedup_id,
            delay_seconds=None if delay is None else _validator.whole("delay", delay, 0),
        )
        return self._add(content)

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
            timeout = VIRTUAL_TIME_TIMEOUT if is_virtual else REAL_TIME_TIMEOUT
        with trio.move_on_after(timeout):
            while not self._has_reached(counts):
                await self._store.wait_for_change()
            return
        # The counts may have been reached at the same instant as the timeout.
        if not self._has_reached(counts):
            self._raise_timeout(counts, timeout)

    def duplicate(self, id: str) -> None:
        """Give a hidden message to the next poll too, as a standard queue can.

        Its old receipt handle works until then, and is stale afterwards.
        """
        store = self._store
        if not isinstance(store.order, StandardOrder):
            raise ValueError(f"the queue {self.name!r} is FIFO, and so delivers no duplicates")
        now = store.catch_up()
        message = next((each for each in store.messages.values() if each.id == id), None)
        if message is None or message.state is not State.HIDDEN:
            raise ValueError(f"the queue {self.name!r} has no hidden message with the id {id!r}")
        store.order.offer(message)
        store.notify_changed(now)

    def _add(self, content: Content) -> str:
        """Add a message and return its id. A topic's subscription delivers through this too."""
        now = self._store.catch_up()
        sent = self._operations.send(content, now)
        self._store.notify_changed(now)
        return sent.id

    def _has_reached(self, counts: Mapping[str, int]) -> bool:
        actual = vars(self.statistics())
        return all(
            actual[name] == count if name in LEVELS else actual[name] >= count
            for name, count in counts.items()
        )

    def _raise_timeout(self, counts: Mapping[str, int], timeout: float) -> NoReturn:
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
            text += f": {describe_error(cause)}"
        raise WaitTimeout(text) from cause


def to_body(body: object) -> str:
    return body if isinstance(body, str) else msgspec.json.encode(body).decode()


def to_attributes(
    values: Mapping[str, object] | None, validator: Validator
) -> dict[str, Attribute]:
    return {name: _to_attribute(value, validator) for name, value in (values or {}).items()}


def _to_attribute(value: object, validator: Validator) -> Attribute:
    if isinstance(value, bytes):
        return Attribute("Binary", binary_value=value)
    if isinstance(value, str):
        return Attribute("String", value)
    if not is_number(value):
        validator.refuse("an attribute", "a str, bytes or a number", type(value))
    return Attribute("Number", str(value))
