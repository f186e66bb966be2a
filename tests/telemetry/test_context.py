import json
import logging
from unittest.mock import ANY

import pytest
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from tests.sqs.helpers import succeed
from trioruntime import App
from trioruntime.aws import AwsClient
from trioruntime.sqs import BatchConsumer, Consumer, Outgoing, Publisher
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
    stamp = {"trioruntime.event_id": ANY}
    assert attributes == {"n": stamp, "a": ten, "b": own | stamp, "x": {}}


TRACE_ID, SPAN_ID = 0x5759E988BD862E3FE1BE46A994272793, 0x53995C3F42CD8AD8
TRACEPARENT = f"00-{TRACE_ID:x}-{SPAN_ID:x}-01"
XRAY = f"Root=1-5759e988-bd862e3fe1be46a994272793;Parent={SPAN_ID:x};Sampled=1"
OTHER_XRAY = XRAY.replace("5759", "1111")


def in_sns(**values):
    attributes = {name: {"Type": "String", "Value": value} for name, value in values.items()}
    envelope = {"Type": "Notification", "TopicArn": "arn:t", "Message": "a"}
    return json.dumps({**envelope, "MessageAttributes": {"odd": 1, **attributes}})


async def send_with_header(queue, body, header, **attributes):
    def typed(values):
        return {name: {"DataType": "String", "StringValue": each} for name, each in values.items()}

    async with AwsClient() as aws:
        await aws.call(
            "sqs",
            "SendMessage",
            QueueUrl=queue.url,
            MessageBody=body,
            MessageAttributes=typed(attributes),
            MessageSystemAttributes=typed({"AWSTraceHeader": header}),
        )


@pytest.mark.parametrize(
    ("body", "header", "attributes", "parent", "links"),
    [
        ("a", XRAY, {}, TRACE_ID, []),
        ("a", "Lineage=1:a:0;" + ";".join(reversed(XRAY.split(";"))), {}, TRACE_ID, []),
        ("a", XRAY.replace("Sampled=1", "Sampled=0"), {}, None, [TRACE_ID]),
        ("a", XRAY.partition(";")[0], {}, None, []),
        ('{"MessageAttributes"', "Root=junk", {"traceparent": "junk"}, None, []),
        ("a", OTHER_XRAY, {"traceparent": TRACEPARENT}, TRACE_ID, []),
        (in_sns(traceparent=TRACEPARENT), OTHER_XRAY, {}, TRACE_ID, []),
    ],
)
async def test_a_trace_is_found_wherever_aws_carries_it(
    local_aws, spans, autojump_clock, body, header, attributes, parent, links
):
    queue = local_aws.create_queue("orders")
    await send_with_header(queue, body, header, **attributes)
    async with Consumer(queue.url, succeed, name="worker", middleware=[trace_messages]).running():
        await queue.wait_for(acked=1)
    [span] = spans()
    assert (span.parent and span.parent.trace_id) == parent
    assert [link.context.trace_id for link in span.links] == links
    assert span.attributes["messaging.destination.name"] == "orders"


async def test_a_batch_links_to_each_sender(local_aws, spans, autojump_clock):
    queue = local_aws.create_queue("orders")
    await send_with_header(queue, "a", XRAY)
    queue.send(in_sns(traceparent=TRACEPARENT))
    queue.send("no trace")
    async with BatchConsumer("orders", succeed, middleware=[trace_messages]).running():
        await queue.wait_for(acked=3)
    [span] = spans()
    assert [link.context.span_id for link in span.links] == [SPAN_ID] * 2


async def test_baggage_crosses_and_is_the_first_to_give_way(local_aws, spans, autojump_clock):
    async def handler(message):
        seen[message.body[0]] = (baggage.get_baggage("tenant"), "traceparent" in message.attributes)

    queue, seen = local_aws.create_queue("orders"), {}
    async with Publisher("orders").running() as publisher:
        token = context.attach(baggage.set_baggage("tenant", "7"))
        await publisher.send("without a span")
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            for count in 8, 9:
                await publisher.send(str(count), attributes={f"a{n}": n for n in range(count)})
        context.detach(token)
        await publisher.send("plain")
    queue.send(in_sns(baggage="tenant=8"))
    async with Consumer("orders", handler, concurrency=1, middleware=[trace_messages]).running():
        await queue.wait_for(acked=5)
    assert seen == {
        "w": ("7", False),
        "8": ("7", True),
        "9": (None, True),
        "p": (None, False),
        "{": ("8", False),
    }


class Propagator:
    """Writes *headers*, and reads the header "tenant" as baggage."""

    def __init__(self, headers):
        self.headers = headers

    def inject(self, carrier, **options):
        carrier.update(self.headers)

    def extract(self, carrier, context, **options):
        return baggage.set_baggage("tenant", carrier["tenant"], context)


async def test_the_global_propagator_is_used_as_far_as_sqs_allows(
    local_aws, spans, autojump_clock, monkeypatch
):
    async def handler(message):
        seen.append((dict(message.attributes), baggage.get_baggage("tenant")))

    propagator = Propagator({"tenant": "7", "empty": "", "bad name": "a"})
    monkeypatch.setattr(propagate, "get_global_textmap", lambda: propagator)
    queue, seen = local_aws.create_queue("orders"), []
    own = {"traceparent": TRACEPARENT, "tenant": "8"}
    async with Publisher("orders").running() as publisher:
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            await publisher.send_many(["a", Outgoing("b", attributes=own)])
    async with Consumer("orders", handler, concurrency=1, middleware=[trace_messages]).running():
        await queue.wait_for(acked=2)
    assert seen == [({"tenant": "7"}, "7"), (own, "8")]
    assert spans()[-1].parent.span_id == SPAN_ID


async def test_a_propagator_that_raises_costs_only_the_trace(
    local_aws, spans, autojump_clock, monkeypatch, caplog
):
    monkeypatch.setattr(propagate, "get_global_textmap", lambda: Propagator(None))
    queue = local_aws.create_queue("orders")
    async with Publisher("orders").running() as publisher:
        with trace.get_tracer("shop").start_as_current_span("checkout"):
            await publisher.send("a")
    assert [list(message.attributes) for message in queue.messages()] == [["trioruntime.event_id"]]
    assert "sending without a trace" in caplog.text


async def test_a_record_carries_its_component_and_message_also_from_a_thread(local_aws, caplog):
    def handler(body: str):
        logging.getLogger("shop").warning("inside")

    caplog.handler.addFilter(log_context := LogContext())
    queue = local_aws.create_queue("orders")
    message_id = queue.send("a")
    async with Consumer("orders", handler, finish_polls=False).running():
        await queue.wait_for(acked=1)
        logging.getLogger("shop").warning("outside")
    caplog.handler.removeFilter(log_context)
    seen = [(each.component, each.message_id) for each in caplog.records]
    assert seen == [("orders", message_id), ("-", "-")]
