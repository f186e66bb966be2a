import base64
import contextlib
import json

import boto3
import pytest
import trio

from tests.sqs.helpers import counts, fill
from tests.sqs.test_bodies import Order, received_as
from trioruntime import App, ConfigError
from trioruntime.aws import AwsClient
from trioruntime.sqs import Consumer, EventBridge, Message, Router, S3Event, Sns

ORDER = json.dumps({"id": 1, "sku": "상자"})
TEST_EVENT = json.dumps({"Service": "Amazon S3", "Event": "s3:TestEvent", "Bucket": "photos"})
POINTER = '["software.amazon.payloadoffloading.PayloadS3Pointer", {"s3Key": "secret"}]'


def in_sns(message, **fields):
    return json.dumps(
        {"Type": "Notification", "TopicArn": "arn:t.fifo", "Message": message, "New": 1, **fields}
    )


def s3(key):
    return json.dumps({"Records": [{"s3": {"bucket": {"name": "photos"}, "object": {"key": key}}}]})


@pytest.mark.parametrize(
    ("annotation", "body"), [(S3Event, TEST_EVENT), (Sns[S3Event], in_sns(TEST_EVENT))]
)
async def test_s3s_test_event_is_acknowledged_without_the_handler(
    queue, autojump_clock, annotation, body
):
    assert await received_as(annotation, queue, body) == []
    assert counts(queue) == (0, 0, 1)


async def test_a_key_is_decoded_exactly_once(queue, autojump_clock):
    [sns] = await received_as(Sns[S3Event], queue, "\ufeff" + in_sns(s3("a+b%2Bc%2525")))
    assert [(each.bucket, each.key) for each in sns.message.records] == [("photos", "a b+c%25")]


async def test_sns_decodes_wrapped_without_a_signature_and_raw(queue, autojump_clock):
    blob = {"blob": {"Type": "Binary", "Value": base64.b64encode(b"\xff").decode()}}
    queue.send(ORDER, attributes={"blob": b"\xff"})
    seen = await received_as(Sns[Order], queue, in_sns(ORDER, MessageAttributes=blob))
    assert [(each.message, each.attributes) for each in seen] == [
        (Order(1, "상자"), {"blob": b"\xff"})
    ] * 2
    assert {each.topic_arn for each in seen} == {None, "arn:t.fifo"}


@pytest.mark.parametrize(
    ("annotation", "body", "says"),
    [
        (str, POINTER, "pointer to S3"),
        (Sns[Order], in_sns(POINTER), "pointer to S3"),
        (Sns, in_sns("secret", Type="SubscriptionConfirmation"), "SubscriptionConfirmation"),
        (Sns[Order], in_sns('{"id": "secret"}'), "Expected `int`, got `str` - at `$.id`"),
        (Sns[Order], in_sns(7), "$.Message"),
        (S3Event, in_sns(s3("secret")), "Sns[S3Event]"),
        (EventBridge[Order], '{"secret": 1}', "missing required field `detail`"),
        pytest.param(Sns[dict], '{"a":' * 200_000, "nested too deeply", id="deep"),
    ],
)
async def test_a_bad_envelope_fails_alone_and_says_why(
    queue, autojump_clock, caplog, annotation, body, says
):
    assert await received_as(annotation, queue, body) == []
    assert says in caplog.text
    assert "secret" not in caplog.text
    assert queue.statistics().acked == 0


async def test_a_body_of_a_whole_mebibyte_decodes(queue, autojump_clock):
    [order] = await received_as(Order, queue, '{"id":1,"sku":"' + "한" * 349_519 + '"}')
    assert len(order.sku) == 349_519


async def test_real_envelopes_from_moto_reach_typed_handlers(moto_url):
    def client(service):
        return stack.enter_context(contextlib.closing(boto3.client(service, endpoint_url=moto_url)))

    def consumer(name, annotation):
        async def handler(body: annotation):
            await results.send((name, body))

        return Consumer(name, handler, aws=aws, finish_polls=False)

    with contextlib.ExitStack() as stack:
        sqs, sns, s3, events = map(client, ["sqs", "sns", "s3", "events"])
        arns = {}
        topic = sns.create_topic(Name="orders")["TopicArn"]
        for name in "wrapped", "raw", "uploads", "events":
            url = sqs.create_queue(QueueName=name)["QueueUrl"]
            arns[name] = sqs.get_queue_attributes(QueueUrl=url, AttributeNames=["All"])[
                "Attributes"
            ]["QueueArn"]
        for name in "wrapped", "raw":
            raw = {"RawMessageDelivery": str(name == "raw").lower()}
            sns.subscribe(TopicArn=topic, Protocol="sqs", Endpoint=arns[name], Attributes=raw)
        attributes = {"shop": {"DataType": "String", "StringValue": "eu"}}
        sns.publish(TopicArn=topic, Message=ORDER, MessageAttributes=attributes)
        s3.create_bucket(Bucket="photos")
        notify = {
            "QueueConfigurations": [{"QueueArn": arns["uploads"], "Events": ["s3:ObjectCreated:*"]}]
        }
        s3.put_bucket_notification_configuration(Bucket="photos", NotificationConfiguration=notify)
        s3.put_object(Bucket="photos", Key="a b+c.jpg", Body=b"123")
        events.put_rule(Name="all", EventPattern='{"source": ["shop"]}')
        events.put_targets(Rule="all", Targets=[{"Id": "1", "Arn": arns["events"]}])
        events.put_events(Entries=[{"Source": "shop", "DetailType": "Placed", "Detail": ORDER}])
    results, arrived = trio.open_memory_channel(10)
    aws = AwsClient(endpoint_url=moto_url)
    kinds = {
        "wrapped": Sns[Order],
        "raw": Sns[Order],
        "uploads": S3Event,
        "events": EventBridge[Order],
    }
    async with App(aws, *(consumer(*each) for each in kinds.items())).running():
        seen = dict([await arrived.receive() for _ in kinds])
    for name in "wrapped", "raw":
        assert (seen[name].message, seen[name].attributes) == (Order(1, "상자"), {"shop": "eu"})
    assert [(r.bucket, r.key, r.size) for r in seen["uploads"].records] == [
        ("photos", "a b+c.jpg", 3)
    ]
    assert (seen["events"].detail, seen["events"].detail_type) == (Order(1, "상자"), "Placed")


