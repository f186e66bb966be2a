"""What LocalAws and moto, an independent reading of AWS, agree on, as `AwsClient` sees it."""

import hashlib
import json
import time
import uuid
from contextlib import AsyncExitStack

import pytest
import trio

from tests.local.helpers import FIFO, Remote, refused, text
from tests.moto_server import session_with
from trioruntime.aws import AwsClient, AwsError

BACKENDS = ["transport", "server", "moto"]
also_signed = pytest.mark.parametrize("backend", [*BACKENDS, "signed moto"], indirect=True)


@pytest.fixture(scope="module")
def session():
    return session_with("testing", "testing")


@pytest.fixture(params=BACKENDS)
def backend(request, session):
    if request.param == "moto":
        return {"endpoint_url": request.getfixturevalue("moto_url"), "session": session}
    if request.param == "signed moto":
        signed = request.getfixturevalue("signed_moto")
        return {"endpoint_url": signed.url, "session": signed.session()}
    return request.param


@pytest.fixture
async def aws(backend, local):
    async with AsyncExitStack() as stack:
        if isinstance(backend, dict):
            client = AwsClient(**backend)
        else:
            url = await stack.enter_async_context(local.serving()) if backend == "server" else None
            with local.standing_in(url):
                client = AwsClient()
        await stack.enter_async_context(client)
        yield client.with_options(timeout=60)


@pytest.fixture
async def remote(aws):
    return await Remote.create(aws)


@also_signed
async def test_a_message_is_visible_then_hidden_then_gone(remote):
    body = 'Zoë said "✓ 🚚"\r\n'
    sent = await remote.send(body)
    assert await remote.levels() == (1, 0, 0)
    [message] = await remote.receive()
    assert (message["MessageId"], message["Body"]) == (sent["MessageId"], body)
    assert (
        message["MD5OfBody"] == sent["MD5OfMessageBody"] == hashlib.md5(body.encode()).hexdigest()
    )
    assert int(message["Attributes"]["SentTimestamp"]) / 1000 == pytest.approx(time.time(), abs=100)
    assert await remote.levels() == (0, 1, 0)
    assert "Messages" not in await remote.call("ReceiveMessage")
    await remote.delete(message)
    assert await remote.levels() == (0, 0, 0)


@also_signed
async def test_batches_send_release_and_delete(remote):
    sent = await remote.batch("SendMessage", *({"MessageBody": body} for body in "abc"))
    assert [entry["Id"] for entry in sent["Successful"]] == ["0", "1", "2"]
    first, second = await remote.receive(2)
    release = {"ReceiptHandle": first["ReceiptHandle"], "VisibilityTimeout": 0}
    await remote.batch("ChangeMessageVisibility", release)
    await remote.batch("DeleteMessage", {"ReceiptHandle": second["ReceiptHandle"]})
    assert sorted(await remote.bodies(WaitTimeSeconds=20)) == ["a", "c"]


async def test_a_wrong_secret_is_refused_where_signatures_are_checked(signed_moto):
    async with AwsClient(endpoint_url=signed_moto.url, session=signed_moto.session()) as aws:
        remote = await Remote.create(aws)
    wrong = session_with(signed_moto.access_key, "not-the-secret")
    async with AwsClient(endpoint_url=signed_moto.url, session=wrong) as aws:
        with pytest.raises(AwsError) as caught:
            await Remote(aws, remote.url).send("a")
    assert caught.value.status == 403


async def test_attributes_come_back_with_their_checksum(remote):
    attributes = {
        "name": text("Zoë"),
        "count": text("3", "Number"),
        "blob": {"DataType": "Binary", "BinaryValue": "AP8="},
    }
    sent = await remote.send("a", MessageAttributes=attributes)
    [message] = await remote.receive(MessageAttributeNames=["All"])
    assert message["MessageAttributes"] == attributes
    assert message["MD5OfMessageAttributes"] == sent["MD5OfMessageAttributes"]
    assert (
        sent["MD5OfMessageAttributes"] == "68fbd9f8f44746e88b31b7701b3c3938"
    )  # As moto computes it.


