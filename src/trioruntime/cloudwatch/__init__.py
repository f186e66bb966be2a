"""Logs and metrics for CloudWatch, with every event either delivered or counted as dropped."""

from ._logs import CloudWatchLogs
from ._metrics import CloudWatchMetrics
from ._shipper import ShippingStatistics
from ._shutdown import ShutdownFlushTimeout, ShutdownObservation, ShutdownOutcome, ShutdownPolicy

__all__ = [
    "CloudWatchLogs",
    "CloudWatchMetrics",
    "ShippingStatistics",
    "ShutdownFlushTimeout",
    "ShutdownObservation",
    "ShutdownOutcome",
    "ShutdownPolicy",
]
