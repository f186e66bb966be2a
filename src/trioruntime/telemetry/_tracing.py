"""A span for each message, in the trace of its sender."""

from collections.abc import Awaitable, Callable
from typing import Any

from .._core.extras import needing_extra
from .._core.host import enclosing


async def trace_messages(message: Any, call_next: Callable[[Any], Awaitable[object]]) -> None:
    """Consumer middleware: run the handler in a span that continues the `traceparent` attribute.

    A batch's span links to each sender. A failure is recorded by its type alone, since an
    error's text may quote the body.
    """
    with needing_extra("otel", "trace_messages"):
        from opentelemetry import trace
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    def sender_of(each: Any) -> Any:
        carrier = {name: text for name, text in each.attributes.items() if isinstance(text, str)}
        return TraceContextTextMapPropagator().extract(carrier)

    batch = message if isinstance(message, list) else []
    senders = (trace.get_current_span(sender_of(each)).get_span_context() for each in batch)
    which = (
        {"messaging.batch.message_count": len(batch)}
        if batch
        else {"messaging.message.id": message.id}
    )
    inside = enclosing.get()
    with trace.get_tracer("trioruntime").start_as_current_span(
        f"process {inside[-1].name}" if inside else "process",
        context=None if batch else sender_of(message),
        links=[trace.Link(sender) for sender in senders if sender.is_valid],
        kind=trace.SpanKind.CONSUMER,
        attributes={
            "messaging.system": "aws_sqs",
            "messaging.operation.name": "process",
            "messaging.operation.type": "process",
            **which,
        },
        record_exception=False,
        set_status_on_exception=False,
    ) as span:
        try:
            await call_next(message)
        except Exception as error:
            span.set_attribute("error.type", type(error).__qualname__)
            span.set_status(trace.StatusCode.ERROR)
            raise
