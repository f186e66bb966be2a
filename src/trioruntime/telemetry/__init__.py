"""The runtime's stages for Prometheus and OpenTelemetry, traces, and context for log records."""

from ._log_context import LogContext
from ._opentelemetry import OpenTelemetryMetrics
from ._prometheus import PrometheusMetrics
from ._tracing import trace_messages

__all__ = ["LogContext", "OpenTelemetryMetrics", "PrometheusMetrics", "trace_messages"]
