"""The list that a batch handler gets from a FIFO queue. There is no I/O here.

Once a message has been retried or rejected, or has failed inside middleware, the later messages of
its group will run again after it. A handler that went on to them now would use them out of order.
A message that is kept from the handler gets the verdict `HELD_BACK`. Middleware can see that, and
no later verdict replaces it.
"""

from collections.abc import Container, Iterable, Iterator
from typing import Any

from ..._messaging.message import DELETE, Message
from .lease import Lease
from .redaction import related_errors
from .verdicts import HELD_BACK


class OutOfOrder(RuntimeError):
    """A handler has asked for the body of a message that is held back."""


class FifoMessage(Message[Any]):
    """A message of a batch, and the message of its group that comes just *before* it there.

    If it is held back, its body is refused. The exception is a handler that has used the body
    already, and is going through the list again to give verdicts.
    """

    __slots__ = ("_before", "_failed", "_is_revisited", "_lease", "_was_read")

    def __init__(
        self, lease: Lease, before: "FifoMessage | None", failed: Container[object]
    ) -> None:
        super().__init__(lease)
        self._lease = lease
        self._before = before
        self._failed = failed
        self._was_read = self._is_revisited = False

    @property
    def body(self) -> Any:
        self._refuse_if_held_back()
        self._was_read = True
        return self._body

    def ack(self, *, now: bool = False) -> None:
        if now and not self._was_read:
            self._refuse_if_held_back()
        super().ack(now=now)

    def _refuse_if_held_back(self) -> None:
        has_verdict = self.verdict is not None and self.verdict is not HELD_BACK
        may_read_again = self._was_read and (self._is_revisited or has_verdict)
        if not may_read_again and self._leave_out():
            raise OutOfOrder(
                f"message {self.id} must wait, because an earlier message of its FIFO group has "
                "been retried or rejected; loop once over the list that the handler was given, "
                "which leaves such messages out"
            )

    def _leave_out(self) -> bool:
        """Say whether the message is to be kept from the handler, and set its verdict to match."""
        is_held_back = self._is_held_back()
        if is_held_back and self.verdict in (None, DELETE):
            self._lease.replace_given(HELD_BACK)
        return is_held_back

    def _offer_again(self) -> None:
        """Undo `_leave_out`, as middleware may since have had the earlier message handled."""
        if self.verdict is HELD_BACK:
            self._lease.replace_given(None)

    def _note_revisit(self) -> None:
        self._is_revisited = True

    def _is_held_back(self) -> bool:
        before = self._before
        while before is not None and not before._will_run_again():
            before = before._before
        return before is not None

    def _will_run_again(self) -> bool:
        if self.verdict is None:
            return self._lease in self._failed
        return self.verdict is not DELETE


def fifo_messages(batch: list[Lease], failed: Container[Lease]) -> list[Message[Any]]:
    """Return the messages of *batch*. Middleware keeps those that have failed in *failed*."""
    messages: list[Message[Any]] = []
    latest: dict[str | None, FifoMessage] = {}
    for lease in batch:
        message = latest[lease.group] = FifoMessage(lease, latest.get(lease.group), failed)
        messages.append(message)
    return messages


class FifoBatch(list[Message[Any]]):
    """A list from which the first loop removes each message that is held back, as it gets there.

    Once the list has been read in any other way, it is left alone, because the handler may be
    pairing it with results.
    """

    def __init__(self, messages: list[Message[Any]]) -> None:
        for message in messages:
            if isinstance(message, FifoMessage):
                message._offer_again()
        # Middleware may have retried or rejected a message already.
        super().__init__(message for message in messages if not _leave_out(message))
        self._reads = 0

    def __getitem__(self, index: Any) -> Any:
        self._reads += 1
        return _revisit(super().__getitem__(index))

    def __iter__(self) -> Iterator[Message[Any]]:
        self._reads += 1
        return self._loop()

    def __reversed__(self) -> Iterator[Message[Any]]:
        return iter(self.copy()[::-1])

    def __add__(self, other: Any) -> Any:
        return self.copy() + other

    def __radd__(self, other: Any) -> Any:
        return other + self.copy()

    def copy(self) -> list[Message[Any]]:
        return list(self)

    def _loop(self) -> Iterator[Message[Any]]:
        position = 0
        while position < len(self):
            message = super().__getitem__(position)
            if self._reads == 1 and _leave_out(message):
                del self[position]
            else:
                yield _revisit(message)
                position += 1


def split_if_out_of_order(batch: list[Lease], errors: Iterable[BaseException | None]) -> None:
    """Have *batch* run again in smaller parts, if as a whole it would be refused every time."""
    if any(isinstance(each, OutOfOrder) for error in errors for each in related_errors(error)):
        for lease in batch:
            lease.limit_batch(len(batch))


def _leave_out(message: object) -> bool:
    return isinstance(message, FifoMessage) and message._leave_out()


def _revisit(item: Any) -> Any:
    """Return *item*, which the list is handing out, and note it if it is held back by now."""
    if isinstance(item, FifoMessage) and item._is_held_back():
        item._note_revisit()
    return item
