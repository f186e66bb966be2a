"""Sends the messages of many tasks in shared batch calls.

A task makes a `SendRequest`, gives each of its messages to `BatchSender.put`, and waits on the
request. `BatchSender.run` packs the waiting messages into batches and makes the calls. Every
message that `put` accepts gets exactly one result, even if the sender is cancelled.

The messages of a FIFO group keep their order because of four rules:

- A message whose payload is not yet uploaded holds back the rest of its group (`WaitingMessages`).
- A group is in at most one batch at a time, including that batch's retries (`WaitingMessages`).
- A batch holds one message of a group, because its entries fail independently. Without
  `strict_order` it holds several, and one that a later one has overtaken is not retried.
- Once a message has failed, the later messages of its group and request that have not been sent
  fail too (`PendingMessage.follows_failure`).
"""

import copy
from collections import OrderedDict, deque
from collections.abc import Awaitable, Callable, Sequence

import trio

from .. import Backoff, LifecycleError, Outcome, Stage
from ..aws import AwsError
from ..aws._errors import Code
from ..lowlevel import Notifier, Observe
from .calls import EntryResult
from .pending import PendingMessage, Upload, WaitingMessages
from .wire import Entry

# How many batches one sender has in flight. Further messages wait, and so fill later batches.
MAX_CALLS = 16

# How many payloads one sender uploads at once.
MAX_UPLOADS = 8

# `put` waits while this many messages, or this many bytes of them, have no result yet.
MAX_PENDING_MESSAGES = 2000
MAX_PENDING_BYTES = 32 * 2**20

# How often to try an entry that fails in a call that succeeds, and how long to wait in between.
# A call that fails as a whole is not tried again here, because the client has already done that.
MAX_ATTEMPTS = 4
RETRY_BACKOFF = Backoff(0.1, limit=2)

# The codes with which SQS and SNS refuse a message for what it holds. Any other code is an outage
# or a fault of the set-up, such as a missing permission, queue or KMS key.
MESSAGE_FAULTS = (
    "BatchRequestTooLong",
    "InvalidAttributeName",
    "InvalidAttributeValue",
    "InvalidMessageContents",
    "InvalidParameter",
    "InvalidParameterValue",
    "MissingParameter",
    "ParameterValueInvalid",
    "ValidationException",
)


