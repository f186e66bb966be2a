"""Sends that have been accepted, on their way to SQS in shared batches."""

from collections import deque
from dataclasses import dataclass

import trio

from .._core.errors import LifecycleError
from .._core.observations import Observe, Outcome, Stage
from .._core.supervision import Backoff
from .._core.waiting import Changes
from ..aws import AwsError
from ..aws._errors import Code, outcome_of
from ._queue import Queue
from ._wire import MAX_BATCH, MAX_BYTES, Entry

MOST_CALLS = 16
MOST_SENDS = 2000
MOST_BYTES = 32 * 2**20
ATTEMPTS = 4  # For an entry that fails in a call that succeeded. The client retries the rest.
AFTER_ERROR = Backoff(0.1, limit=2)


class Caller:
    """One call of `send` or `send_many`, which waits until its sends have results."""

    def __init__(self) -> None:
        self.pending = 1  # Its unanswered sends, and itself for as long as it may add more.
        self.first_failures: dict[str | None, int] = {}  # A position, for each FIFO group.
        self.answered = trio.Event()

    def count_down(self) -> None:
        self.pending -= 1
        if not self.pending:
            self.answered.set()


@dataclass(eq=False, slots=True)
class Send:
    """One message of a caller's. Its `result` becomes the ID that SQS gave it, or an error."""

    entry: Entry
    size: int
    group: str | None  # Only where it means an order.
    caller: Caller
    position: int = 0
    result: str | Exception = ""

    @property
    def stranded(self) -> bool:
        """Whether an earlier message of the same group and `send_many` has failed."""
        return self.caller.first_failures.get(self.group, self.position) < self.position


def take_batch(waiting: deque[Send], busy_groups: set[str]) -> list[Send]:
    """Remove the next batch from *waiting*. No send overtakes an earlier one of its group."""
    batch: list[Send] = []
    passed_over: list[Send] = []
    room = MAX_BYTES
    while waiting and len(batch) < MAX_BATCH:
        if waiting[0].group in busy_groups:
            passed_over.append(waiting.popleft())
        elif waiting[0].size <= room:
            room -= waiting[0].size
            batch.append(waiting.popleft())
        else:
            break
    waiting.extendleft(reversed(passed_over))
    return batch


class Outbox:
    """Never waits to fill a batch: sends share one if they come together or all calls are out."""

    def __init__(self, name: str, queue: Queue, observe: Observe) -> None:
        self.held: dict[Send, None] = {}
        self.closed = False
        self._name = name
        self._queue = queue
        self._observe = observe
        self._bytes = 0
        self._calls = 0
        self._waiting: deque[Send] = deque()
        self._busy_groups: set[str] = set()
        self._stirred = False
        self._work = Changes()
        self._room = Changes()
        self._door = trio.StrictFIFOLock()

    async def put(self, send: Send) -> None:
        """Accept *send*, first waiting in turn for room. Its caller hears of the result."""
        if self._door.locked() or not self._has_room():
            async with self._door:
                await self._room.wait_until(self._has_room)
        if self.closed:
            send.result = LifecycleError(f"{self._name} has closed, so the message was not sent")
            return
        send.caller.pending += 1
        self.held[send] = None
        self._bytes += send.size
        self._waiting.append(send)
        self._stir()

    async def run(self) -> None:
        try:
            async with trio.open_nursery() as nursery:
                while True:
                    await self._work.wait_until(lambda: self._stirred)
                    self._stirred = False
                    self._start_calls(nursery)
        finally:
            self.closed = True
            text = f"{self._name} closed before SQS had answered; the message may have arrived"
            self._fail(list(self.held), AwsError(text, code=Code.TIMEOUT))

    async def close(self) -> None:
        """Accept no more, and wait until all that was accepted has its result."""
        self.closed = True
        await self._room.wait_until(lambda: not self.held)

    def _has_room(self) -> bool:
        return len(self.held) < MOST_SENDS and self._bytes < MOST_BYTES

    def _stir(self) -> None:
        if not self._stirred:
            self._stirred = True
            self._work.notify()

    def _start_calls(self, nursery: trio.Nursery) -> None:
        while self._calls < MOST_CALLS and (batch := take_batch(self._waiting, self._busy_groups)):
            groups = {send.group for send in batch if send.group}
            self._calls += 1
            self._busy_groups |= groups
            nursery.start_soon(self._deliver, batch, groups)

    async def _deliver(self, batch: list[Send], groups: set[str]) -> None:
        began, attempt = trio.current_time(), 0
        batch = self._without_stranded(batch) if groups else batch
        while batch:
            if attempt:
                await trio.sleep(AFTER_ERROR.delay(attempt))
            attempt += 1
            batch = await self._attempt(batch, began, last=attempt == ATTEMPTS)
        self._calls -= 1
        self._busy_groups -= groups
        self._stir()

    def _without_stranded(self, batch: list[Send]) -> list[Send]:
        stranded = [send for send in batch if send.stranded]
        text = "it was not sent, because an earlier message of its group had failed"
        self._fail(stranded, AwsError(text, code="EarlierMessageFailed"))
        return [send for send in batch if send not in stranded]

    async def _attempt(self, batch: list[Send], began: float, *, last: bool) -> list[Send]:
        """Make one call, and return the sends to try again."""
        results = await self._queue.batch("SendMessageBatch", [send.entry for send in batch])
        seconds, sent = trio.current_time() - began, 0
        again: list[Send] = []
        overtaken: set[str] = set()  # A retry would land behind a later one of its group.
        for send, result in zip(reversed(batch), reversed(results), strict=True):
            if not isinstance(result, AwsError):
                sent += 1
                if send.group:
                    overtaken.add(send.group)
                self._answer(send, result.message_id)
            elif last or result.status != 200 or not result.retryable or send.group in overtaken:
                self._fail([send], result, seconds)
            else:
                again.insert(0, send)
        if sent:
            self._observe(Stage.SEND, Outcome.SUCCESS, seconds=seconds, count=sent)
        return self._without_stranded(again) if again else again

    def _fail(self, sends: list[Send], error: AwsError, seconds: float = 0) -> None:
        for send in sends:
            if send.group and not send.stranded:
                send.caller.first_failures[send.group] = send.position
            self._answer(send, error)
        if sends:
            self._observe(Stage.SEND, outcome_of(error), seconds=seconds, count=len(sends))

    def _answer(self, send: Send, result: str | Exception) -> None:
        del self.held[send]
        self._bytes -= send.size
        self._room.notify()
        send.result, send.entry = result, {}
        send.caller.count_down()
