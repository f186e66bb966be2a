"""The keys under which the inbox records an event. A key that was ever stored must still count."""

from typing import Any

from .._messaging.event_ids import notification_in, sender_id_of
from ..sqs import Message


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