async def test_a_router_gives_each_handler_its_own_type(local_aws):
    async def created(order: Order):
        seen.append(order)

    def noted(message: Message[dict]):
        seen.append(message.body["type"])

    async def wrapped(sns: Sns[Order]):
        seen.append(sns.message.sku)

    queue = local_aws.create_queue("orders")
    seen = []
    order = {"id": 1, "sku": "A"}
    fill(
        queue,
        {"type": "created", **order},
        {"type": 7},
        in_sns(json.dumps({"type": "sns", **order})),
    )
    router = Router({"created": created, "7": noted, "sns": wrapped}, field="type")
    async with Consumer("orders", router, concurrency=1, finish_polls=False).running():
        await queue.wait_for(acked=3, timeout=20)
    assert seen == [Order(1, "A"), 7, "A"]


@pytest.mark.parametrize(
    "body", ['{"type": "secret", "id": 1, "sku": "A"}', '{"type": []}', "secret", "[1]"]
)
async def test_an_unknown_type_fails_and_is_not_deleted(queue, autojump_clock, caplog, body):
    async def created(order: Order):
        pass

    fill(queue, body)
    async with Consumer("orders", Router({"created": created}, field="type")).running():
        await trio.sleep(1)
    assert counts(queue) == (0, 1, 0)
    assert "and there is no default" in caplog.text
    assert "secret" not in caplog.text


async def test_a_router_goes_by_attribute_and_falls_back_on_its_default(queue, autojump_clock):
    def noting(tag):
        async def handler(body: str):
            seen.append((tag, body))

        return handler

    seen = []
    queue.send("a", attributes={"kind": "known"})
    queue.send("b")
    router = Router({"known": noting("known")}, attribute="kind", default=noting("default"))
    async with Consumer("orders", router).running():
        await queue.wait_for(acked=2)
    assert sorted(seen) == [("default", "b"), ("known", "a")]


@pytest.mark.parametrize(
    ("handlers", "options", "says"),
    [
        ({"a": print}, {}, "either field= or attribute="),
        ({}, {"field": "type"}, "one or more"),
        ({"a": "ship"}, {"field": "type"}, "Router's 'a': handler must be callable"),
    ],
)
def test_a_bad_router_is_refused(handlers, options, says):
    with pytest.raises(ConfigError, match=says):
        Router(handlers, **options)


async def test_a_router_never_takes_an_sns_envelope_for_its_message(queue, autojump_clock):
    async def handler(body: dict):
        seen.append(body)

    seen = []
    fill(queue, in_sns('{"Type": "created"}'))
    async with Consumer("orders", Router({"created": handler}, field="Type")).running():
        await queue.wait_for(acked=1, timeout=1)
    assert seen == [{"Type": "created"}]


@pytest.mark.parametrize(
    ("detail_type", "detail", "expected"),
    [
        (dict, "{}", {}),
        (Order, ORDER, Order(1, "상자")),
        (str, ORDER, ORDER),
        (str | None, "{not JSON", "{not JSON"),
        (str | None, "12", "12"),
    ],
)
async def test_a_detail_that_is_json_text_is_decoded(
    queue, autojump_clock, detail_type, detail, expected
):
    event = {"detail-type": "Scheduled Event", "source": "aws.scheduler", "detail": detail}
    [seen] = await received_as(EventBridge[detail_type], queue, json.dumps(event))
    assert seen.detail == expected


@pytest.mark.parametrize(
    ("attribute", "expected"),
    [
        ({"Type": "Binary", "Value": "TestBinary"}, {"odd": "TestBinary"}),
        ({"Type": "Binary", "Value": "상자\ud83d"}, {"odd": "상자\ufffd"}),
        ({"Type": "Number", "Value": 1.5}, {"odd": "1.5"}),
        ({"Type": "String.Array", "Value": ["a"]}, {"odd": '["a"]'}),
        ({"Value": "a"}, {"odd": "a"}),
        ("a", {"odd": "a"}),
        ({"Type": "String", "Value": None}, {}),
        ({"Type": "String"}, {}),
        (None, {}),
    ],
)
async def test_an_odd_sns_attribute_does_not_fail_its_message(
    queue, autojump_clock, attribute, expected
):
    attributes = {"odd": attribute, "good": {"Type": "Binary", "Value": "/w=="}}
    [sns] = await received_as(Sns[Order], queue, in_sns(ORDER, MessageAttributes=attributes))
    assert sns.attributes == {"good": b"\xff", **expected}


async def test_sns_attributes_that_are_no_object_are_ignored(queue, autojump_clock):
    [sns] = await received_as(Sns[Order], queue, in_sns(ORDER, MessageAttributes=[]))
    assert sns.attributes == {}
