import json
import sysconfig
import uuid
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import trio

from tests.moto_server import session_with
from trioruntime import ConfigError, StartError
from trioruntime.aws import AwsClient
from trioruntime.sqs import Consumer, DeadLetter, Publisher

PROGRAM = Path(sysconfig.get_path("scripts"), "trioruntime")
ACCOUNT = "123456789012"


def url(host, account=ACCOUNT):
    return f"https://{host}/{account}/q"


def arn(region, account=ACCOUNT, partition="aws"):
    return f"arn:{partition}:sqs:{region}:{account}:q"


async def reject(message):
    message.reject("no stock")


@pytest.mark.parametrize(
    ("address", "region"),
    [
        ("q", "ap-south-1"),
        (url("localhost:4566"), "ap-south-1"),
        (arn("eu-west-1"), "eu-west-1"),
        (arn("cn-north-1", partition="aws-cn"), "cn-north-1"),
        (arn("us-gov-west-1", partition="aws-us-gov"), "us-gov-west-1"),
        (url("sqs.eu-west-1.amazonaws.com"), "eu-west-1"),
        (url("SQS.EU-WEST-1.amazonaws.com:443"), "eu-west-1"),
        (url("sqs.eu-west-1.api.aws"), "eu-west-1"),
        (url("sqs-fips.us-east-2.amazonaws.com"), "us-east-2"),
        (url("sqs-fips.us-east-2.api.aws"), "us-east-2"),
        (url("eu-west-1.queue.amazonaws.com"), "eu-west-1"),
        (url("queue.amazonaws.com"), "us-east-1"),
        (url("vpce-0a1b-2c3d.sqs.eu-west-1.vpce.amazonaws.com"), "eu-west-1"),
        (url("vpce-0a1b-2c3d-us-east-2a.sqs-fips.us-east-2.vpce.amazonaws.com"), "us-east-2"),
        (url("sqs.cn-north-1.amazonaws.com.cn"), "cn-north-1"),
        (url("cn-north-1.queue.amazonaws.com.cn"), "cn-north-1"),
        (url("sqs.cn-north-1.api.amazonwebservices.com.cn"), "cn-north-1"),
        (url("sqs.us-gov-west-1.amazonaws.com"), "us-gov-west-1"),
        (url("sqs.eusc-de-east-1.amazonaws.eu"), "eusc-de-east-1"),
        (url("localhost:4566/queue/eu-west-1"), "eu-west-1"),
    ],
)
async def test_an_address_decides_the_endpoint_and_the_signature(address, region, monkeypatch):
    def answer(request):
        requests.append(request)
        return httpx.Response(200, json={"QueueUrl": url("localhost"), "Attributes": {}})

    # The mock transport answers every request, so none leaves the process.
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    requests = []
    aws = AwsClient(region="ap-south-1", transport=httpx.MockTransport(answer))
    async with aws, Publisher(address, aws=aws).running():
        pass
    domain = {"cn": "com.cn", "eusc": "eu"}.get(region.partition("-")[0], "com")
    assert {each.url.host for each in requests} == {f"sqs.{region}.amazonaws.{domain}"}
    assert all(f"/{region}/sqs/" in each.headers["authorization"] for each in requests)
    if address.startswith("arn:"):
        assert json.loads(requests[0].content)["QueueOwnerAWSAccountId"] == ACCOUNT


@pytest.mark.parametrize(
    "same",
    [
        "q",
        arn("eu-west-1"),
        url("eu-west-1.queue.amazonaws.com"),
        url("sqs.eu-west-1.api.aws"),
        url("vpce-0a1b-2c3d.sqs.eu-west-1.vpce.amazonaws.com"),
    ],
)
def test_a_queue_is_not_its_own_dead_letter_queue_under_another_address(same):
    with pytest.raises(ConfigError, match="another queue"):
        Consumer(url("sqs.eu-west-1.amazonaws.com"), reject, dead_letter=DeadLetter(same))


@pytest.mark.parametrize(
    "other", [url("queue.amazonaws.com"), url("sqs.eu-west-1.amazonaws.com", "210987654321")]
)
def test_the_same_name_in_another_region_or_account_is_another_queue(other):
    assert Consumer(arn("eu-west-1"), reject, dead_letter=DeadLetter(other)).name == "q"


@pytest.mark.parametrize("take", [Publisher, DeadLetter, lambda queue: Consumer(queue, reject)])
@pytest.mark.parametrize(
    "address",
    [
        url("user:hunter2@localhost"),
        url("user:hunter2@localhost").encode(),
        url("localhost") + "?token=hunter2",
        url("localhost") + "?token=hunter2/more",
        "amqp://user:hunter2@localhost/q",
        "user:hunter2@localhost",
    ],
)
def test_no_error_quotes_a_secret_in_an_address(take, address):
    with pytest.raises(ConfigError, match="URL, ARN or name") as caught:
        take(address)
    assert "hunter2" not in str(caught.value)