class BatchSender:
    """Packs messages into batches, sends them, and retries the entries that fail.

    It never waits to fill a batch. Messages share one if they arrive together, or while
    `MAX_CALLS` batches are in flight.

    Args:
        name: The name of the component that owns the sender, for errors.
        send_batch: Makes one batch call. See `ResolvedTarget.send`.
        service: The service's name as errors should spell it, such as `"SQS"`.
        max_bytes: How many bytes one call may hold.
        strict_order: Whether a call holds at most one message of each FIFO group.
        observe: Is told of every result, under `Stage.SEND`.
    """

    def __init__(
        self,
        name: str,
        send_batch: Callable[[Sequence[Entry]], Awaitable[Sequence[EntryResult]]],
        *,
        service: str,
        max_bytes: int,
        strict_order: bool,
        observe: Observe,
    ) -> None:
        self._name = name
        self._send_batch = send_batch
        self._service = service
        self._observe = observe
        self.closed = False

        # The accepted messages that have no result yet, as an ordered set.
        # Invariant: each of them waits for a batch, or is in that of one `_deliver` task.
        self._pending: dict[PendingMessage, None] = {}
        # Invariant: this is the sum of the sizes of the messages in `_pending`.
        self._pending_bytes = 0
        self._waiting = WaitingMessages(max_bytes=max_bytes, strict_order=strict_order)

        # How many `_deliver` tasks there are.
        self._calls = 0

        # How many `_upload` tasks there are, and the uploads that have not begun, oldest first.
        self._uploads = 0
        self._to_upload: deque[tuple[PendingMessage, Upload]] = deque()

        # `_wake` sets the flag and `run` clears it, so a wake-up that comes before `run` is
        # waiting is not lost.
        self._wake_requested = False
        self._wakeup = Notifier()
        self._emptied = Notifier()
        # The messages for which `put` is waiting, oldest first, each with the event that ends
        # that wait. Invariant: this is empty whenever there is room, or the sender has closed.
        self._blocked: OrderedDict[PendingMessage, trio.Event] = OrderedDict()

    @property
    def pending_count(self) -> int:
        """How many accepted messages have no result yet."""
        return len(self._pending)

    async def put(self, message: PendingMessage) -> None:
        """Accept *message*, first waiting for room. If there is room, this is no checkpoint.

        If the sender has closed, the message gets a `LifecycleError` as its result.
        """
        if self.closed:
            self._refuse(message)
        elif self._has_room():
            self._accept(message)
        else:
            decided = self._blocked[message] = trio.Event()
            try:
                await decided.wait()
            finally:
                # The message is still there only if this task was cancelled.
                self._blocked.pop(message, None)

    async def run(self) -> None:
        """Send batches until cancelled. Then fail the messages that still have no result."""
        try:
            async with trio.open_nursery() as nursery:
                while True:
                    await self._wakeup.wait_until(lambda: self._wake_requested)
                    self._wake_requested = False
                    self._start_uploads(nursery)
                    self._start_calls(nursery)
        finally:
            # The nursery has exited, so none of its tasks can give these a second result.
            self._stop_accepting()
            self._to_upload.clear()
            text = (
                f"{self._name} closed before {self._service} had answered; "
                "the message may have arrived"
            )
            self._fail(list(self._pending), AwsError(text, code=Code.TIMEOUT))

    async def close(self) -> None:
        """Accept no more messages, and wait until each accepted one has its result.

        `run` must keep running until this returns.
        """
        self._stop_accepting()
        await self._emptied.wait_until(lambda: not self._pending)

    def _accept(self, message: PendingMessage) -> None:
        message.request.add_one()
        self._pending[message] = None
        self._pending_bytes += message.size
        self._waiting.add(message)
        if message.upload is not None:
            self._to_upload.append((message, message.upload))
        self._wake()

    def _refuse(self, message: PendingMessage) -> None:
        message.refuse(LifecycleError(f"{self._name} has closed, so the message was not sent"))

    def _stop_accepting(self) -> None:
        self.closed = True
        while self._blocked:
            message, decided = self._blocked.popitem(last=False)
            self._refuse(message)
            decided.set()

    def _has_room(self) -> bool:
        return len(self._pending) < MAX_PENDING_MESSAGES and self._pending_bytes < MAX_PENDING_BYTES

    def _wake(self) -> None:
        """Make `run` look for batches. Messages that are put before it next runs can share one."""
        if not self._wake_requested:
            self._wake_requested = True
            self._wakeup.notify()

    def _start_uploads(self, nursery: trio.Nursery) -> None:
        while self._to_upload and self._uploads < MAX_UPLOADS:
            self._uploads += 1
            nursery.start_soon(self._upload, *self._to_upload.popleft())

    async def _upload(self, message: PendingMessage, upload: Upload) -> None:
        """Make *message* ready to send, or fail it."""
        began = trio.current_time()
        try:
            if message.follows_failure:
                raise _earlier_message_failed()
            entry, size = await upload()
        except AwsError as error:
            self._waiting.discard_upload(message)
            # The traceback's frames hold the payload, which a result would keep in memory.
            self._fail([message], copy.copy(error), trio.current_time() - began)
        else:
            self._pending_bytes += size - message.size
            message.set_uploaded(entry, size)
            self._waiting.mark_uploaded(message)
            self._accept_blocked()
        self._uploads -= 1
        self._wake()

    def _start_calls(self, nursery: trio.Nursery) -> None:
        while self._calls < MAX_CALLS and (batch := self._waiting.take_batch()):
            self._calls += 1
            nursery.start_soon(self._deliver, batch)

    async def _deliver(self, batch: list[PendingMessage]) -> None:
        """Give every message of *batch* its result, and then free its groups."""
        began = trio.current_time()
        # A dict keeps the groups in the batch's order, so that they take turns.
        groups = dict.fromkeys(message.group for message in batch if message.group)
        if groups:
            batch = self._drop_after_failures(batch)
        await self._send_with_retries(batch, began)
        # This needs no `finally`: the task is cancelled only when `run` ends for good.
        self._calls -= 1
        for group in groups:
            self._waiting.release(group)
        self._wake()

    async def _send_with_retries(self, batch: list[PendingMessage], began: float) -> None:
        attempts = 0
        while batch:
            if attempts > 0:
                await trio.sleep(RETRY_BACKOFF.delay(attempts))
            attempts += 1
            batch = await self._attempt(batch, began, is_last=attempts >= MAX_ATTEMPTS)

    def _drop_after_failures(self, batch: list[PendingMessage]) -> list[PendingMessage]:
        """Fail the messages that follow a failure in their group, and return the others."""
        dropped = [message for message in batch if message.follows_failure]
        self._fail(dropped, _earlier_message_failed())
        return [message for message in batch if message not in dropped]

    async def _attempt(
        self, batch: list[PendingMessage], began: float, *, is_last: bool
    ) -> list[PendingMessage]:
        """Make one call, and return the messages to try again."""
        results = await self._send_batch([message.entry for message in batch])
        if len(batch) > 1 and _refuses_whole_call(results[0]):
            # The service does not say which message it objects to, so each is sent alone. They go
            # one after another, which keeps the order of their groups.
            for message in batch:
                await self._send_with_retries(self._drop_after_failures([message]), began)
            return []
        seconds = trio.current_time() - began
        sent_count = 0
        to_retry: list[PendingMessage] = []
        too_large: list[PendingMessage] = []
        # If a later message of a group was sent, a retry of an earlier one would arrive behind it
        # and break FIFO order. Going through the batch backwards finds the later one first.
        groups_sent_later: set[str] = set()
        for message, result in zip(reversed(batch), reversed(results), strict=True):
            if not isinstance(result, AwsError):
                sent_count += 1
                if message.group:
                    groups_sent_later.add(message.group)
                self._finish(message, result.message_id)
            elif message.group in groups_sent_later:
                self._fail([message], result, seconds)
            elif _is_retryable_entry(result) and not is_last:
                to_retry.insert(0, message)
            elif message.can_shrink and result.matches(*MESSAGE_FAULTS):
                # A message shrinks at most twice, so these tries need no other limit.
                to_retry.insert(0, message)
                too_large.append(message)
            else:
                self._fail([message], result, seconds)
        if sent_count:
            self._observe(Stage.SEND, Outcome.SUCCESS, seconds=seconds, count=sent_count)
        for message in too_large:
            if error := await self._shrink(message):
                to_retry.remove(message)
                self._fail([message], error, trio.current_time() - began)
        if to_retry:
            # An earlier message of the same group may just have failed for good.
            to_retry = self._drop_after_failures(to_retry)
        return to_retry

    async def _shrink(self, message: PendingMessage) -> AwsError | None:
        """Make a refused *message* smaller for another try, or return why that failed."""
        if message.remove_optional is not None:
            message.shrink()
        elif message.fallback is not None:
            try:
                entry, size = await message.fallback()
            except AwsError as error:
                # The traceback's frames hold the payload, which a result would keep in memory.
                return copy.copy(error)
            self._pending_bytes += size - message.size
            message.set_uploaded(entry, size)
        return None

    def _fail(self, messages: list[PendingMessage], error: AwsError, seconds: float = 0) -> None:
        for message in messages:
            if message.group:
                message.request.record_failure(message.group, message.position)
            self._finish(message, error)
        if messages:
            self._observe(Stage.SEND, error.outcome, seconds=seconds, count=len(messages))

    def _finish(self, message: PendingMessage, result: str | Exception) -> None:
        del self._pending[message]
        self._pending_bytes -= message.size
        if not self._pending:
            self._emptied.notify()
        message.finish(result)
        if self._blocked:
            self._accept_blocked()

    def _accept_blocked(self) -> None:
        # The room is filled here and not by the tasks that wait for it. They would run one by one
        # and in any order, and batches would leave half empty in the meantime.
        while self._blocked and self._has_room():
            oldest, decided = self._blocked.popitem(last=False)
            self._accept(oldest)
            decided.set()


def _is_retryable_entry(error: AwsError) -> bool:
    """Say whether *error* is one entry's own, in a call that succeeded, and may not recur."""
    return error.status == 200 and error.retryable


def _refuses_whole_call(result: EntryResult) -> bool:
    """Say whether *result* is the error of a call that was refused for one of its messages."""
    return isinstance(result, AwsError) and result.status != 200 and result.matches(*MESSAGE_FAULTS)


def _earlier_message_failed() -> AwsError:
    text = "it was not sent, because an earlier message of its group had failed"
    return AwsError(text, code="EarlierMessageFailed")