async def test_only_the_attributes_asked_for_come_back(remote):
    await remote.send("a", MessageAttributes={"one": text("1"), "two": text("2")})
    [message] = await remote.receive(
        MessageAttributeNames=["two"], MessageSystemAttributeNames=["SentTimestamp"]
    )
    assert list(message["MessageAttributes"]) == ["two"]
    assert list(message["Attributes"]) == ["SentTimestamp"]


async def test_a_long_poll_gets_a_message_whose_visibility_runs_out(remote):
    await remote.send("a")
    [first] = await remote.receive(VisibilityTimeout=1)
    [again] = await remote.receive(WaitTimeSeconds=20)
    assert again["ReceiptHandle"] != first["ReceiptHandle"]
    assert [each["Attributes"]["ApproximateReceiveCount"] for each in (first, again)] == ["1", "2"]


async def test_an_empty_long_poll_waits_its_time(remote):
    began = trio.current_time()
    assert await remote.receive(WaitTimeSeconds=1) == []
    assert trio.current_time() - began > 0.9


async def test_a_delayed_message_is_not_delivered(remote):
    await remote.send("a", DelaySeconds=900)
    assert await remote.receive() == []
    assert await remote.levels() == (0, 0, 1)


@also_signed
async def test_a_fifo_group_is_locked_while_a_message_of_it_is_hidden(aws):
    remote = await Remote.create(aws, **FIFO)
    for body in ("a1", "a2", "b1", "a3"):
        await remote.send(body, MessageGroupId=body[0])
    [head] = await remote.receive(1)
    assert (head["Body"], head["Attributes"]["MessageGroupId"]) == ("a1", "a")
    assert await remote.bodies() == ["b1"]
    await remote.delete(head)
    assert await remote.bodies() == ["a2", "a3"]


async def test_a_fifo_queue_drops_repeats_by_id_or_else_by_content(aws):
    remote = await Remote.create(aws, **FIFO)
    for body in ("a", "a"):
        await remote.send(body, MessageGroupId="g")
    for body in ("b", "c"):
        await remote.send(body, MessageGroupId="g", MessageDeduplicationId="same")
    assert await remote.bodies() == ["a", "b"]


async def test_a_fifo_queue_needs_a_group_and_a_deduplication_id(aws):
    remote = await Remote.create(aws, FifoQueue="true")
    with refused("MissingParameter"):
        await remote.send("a", MessageDeduplicationId="1")
    with refused("InvalidParameterValue"):
        await remote.send("a", MessageGroupId="g")


async def test_a_message_is_redriven_after_its_last_receive(aws):
    dead = await Remote.create(aws)
    policy = {"deadLetterTargetArn": (await dead.attributes())["QueueArn"], "maxReceiveCount": 1}
    remote = await Remote.create(aws, RedrivePolicy=json.dumps(policy))
    await remote.send("a")
    assert await remote.bodies(VisibilityTimeout=0) == ["a"]
    assert await remote.bodies(WaitTimeSeconds=1) == []
    assert await dead.bodies(WaitTimeSeconds=20) == ["a"]
    assert json.loads((await remote.attributes())["RedrivePolicy"]) == policy
    assert (await dead.call("ListDeadLetterSourceQueues"))["queueUrls"] == [remote.url]


@also_signed
async def test_a_queue_can_be_found_changed_purged_and_deleted(aws, remote):
    assert (await aws.call("sqs", "GetQueueUrl", QueueName=remote.name))["QueueUrl"] == remote.url
    listed = await aws.call("sqs", "ListQueues", QueueNamePrefix=remote.name)
    assert listed["QueueUrls"] == [remote.url]
    await remote.call("SetQueueAttributes", Attributes={"VisibilityTimeout": "7"})
    assert (await remote.attributes())["VisibilityTimeout"] == "7"
    await remote.send("a")
    await remote.call("PurgeQueue")
    assert await remote.levels() == (0, 0, 0)
    await remote.call("DeleteQueue")
    with refused("AWS.SimpleQueueService.NonExistentQueue"):
        await aws.call("sqs", "GetQueueUrl", QueueName=remote.name)


