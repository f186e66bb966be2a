"""Logs and metrics for CloudWatch, with every event either delivered or counted as dropped."""

from ._base import (
    ShippingOptions,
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
    "ShippingOptions",
    "ShippingStatistics",
    "ShutdownFlushTimeout",
    "ShutdownObservation",
    "ShutdownOutcome",
    "ShutdownPolicy",
]
