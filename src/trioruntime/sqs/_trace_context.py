"""The active OpenTelemetry span, as message attributes."""

import sys


def trace_attributes() -> dict[str, str]:
    """Return `traceparent`, and any `tracestate`, if a span is active."""
    trace = sys.modules.get("opentelemetry.trace")  # Unless it is loaded, none can be.
    carrier: dict[str, str] = {}
    if trace and trace.get_current_span().get_span_context().is_valid:
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        TraceContextTextMapPropagator().inject(carrier)
    return carrier
