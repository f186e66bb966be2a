"""Consuming from SQS and publishing to it."""

from ._bodies import DecodeError
from ._consumer import Consumer, ConsumerStatistics
from ._message import Message
from ._options import OnInterrupt, OnLeaseLost
from ._outgoing import InvalidMessage, Outgoing
from ._publisher import Publisher, PublishError

__all__ = [
    "Consumer",
    "ConsumerStatistics",
    "DecodeError",
    "InvalidMessage",
    "Message",
    "OnInterrupt",
    "OnLeaseLost",
    "Outgoing",
    "PublishError",
    "Publisher",
]