def test_a_mistyped_name_is_quoted():
    with pytest.raises(ConfigError, match="got 'my orders'"):
        Publisher("my orders")


class MotoQueue:
    def __init__(self, client, name, **attributes):
        self.client, self.name = client, name
        self.url = client.create_queue(QueueName=name, Attributes=attributes)["QueueUrl"]
        self.arn = f"arn:aws:sqs:{client.meta.region_name}:{ACCOUNT}:{name}"

    def send(self, body):
        self.client.send_message(QueueUrl=self.url, MessageBody=body)

    def bodies(self):
        reply = self.client.receive_message(
            QueueUrl=self.url, MaxNumberOfMessages=10, VisibilityTimeout=0
        )
        return sorted(each["Body"] for each in reply.get("Messages", []))


@pytest.fixture
def twins(moto_url, monkeypatch):
    """Make two queues of one name: in us-east-1, which is the default region, and in eu-west-1."""

    def twins():
        name = uuid.uuid4().hex
        return MotoQueue(home, name), MotoQueue(away, name)

    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    session = session_with("testing", "testing")
    with (
        closing(session.create_client("sqs", "us-east-1")) as home,
        closing(session.create_client("sqs", "eu-west-1")) as away,
    ):
        yield twins


async def consume_one(address, *, rejecting=False, **options):
    async def handler(message):
        if rejecting:
            message.reject("no stock")
        consumer.request_stop()

    async with AwsClient(region="us-east-1") as aws:
        consumer = Consumer(address, handler, aws=aws, wait_time=1, **options)
        with trio.fail_after(60):
            await consumer.serve()


async def cli(*args, stdin=b""):
    done = await trio.run_process([PROGRAM, *args], stdin=stdin, capture_stdout=True)
    return done.stdout.decode()


@pytest.mark.parametrize(
    "form", ["{arn}", "https://eu-west-1.queue.amazonaws.com/{account}/{name}"]
)
async def test_the_queue_of_that_name_in_the_clients_region_is_left_alone(twins, form):
    home, away = twins()
    home.send("home")
    address = form.format(arn=away.arn, account=ACCOUNT, name=away.name)
    aws = AwsClient(region="us-east-1")
    async with aws, Publisher(address, aws=aws).running() as publisher:
        await publisher.send("away")
    assert (home.bodies(), away.bodies()) == (["home"], ["away"])
    await consume_one(address)
    assert (home.bodies(), away.bodies()) == (["home"], [])


async def test_a_missing_queue_is_reported_with_its_region(twins):
    with pytest.raises(StartError, match="does not exist in eu-west-1"):
        await consume_one(arn("eu-west-1") + "-missing")


@pytest.mark.slow
async def test_a_dead_letter_goes_to_another_region_and_comes_back(twins):
    (source, source_twin), (dead_twin, dead) = twins(), twins()
    source.send("a")
    await consume_one(source.name, rejecting=True, dead_letter=DeadLetter(dead.arn))
    assert (source.bodies(), dead_twin.bodies(), dead.bodies()) == ([], [], ["a"])
    await cli("redrive", dead.arn)
    assert (source.bodies(), source_twin.bodies(), dead.bodies()) == (["a"], [], [])


@pytest.mark.parametrize("by_policy", [False, True])
async def test_a_dead_letter_stays_in_the_region_of_its_source(twins, by_policy):
    dead_twin, dead = twins()
    policy = json.dumps({"deadLetterTargetArn": dead.arn, "maxReceiveCount": 9})
    source = MotoQueue(dead.client, uuid.uuid4().hex, RedrivePolicy=policy)
    source.send("a")
    dead_letter = None if by_policy else DeadLetter(dead.name)
    await consume_one(source.arn, rejecting=True, dead_letter=dead_letter)
    assert (dead_twin.bodies(), dead.bodies()) == ([], ["a"])


@pytest.mark.slow
async def test_the_commands_follow_an_address_to_its_region(twins):
    home, away = twins()
    legacy_url = f"https://eu-west-1.queue.amazonaws.com/{ACCOUNT}/{away.name}"
    await cli("send", legacy_url, stdin=b'"sent"\n')
    home.send("moved")
    await cli("redrive", home.name, "--to", away.arn)
    assert (home.bodies(), away.bodies()) == ([], ['"sent"', "moved"])
    assert "Showed 2 messages" in await cli("peek", legacy_url, "--limit", "2")
