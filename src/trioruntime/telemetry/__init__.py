"""The runtime's stages for Prometheus and OpenTelemetry, traces, Sentry, and context for logs."""

from ._log_context import LogContext
from ._opentelemetry import OpenTelemetryMetrics
from ._prometheus import PrometheusMetrics
from ._sentry import SentryIntegration
from ._tracing import trace_messages

__all__ = [
    "LogContext",
    "OpenTelemetryMetrics",
    "PrometheusMetrics",
    "SentryIntegration",
    "trace_messages",
]