async def test_a_queue_is_created_again_only_with_the_same_settings(aws, remote):
    assert (await aws.call("sqs", "CreateQueue", QueueName=remote.name))["QueueUrl"] == remote.url
    with refused("QueueAlreadyExists"):
        await aws.call(
            "sqs", "CreateQueue", QueueName=remote.name, Attributes={"DelaySeconds": "5"}
        )


async def test_a_malformed_batch_is_refused_whole(remote):
    for code, ids in {
        "EmptyBatchRequest": [],
        "TooManyEntriesInBatchRequest": "0123456789a",
        "BatchEntryIdsNotDistinct": "00",
        "InvalidBatchEntryId": "0!",
    }.items():
        with refused(code):
            await remote.batch("SendMessage", *({"Id": id, "MessageBody": "a"} for id in ids))
    with refused("BatchRequestTooLong"):
        await remote.batch("SendMessage", *[{"MessageBody": "a" * (2**19 + 1)}] * 2)
    assert await remote.levels() == (0, 0, 0)


async def test_a_bad_handle_fails_only_its_own_entry(remote):
    await remote.send("a")
    [message] = await remote.receive()
    handles = ({"ReceiptHandle": each} for each in ("nonsense", message["ReceiptHandle"]))
    reply = await remote.batch("DeleteMessage", *handles)
    [failed] = reply["Failed"]
    assert (failed["Id"], failed["Code"]) == ("0", "ReceiptHandleIsInvalid")
    assert failed["SenderFault"] is True
    assert reply["Successful"] == [{"Id": "1"}]
    assert await remote.levels() == (0, 0, 0)


async def test_values_out_of_range_are_refused(remote):
    for params in ({"most": 0}, {"most": 11}, {"WaitTimeSeconds": 21}):
        with refused("InvalidParameterValue"):
            await remote.receive(**params)
    with refused("InvalidParameterValue"):
        await remote.send("a" * (2**20 + 1))


async def test_a_topic_delivers_a_batch_to_its_queue(aws, remote):
    account = (await aws.call("sts", "GetCallerIdentity"))["Account"]
    arn = (await aws.call("sns", "CreateTopic", Name=remote.name))["TopicArn"]
    assert arn.endswith(f":{account}:{remote.name}")
    endpoint = {"Protocol": "sqs", "Endpoint": (await remote.attributes())["QueueArn"]}
    raw = {"RawMessageDelivery": "true"}
    await aws.call("sns", "Subscribe", TopicArn=arn, Attributes=raw, **endpoint)
    bodies = ["Zoë & 🚚", "a+b=c"]
    entries = [{"Id": str(index), "Message": body} for index, body in enumerate(bodies)]
    sent = await aws.call("sns", "PublishBatch", TopicArn=arn, PublishBatchRequestEntries=entries)
    assert [entry["Id"] for entry in sent["Successful"]] == ["0", "1"]
    assert await remote.bodies() == bodies
    with refused("NotFound"):
        await aws.call("sns", "Publish", TopicArn=f"{arn}-missing", Message="a")


@pytest.mark.parametrize("key", ["a b+c%20/Zoë", "a//b"])
async def test_an_object_is_stored_described_read_and_deleted(aws, key):
    bucket = uuid.uuid4().hex
    where = {"Bucket": bucket, "Key": key}
    await aws.call("s3", "CreateBucket", Bucket=bucket)
    await aws.call("s3", "PutObject", **where, Body=b"\0\xff")
    assert (await aws.call("s3", "HeadObject", **where))["ContentLength"] == 2
    assert (await aws.call("s3", "GetObject", **where))["Body"] == b"\0\xff"
    [listed] = (await aws.call("s3", "ListObjectsV2", Bucket=bucket))["Contents"]
    assert listed["Key"] == key
    await aws.call("s3", "DeleteObject", **where)
    with refused("NoSuchKey"):
        await aws.call("s3", "GetObject", **where)
