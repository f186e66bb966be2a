"""The key under which the inbox records an event. Keys are stored, so these rules never change."""

import hashlib
import re
from typing import Any

from ..sqs import Message
from ..sqs._event_ids import notification_in, sender_id_of

DIGEST_PREFIX = "sha256:"

# PostgreSQL refuses a NUL, and an index entry of more than about 2,700 bytes. Neither database
# takes a lone surrogate. A key of up to 200 printable ASCII characters is safe as it is.
PLAIN_KEY = re.compile(r"[ -~]{1,200}")


def default_key(message: Message[Any]) -> str:
    """Return the event's ID, or else the ID that stays the same over the most deliveries."""
    received = message._delivery.received
    sns = notification_in(received.body)
    return sender_id_of(received) or (sns and (sns.sender_id or sns.message_id)) or message.id


def storable(key: str) -> str:
    """Return *key* itself, or its digest if it is long or odd. Different keys stay different."""
    # A key that looks like a digest is hashed too, or it could equal the digest of another key.
    if PLAIN_KEY.fullmatch(key) and not key.startswith(DIGEST_PREFIX):
        return key
    return DIGEST_PREFIX + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
