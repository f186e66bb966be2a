"""An in-process stand-in for AWS, for tests and local development."""

from ._access import Denial
from ._faults import Fault
from ._gateway import Call
from ._local import LocalAws
from ._logs import LogEvent
from ._metrics import MetricDatum
from ._s3.bucket import LocalBucket
from ._sns.topic import LocalTopic
from ._sqs.queue import LocalMessage, LocalQueue, QueueStatistics, WaitTimeout

__all__ = [
    "Call",
    "Denial",
    "Fault",
    "LocalAws",
    "LocalBucket",
    "LocalMessage",
    "LocalQueue",
    "LocalTopic",
    "LogEvent",
    "MetricDatum",
    "QueueStatistics",
    "WaitTimeout",
]
