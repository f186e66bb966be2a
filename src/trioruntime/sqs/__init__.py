"""Consuming from SQS and publishing to it."""

from ._consumer.batch_consumer import BatchConsumer
from ._consumer.consumer import Consumer, ConsumerStatistics
from ._consumer.options import ConsumerOptions, OnInterrupt, OnLeaseLost
from ._content import InvalidMessage
from ._dead_letters import DeadLetter
from ._handlers.decoders import DecodeError
from ._handlers.envelopes import EventBridge, S3Event, S3Record, Sns
from ._handlers.routes import Router
from ._message import Action, Message, Verdict
from ._outgoing import Outgoing
from ._publisher import Publisher
from ._send_results import PublishError

__all__ = [
    "Action",
    "BatchConsumer",
    "Consumer",
    "ConsumerOptions",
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
