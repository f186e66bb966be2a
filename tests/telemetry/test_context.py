import logging

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from trioruntime import App
from trioruntime.sqs import Consumer, Outgoing, Publisher
from trioruntime.telemetry import LogContext, trace_messages


@pytest.fixture
def spans(monkeypatch):
    exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)
    return exporter.get_finished_spans


async def test_a_handler_continues_the_trace_of_its_sender(local_aws, spans, autojump_clock):
    async def handler(message):
        active.append(trace.get_current_span().get_span_context().trace_id)
        if message.receive_count == 1:
            raise ValueError(message.body)

    queue, publisher, active = local_aws.create_queue("orders"), Publisher("orders"), []
    consumer = Consumer("orders", handler, retry=0, middleware=[trace_messages])
    async with App(publisher, consumer).running():
        with trace.get_tracer("shop").start_as_current_span("checkout") as sender:
            await publisher.send("secret")
        await queue.wait_for(acked=1)
    failed, passed = (span for span in spans() if span.name == "process orders")
    assert active == [sender.context.trace_id] * 2
    assert failed.parent.span_id == passed.parent.span_id == sender.context.span_id
    assert (failed.status.is_ok, failed.attributes["error.type"]) == (False, "ValueError")
    assert "secret" not in failed.to_json()


async def test_a_trace_never_costs_a_message_its_place(local_aws, spans, autojump_clock):
    queue, ten = local_aws.create_queue("orders"), {f"a{n}": "x" for n in range(10)}
    own = {"traceparent": "the user's"}
    async with Publisher("orders").running() as publisher:
        await publisher.send("no span")
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            items = [Outgoing("a", attributes=ten), Outgoing("b", attributes=own), "x" * 2**20]
            await publisher.send_many(items)
    attributes = {message.body[0]: message.attributes for message in queue.messages()}
    assert attributes == {"n": {}, "a": ten, "b": own, "x": {}}


async def test_a_record_carries_its_component_and_message_also_from_a_thread(local_aws, caplog):
    def handler(body: str):
        logging.getLogger("shop").warning("inside")

    caplog.handler.addFilter(context := LogContext())
    queue = local_aws.create_queue("orders")
    message_id = queue.send("a")
    async with Consumer("orders", handler, finish_polls=False).running():
        await queue.wait_for(acked=1)
        logging.getLogger("shop").warning("outside")
    caplog.handler.removeFilter(context)
    seen = [(each.component, each.message_id) for each in caplog.records]
    assert seen == [("orders", message_id), ("-", "-")]
