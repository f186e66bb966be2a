"""A span for each message, in the trace of its sender."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any

from .._core.extras import needing_extra
from ..lowlevel import current_component

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.trace import SpanContext

# The fields of an X-Ray header, which may come in any order and among others.
XRAY_ROOT = re.compile(r"\bRoot=1-([0-9a-fA-F]{8})-([0-9a-fA-F]{24})\b")
XRAY_PARENT = re.compile(r"\bParent=([0-9a-fA-F]{16})\b")


async def trace_messages(message: Any, call_next: Callable[[Any], Awaitable[object]]) -> None:
    """Consumer middleware: run the handler in a span of its sender's trace, with its baggage.

    The trace is looked for in the message's attributes, then in those of an SNS envelope, and then
    in `AWSTraceHeader`. A batch's span links to each sender. A failure is recorded by its type
    alone, since an error's text may quote the body.
    """
    with needing_extra("otel", "trace_messages"):
        from opentelemetry import context, trace

    attributes: dict[str, str | int] = {
        "messaging.system": "aws_sqs",
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
    }
    consumer = current_component()
    if queue_name := getattr(consumer, "queue_name", None):
        attributes["messaging.destination.name"] = queue_name
    if isinstance(message, list):
        # A span has only one parent, and the messages of a batch may come from many traces.
        parent = context.get_current()
        attributes["messaging.batch.message_count"] = len(message)
        linked = [
            _span_in(_propagated_context(member)) or _xray_span(member.trace_header)
            for member in message
        ]
    else:
        parent = _propagated_context(message)
        attributes["messaging.message.id"] = message.id
        linked = []
        if _span_in(parent) is None and (sender := _xray_span(message.trace_header)):
            if sender.trace_flags.sampled:
                parent = trace.set_span_in_context(trace.NonRecordingSpan(sender), parent)
            else:
                # AWS adds an unsampled header even where X-Ray is not in use. The default sampler
                # would drop every span that had it as a parent.
                linked = [sender]

    # Starting a span makes only the span current. Attaching the context does so for its baggage.
    token = context.attach(parent)
    try:
        with trace.get_tracer("trioruntime").start_as_current_span(
            "process" if consumer is None else f"process {consumer.name}",
            links=[trace.Link(each) for each in linked if each],
            kind=trace.SpanKind.CONSUMER,
            attributes=attributes,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                await call_next(message)
            except Exception as error:
                span.set_attribute("error.type", type(error).__qualname__)
                span.set_status(trace.StatusCode.ERROR)
                raise
    finally:
        context.detach(token)


def _propagated_context(message: Any) -> Context:
    """Return the current context, with the sender's span or with none, and the sender's baggage."""
    from opentelemetry import trace

    found = _extract(message.attributes, trace.set_span_in_context(trace.INVALID_SPAN))
    if _span_in(found) is None:
        found = _extract(_sns_attributes(message.raw), found)
    return found


def _extract(attributes: Mapping[str, object], base: Context) -> Context:
    """Return *base* with what the global propagator finds in *attributes*."""
    carrier = {name: value for name, value in attributes.items() if isinstance(value, str)}
    if not carrier:
        return base
    from opentelemetry import propagate

    found = propagate.extract(carrier, base)
    if "traceparent" in carrier and _span_in(found) is None:
        # The sender may use the W3C format though this program's propagator doesn't.
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        found = TraceContextTextMapPropagator().extract(carrier, found)
    return found


def _span_in(context: Context) -> SpanContext | None:
    from opentelemetry import trace

    span = trace.get_current_span(context).get_span_context()
    return span if span.is_valid else None


def _sns_attributes(body: str) -> dict[str, object]:
    """Return the attributes in *body* if it is an SNS envelope, whatever the handler asks for."""
    if '"MessageAttributes"' not in body:
        return {}
    try:
        envelope = json.loads(body.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return {}
    match envelope:
        case {"Type": "Notification", "TopicArn": str(), "MessageAttributes": dict(attributes)}:
            return {
                name: attribute.get("Value")
                for name, attribute in attributes.items()
                if isinstance(attribute, dict)
            }
    return {}


def _xray_span(header: str | None) -> SpanContext | None:
    """Return the span that an X-Ray *header* names, or `None` if it names none."""
    if not header:
        return None
    root = XRAY_ROOT.search(header)
    parent = XRAY_PARENT.search(header)
    if not (root and parent):
        return None
    from opentelemetry.trace import SpanContext, TraceFlags

    flags = TraceFlags(TraceFlags.SAMPLED if "Sampled=1" in header else TraceFlags.DEFAULT)
    span = SpanContext(int(root[1] + root[2], 16), int(parent[1], 16), True, flags)
    return span if span.is_valid else None
