"""The keys under which the inbox records an event. A key that was ever stored must still count."""

import hashlib
import re
from typing import Any

from .._messaging.event_ids import notification_in, sender_id_of
from ..sqs import Message

DIGEST_PREFIX = "sha256:"

# PostgreSQL refuses a NUL, and an index entry of more than about 2,700 bytes. Neither database
# takes a lone surrogate. A key of up to 200 printable ASCII characters is safe as it is.
PLAIN_KEY = re.compile(r"[ -~]{1,200}")


def default_keys(message: Message[Any]) -> list[str]:
    """Return the event's ID, and then any other key under which release 0.1 records the message.

    That release knows neither EventBridge's ID nor that of a copy's original. Its key is written
    and not only looked for, because its replicas may be running beside this one.
    """
    received = message._delivery.received
    if sender_id := sender_id_of(received):
        return [sender_id]
    sns = notification_in(received.body)
    sns_id = sns and (sns.sender_id or sns.message_id)
    earlier = [sns_id] if sns_id else [received.first_id, received.message_id]
    # Every replica writes the keys in this order, so two copies of an event cannot deadlock.
    return list(dict.fromkeys([message.event_id, *earlier]))


def storable(key: str) -> str:
    """Return *key* itself, or its digest if it is long or odd. Different keys stay different."""
    # A key that looks like a digest is hashed too, or it could equal the digest of another key.
    if PLAIN_KEY.fullmatch(key) and not key.startswith(DIGEST_PREFIX):
        return key
    return DIGEST_PREFIX + hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
