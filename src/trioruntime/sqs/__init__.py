"""Consuming from SQS and publishing to it."""

from ._batch import BatchConsumer
from ._bodies import DecodeError
from ._consumer import Consumer, ConsumerStatistics
from ._dead_letters import DeadLetter
from ._envelopes import EventBridge, S3Event, S3Record, Sns
from ._message import Action, Message, Verdict
from ._options import OnInterrupt, OnLeaseLost
from ._outgoing import InvalidMessage, Outgoing
from ._publisher import Publisher, PublishError
from ._router import Router

__all__ = [
    "Action",
    "BatchConsumer",
    "Consumer",
    "ConsumerStatistics",
    "DeadLetter",
    "DecodeError",
    "EventBridge",
    "InvalidMessage",
    "Message",
    "OnInterrupt",
    "OnLeaseLost",
    "Outgoing",
    "PublishError",
    "Publisher",
    "Router",
    "S3Event",
    "S3Record",
    "Sns",
    "Verdict",
]
