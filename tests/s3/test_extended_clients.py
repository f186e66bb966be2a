"""Payloads pass both ways between this package and AWS's own extended clients, on moto."""

import os
import sys
import uuid
from pathlib import Path

import pytest
import trio

from trioruntime.aws import AwsClient
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, DeadLetter, Message, Publisher, Sns

# This is over the limit of SQS, of SNS and of both extended clients.
BODY = 'a "large" 상자\n' * 70_000


class Account:
    """A queue, a topic and a bucket on moto, which all have the same name."""

    def __init__(self, url, aws):
        self.aws = aws
        self.name = f"payloads-{uuid.uuid4().hex}"
        self.options = {"aws": aws, "payloads": S3Payloads(self.name)}
        self._environment = os.environ | {"AWS_ENDPOINT_URL": url}

    async def create(self):
        await self.aws.call("s3", "CreateBucket", Bucket=self.name)
        self.queue = (await self.aws.call("sqs", "CreateQueue", QueueName=self.name))["QueueUrl"]
        self.topic = (await self.aws.call("sns", "CreateTopic", Name=self.name))["TopicArn"]

    async def subscribe(self, *, raw):
        await self.aws.call(
            "sns",
            "Subscribe",
            TopicArn=self.topic,
            Protocol="sqs",
            Endpoint=self.topic.replace(":sns:", ":sqs:"),
            Attributes={"RawMessageDelivery": str(raw).lower()},
        )

    async def run_python(self, *arguments, stdin=b""):
        command = [sys.executable, *arguments]
        done = await trio.run_process(
            command, stdin=stdin, capture_stdout=True, env=self._environment
        )
        return done.stdout.decode()

    async def extended_client(self, command, target, *flags):
        program = Path(__file__).with_name("extended_client.py")
        stdin = b"" if command == "receive" else BODY.encode()
        return await self.run_python(program, command, target, self.name, *flags, stdin=stdin)

    async def consume_one(self, *, reject_to=None):
        send, receive = trio.open_memory_channel(1)

        async def handle(message: Message[Sns[str]]):
            assert "S3Pointer" in message.raw
            if reject_to:
                message.reject("as planned")
            send.send_nowait(message.body.message)

        dead_letter = reject_to and DeadLetter(reject_to)
        consumer = Consumer(self.name, handle, wait_time=1, dead_letter=dead_letter, **self.options)
        with send, receive, trio.fail_after(60):
            async with consumer.running():
                return await receive.receive()


@pytest.fixture
async def account(moto_url):
    async with AwsClient(endpoint_url=moto_url) as aws:
        account = Account(moto_url, aws)
        await account.create()
        yield account


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["legacy"]])
async def test_a_consumer_reads_what_the_sqs_client_sends(account, flags):
    await account.extended_client("send", account.queue, *flags)
    assert await account.consume_one() == BODY


@pytest.mark.slow
@pytest.mark.parametrize(("raw", "flags"), [(True, []), (False, []), (False, ["legacy"])])
async def test_a_consumer_reads_what_the_sns_client_publishes(account, raw, flags):
    await account.subscribe(raw=raw)
    await account.extended_client("publish", account.topic, *flags)
    assert await account.consume_one() == BODY


async def test_the_sqs_client_reads_what_a_publisher_sends(account):
    publisher = Publisher(account.name, **account.options)
    async with publisher.running():
        await publisher.send(BODY)
    assert await account.extended_client("receive", account.queue) == BODY


async def test_the_sqs_client_reads_what_a_topic_publisher_sends(account):
    await account.subscribe(raw=True)
    publisher = TopicPublisher(account.topic, **account.options)
    async with publisher.running():
        await publisher.send(BODY)
    assert await account.extended_client("receive", account.queue) == BODY


@pytest.mark.slow
async def test_the_sqs_client_reads_a_payload_after_a_dead_letter_and_a_redrive(account):
    dead = f"{account.name}-dead"
    await account.aws.call("sqs", "CreateQueue", QueueName=dead)
    await account.extended_client("send", account.queue)
    await account.consume_one(reject_to=dead)
    program = "from trioruntime.cli import main; main()"
    assert "Moved 1 message" in await account.run_python("-c", program, "redrive", dead)
    assert await account.extended_client("receive", account.queue) == BODY
