"""Logs and metrics for CloudWatch, with every event either delivered or counted as dropped."""

from ._base import (
    ShippingStatistics,
    ShutdownFlushTimeout,
    ShutdownObservation,
    ShutdownOutcome,
    ShutdownPolicy,
)
from ._logs import CloudWatchLogs
from ._metrics import CloudWatchMetrics

__all__ = [
    "CloudWatchLogs",
    "CloudWatchMetrics",
    "ShippingStatistics",
    "ShutdownFlushTimeout",
    "ShutdownObservation",
    "ShutdownOutcome",
    "ShutdownPolicy",
]
