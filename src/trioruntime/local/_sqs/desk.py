"""SQS's rules for sending, deleting and hiding one message."""

import hashlib
import re
from collections import OrderedDict
from typing import NamedTuple

from .._account import SLACK, Account
from .._service import Refusal, invalid, missing, within
from .content import Content, check
from .lineup import State, Stored
from .settings import MAX_VISIBILITY
from .store import Store

DEDUP_WINDOW = 300
HANDLE = re.compile("receipt-([0-9]{1,20})-([0-9]{1,20})-([0-9]{1,20})")
EXPIRED = "The receipt handle has expired"


class Sent(NamedTuple):
    id: str
    serial: int
    at: float


class Desk:
    """The caller catches the store up first, and tells it afterwards that it has changed."""

    def __init__(self, account: Account, store: Store) -> None:
        self._account = account
        self._store = store
        self._serial = next(account.serials)
        self._recent: OrderedDict[tuple[str | None, str], Sent] = OrderedDict()

    def send(self, content: Content, now: float) -> Sent:
        settings = self._store.settings
        check(content, settings.max_bytes)
        if settings.fifo:
            return self._send_once(content, now)
        if content.message_deduplication_id is not None:
            raise invalid("MessageDeduplicationId", "It is only for FIFO queues")
        delay = settings.delay if content.delay_seconds is None else content.delay_seconds
        return self._add(content, now, delay)

    def handle_of(self, message: Stored) -> str:
        return f"receipt-{self._serial}-{message.serial}-{message.receipts}"

    def delete(self, handle: str) -> None:
        message, latest = self._look_up(handle)
        if message is None:
            return
        if self._store.settings.fifo and not (latest and message.state is State.HIDDEN):
            raise invalid("ReceiptHandle", EXPIRED)
        if latest:
            self._store.remove(message)
            self._store.totals["acked"] += 1

    def change_visibility(self, handle: str, seconds: int, now: float) -> None:
        within("VisibilityTimeout", seconds, 0, MAX_VISIBILITY)
        message, latest = self._look_up(handle)
        if message is None or not latest:
            gone = "Message does not exist or is not available for visibility timeout change"
            raise invalid("ReceiptHandle", EXPIRED if message else gone)
        if message.state is not State.HIDDEN:
            raise Refusal("MessageNotInflight", "The message is not in flight.")
        if now + seconds > message.received_at + MAX_VISIBILITY + SLACK:
            reason = f"Total VisibilityTimeout is beyond the limit of {MAX_VISIBILITY} seconds"
            raise invalid("VisibilityTimeout", reason)
        self._store.hide(message, now + seconds)

    def _look_up(self, handle: str) -> tuple[Stored | None, bool]:
        """Return the message if it is still here, and whether *handle* is its latest."""
        match = HANDLE.fullmatch(handle)
        if not match or int(match[1]) != self._serial:
            text = "The receipt handle is not valid for this queue."
            raise Refusal("ReceiptHandleIsInvalid", text, status=404)
        message = self._store.messages.get(int(match[2]))
        return message, message is not None and 0 < int(match[3]) == message.receipts

    def _add(self, content: Content, now: float, delay: int, dedup_id: str | None = None) -> Sent:
        sent = Sent(self._account.new_id(), next(self._account.serials), now)
        message = Stored(
            id=sent.id, serial=sent.serial, content=content, sent_at=now, dedup_id=dedup_id
        )
        self._store.add(message, now, delay)
        return sent

    def _send_once(self, content: Content, now: float) -> Sent:
        settings = self._store.settings
        if content.message_group_id is None:
            raise missing("MessageGroupId")
        if content.delay_seconds:
            raise invalid("DelaySeconds", "On a FIFO queue, only the queue can have a delay")
        dedup_id = content.message_deduplication_id or self._dedup_id_of(content.message_body)
        while self._recent and next(iter(self._recent.values())).at + DEDUP_WINDOW <= now:
            self._recent.popitem(last=False)
        key = (content.message_group_id if settings.dedup_by_group else None, dedup_id)
        if key not in self._recent:
            self._recent[key] = self._add(content, now, settings.delay, dedup_id)
        return self._recent[key]

    def _dedup_id_of(self, body: str) -> str:
        if not self._store.settings.dedup_by_content:
            reason = "It is required unless the queue has ContentBasedDeduplication"
            raise invalid("MessageDeduplicationId", reason)
        return hashlib.sha256(body.encode()).hexdigest()
