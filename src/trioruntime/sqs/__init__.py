"""Consuming from SQS and publishing to it."""

from .._messaging.content import InvalidMessage
from .._messaging.decoders import DecodeError
from .._messaging.envelopes import EventBridge, S3Event, S3Record, Sns
from .._messaging.message import Action, Message, Verdict
from .._messaging.outgoing import Outgoing
from .._messaging.routes import Router
from .._messaging.send_results import PublishError
from ._blocking_publisher import BlockingPublisher
from ._consumer.batch_consumer import BatchConsumer
from ._consumer.consumer import Consumer, ConsumerStatistics
from ._consumer.options import ConsumerOptions, OnInterrupt, OnLeaseLost
from ._dead_letters import DeadLetter
from ._publisher import Publisher

__all__ = [
    "Action",
    "BatchConsumer",
    "BlockingPublisher",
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
