"""SQS's rules for sending, deleting and hiding one message."""

import hashlib
import re
from functools import partial

from .._account import TIME_TOLERANCE, Account
from .._deduplication import RecentSends, SendResult
from .._service import ErrorReply, check_range, invalid, missing
from .content import Content, check
from .ordering import State, StoredMessage
from .settings import MAX_VISIBILITY
from .store import Store

# A receipt handle names the queue, the message, and which receive of that message issued it.
HANDLE = re.compile(
    "receipt-(?P<queue>[0-9]{1,20})-(?P<message>[0-9]{1,20})-(?P<receive>[0-9]{1,20})"
)

# The reason that SQS gives for a receipt handle that is no longer current.
EXPIRED = "The receipt handle has expired"


def stale_handle(reason: str) -> ErrorReply:
    error, in_batch = invalid("ReceiptHandle", reason), ErrorReply("ReceiptHandleIsInvalid", reason)
    return ErrorReply(error.code, str(error), in_batch=in_batch)


class MessageOperations:
    """The operations on single messages of one queue.

    The caller calls `Store.catch_up` before them and `Store.notify_changed` after them. A batch
    does so only once, so that a waiting poll sees all of its entries together.
    """

    def __init__(self, account: Account, store: Store) -> None:
        self._account = account
        self._store = store
        self._queue_serial = account.next_serial()
        self._recent_sends = RecentSends()

    def send(self, content: Content, now: float) -> SendResult:
        settings = self._store.settings
        check(content, settings.max_bytes)
        if settings.fifo:
            return self._send_fifo(content, now)
        if content.message_deduplication_id is not None:
            raise invalid("MessageDeduplicationId", "It is only for FIFO queues")
        delay = settings.delay if content.delay_seconds is None else content.delay_seconds
        return self._add(content, now, delay)

    def check_fifo_ids(self, content: Content) -> None:
        """Raise `ErrorReply` if the queue is FIFO, and *content* lacks an id that it needs."""
        settings = self._store.settings
        if not settings.fifo:
            return
        if content.message_group_id is None:
            raise missing("MessageGroupId")
        if content.message_deduplication_id is None and not settings.dedup_by_content:
            reason = "It is required unless the queue has ContentBasedDeduplication"
            raise invalid("MessageDeduplicationId", reason)

    def handle_of(self, message: StoredMessage) -> str:
        return f"receipt-{self._queue_serial}-{message.serial}-{message.receives_here}"

    def delete(self, handle: str) -> None:
        message, is_latest = self._look_up(handle)
        if message is None:
            # SQS reports success for a message that has already been deleted.
            return
        self._check_not_expired(message, is_latest)
        # A standard queue reports success for an older handle, but keeps the message.
        if is_latest:
            self._store.acknowledge(message)

    def change_visibility(self, handle: str, seconds: int, now: float) -> None:
        check_range("VisibilityTimeout", seconds, 0, MAX_VISIBILITY)
        message, is_latest = self._look_up(handle)
        if message is None:
            gone = "Message does not exist or is not available for visibility timeout change"
            raise stale_handle(gone)
        # A standard queue obeys an older handle too, and hides a message that is visible again.
        self._check_not_expired(message, is_latest)
        # The limit counts from the receive, however often the timeout has been extended.
        if now + seconds > message.received_at + MAX_VISIBILITY + TIME_TOLERANCE:
            reason = f"Total VisibilityTimeout is beyond the limit of {MAX_VISIBILITY} seconds"
            raise invalid("VisibilityTimeout", reason)
        self._store.hide(message, now + seconds)

    def _check_not_expired(self, message: StoredMessage, is_latest: bool) -> None:
        """On a FIFO queue, a handle lasts only while its receive keeps the message hidden."""
        if self._store.settings.fifo and not (is_latest and message.state is State.HIDDEN):
            raise stale_handle(EXPIRED)

    def _look_up(self, handle: str) -> tuple[StoredMessage | None, bool]:
        """Return the message if it is still here, and whether *handle* is its latest."""
        match = HANDLE.fullmatch(handle)
        if not match or int(match["queue"]) != self._queue_serial:
            text = "The receipt handle is not valid for this queue."
            raise ErrorReply("ReceiptHandleIsInvalid", text, status=404)
        message = self._store.messages.get(int(match["message"]))
        # Receives are numbered from 1, so a message that was never received has no valid handle.
        receive_number = int(match["receive"])
        if message is None or not 1 <= receive_number <= message.receives_here:
            return None, False
        return message, receive_number == message.receives_here

    def _add(
        self, content: Content, now: float, delay: int, dedup_id: str | None = None
    ) -> SendResult:
        sent = SendResult(self._account.new_id(), self._account.next_serial(), now)
        message = StoredMessage(
            id=sent.id, serial=sent.serial, content=content, sent_at=now, dedup_id=dedup_id
        )
        self._store.add(message, now, delay)
        return sent

    def _send_fifo(self, content: Content, now: float) -> SendResult:
        settings = self._store.settings
        self.check_fifo_ids(content)
        if content.delay_seconds:
            raise invalid("DelaySeconds", "On a FIFO queue, only the queue can have a delay")
        body = content.message_body.encode()
        dedup_id = content.message_deduplication_id or hashlib.sha256(body).hexdigest()
        dedup_scope = content.message_group_id if settings.dedup_by_group else None
        add = partial(self._add, content, now, settings.delay, dedup_id)
        return self._recent_sends.send_once((dedup_scope, dedup_id), now, add)
