"""Each component runs under its own policy, through failure and stop, and needs all of it."""

import json
import re
from importlib.resources import files

import pytest
import trio
from celery import Celery

from tests.cli.policies import check_least, grants, policy_of, run_for
from tests.process.watching import until
from tests.test_docs import ROOT
from trioruntime import App
from trioruntime.aws import AwsClient
from trioruntime.celery import CeleryTasks
from trioruntime.cli._iam import Deployment
from trioruntime.cloudwatch import CloudWatchLogs, CloudWatchMetrics
from trioruntime.db import BlockingDatabase, rds_iam
from trioruntime.ecs import TaskProtection
from trioruntime.limits import Concurrency
from trioruntime.local import Fault, LocalAws
from trioruntime.outbox import Outbox
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message, Publisher, Router
from trioruntime.sqs._consumer import admission

URL = "https://sqs.eu-west-2.amazonaws.com/111111111111/{}"
ARN = "arn:aws:sqs:eu-west-2:111111111111:{}"
KEY = "arn:aws:kms:eu-west-1:123456789012:key/1234abcd"


async def handle(body: str):
    if body == "fails":
        raise RuntimeError("out of stock")
    await trio.sleep(1000 if body == "hangs" else 0)


async def handle_all(bodies: list[str]):
    for body in bodies:
        await handle(body)


async def put_off(message: Message[str]):
    if message.body == "fails":
        later(message)
    else:
        await handle(message.body)


def later(message):
    message.defer(100)


async def deferring(message, call_next):
    await put_off(message)


def consuming(name="orders", redrive=False, key=None):
    dead_name = name.replace("orders", "dead")

    async def exercise(local, app, is_allowed):
        dead = local.create_queue(dead_name)
        queue = local.create_queue(
            name, dead_letter_queue=dead if redrive else None, max_receives=2
        )
        if key:
            queue._store.update_settings({"KmsMasterKeyId": key})
        for body in ("works", "fails", "hangs"):
            fifo = {"group": body, "dedup_id": body} if name.endswith(".fifo") else {}
            queue.send(body, **fifo)
        local.inject("DeleteMessageBatch", Fault.throttle())
        await run_for(app, 40, is_allowed)
        if is_allowed:
            assert queue.statistics().acked >= 1
            has_limit = redrive or app._options.dead_letter is not None
            assert (dead.statistics().visible >= 1) is has_limit

    return exercise


def consumer(queue="orders", handler=handle, **options):
    return lambda: Consumer(queue, handler, retry=10, wait_time=15, **options)


def dead(queue="dead"):
    return DeadLetter(queue, max_receives=2)


CONSUMERS = {
    "name": (consumer(), consuming(), {}),
    "url": (consumer(URL.format("orders")), consuming(), {}),
    "arn": (consumer(ARN.format("orders")), consuming(), {}),
    "fifo": (consumer("orders.fifo"), consuming("orders.fifo"), {}),
    "no heartbeat": (consumer(heartbeat=False, visibility_timeout=100), consuming(), {}),
    "rate_limit": (consumer(rate_limit=1), consuming(), {}),
    "dead_letter": (consumer(dead_letter=dead()), consuming(), {}),
    "dead_letter url": (consumer(dead_letter=dead(URL.format("dead"))), consuming(), {}),
    "dead_letter fifo": (
        consumer("orders.fifo", dead_letter=dead("dead.fifo")),
        consuming("orders.fifo"),
        {},
    ),
    "redrive": (consumer(), consuming(redrive=True), {"redrive": {"orders": "dead"}}),
    "redrive fifo": (
        consumer("orders.fifo"),
        consuming("orders.fifo", redrive=True),
        {"redrive": {"orders.fifo": "dead.fifo"}},
    ),
    "defer": (consumer(handler=put_off), consuming(), {}),
    "defer in middleware": (consumer(middleware=[deferring]), consuming(), {}),
    "key": (consumer(), consuming(key=KEY), {"kms_keys": {"orders": KEY}}),
    "alias, with copies": (
        consumer(handler=put_off),
        consuming(key="alias/shop"),
        {"kms_keys": {"": "alias/shop"}},
    ),
    "batch": (
        lambda: BatchConsumer("orders", handle_all, batch_size=1, retry=10, dead_letter=dead()),
        consuming(),
        {},
    ),
}


@pytest.mark.parametrize("case", CONSUMERS)
async def test_a_consumer_needs_its_policy_and_no_more(case, autojump_clock):
    make, exercise, facts = CONSUMERS[case]
    await check_least(make, exercise, **facts)


@pytest.mark.parametrize(
    "make_options",
    [
        lambda: {"limits": [Concurrency(1, key=lambda message: "one")]},
        lambda: {"limits": [Concurrency(1)], "heartbeat": False},
        lambda: {"limits": [Concurrency(1)]},
    ],
    ids=["a full line", "waiters that expire", "no copies"],
)
async def test_limits_need_their_policy_and_no_more(make_options, autojump_clock, monkeypatch):
    async def exercise(local, app, is_allowed):
        queue = local.create_queue("orders")
        for body in ("works", "fails", *["hangs"] * 5):
            queue.send(body)
        await run_for(app, 25, is_allowed)
        assert not is_allowed or queue.statistics().acked >= 1

    monkeypatch.setattr(admission, "MAX_LINE", 2)
    await check_least(lambda: consumer(**make_options())(), exercise)


async def test_a_shared_limit_needs_its_policy_and_no_more(tmp_path_factory):
    def create_app():
        db = BlockingDatabase(f"sqlite:///{tmp_path_factory.mktemp('limit')}/shop.db")
        limit = Concurrency(1, key=lambda message: "one", db=db, name="a", create=True)
        options = {"finish_polls": False, "shutdown_timeout": 0}
        return App(db, Consumer("orders", handle, limits=[limit], **options))

    async def exercise(local, app, is_allowed):
        queue = local.create_queue("orders")
        for _ in range(3):
            queue.send("hangs")

        async def park():
            await until(lambda: local.denials or queue.statistics().acked == 2)

        await run_for(app, 0, is_allowed, park)
        assert not is_allowed or "SendMessageBatch" in {call.operation for call in local.calls}

    await check_least(create_app, exercise)


def payloads(**options):
    return S3Payloads("files", prefix="a*$/", threshold=0, **options)


PUBLISHERS = {
    "name": lambda: Publisher("orders"),
    "url": lambda: Publisher(URL.format("orders")),
    "topic": lambda: TopicPublisher("events"),
    "topic arn": lambda: TopicPublisher("arn:aws:sns:eu-west-2:111111111111:events"),
    "payloads": lambda: Publisher("orders", payloads=payloads()),
    "key": lambda: TopicPublisher("events", payloads=payloads(kms_key=KEY)),
    "alias": lambda: Publisher("orders", payloads=payloads(kms_key="alias/shop")),
    "key of AWS": lambda: Publisher("orders", payloads=payloads(kms_key="alias/aws/s3")),
}


@pytest.mark.parametrize("case", PUBLISHERS)
async def test_a_publisher_needs_its_policy_and_no_more(case, autojump_clock):
    async def exercise(local, publisher, is_allowed):
        local.create_topic("events").subscribe(queue := local.create_queue("orders"))
        local.create_bucket("files")
        for operation in ("SendMessageBatch", "PublishBatch", "PutObject"):
            local.inject(operation, Fault.throttle())
        await run_for(publisher, 0, is_allowed, lambda: publisher.send("a"))
        assert not is_allowed or queue.statistics().visible == 1

    await check_least(PUBLISHERS[case], exercise)


async def test_a_consumer_of_payloads_needs_its_policy_and_no_more(autojump_clock):
    async def exercise(local, app, is_allowed):
        queue = local.create_queue("orders")
        for name, key, body in (("files", "a*$/1", b"works"), ("old", "in/2", b"fails")):
            local.create_bucket(name)._store(key, body, {"SSEKMSKeyId": KEY})
            pointer = {"s3BucketName": name, "s3Key": key}
            queue.send(["software.amazon.payloadoffloading.PayloadS3Pointer", pointer])
        await run_for(app, 5, is_allowed)
        assert not is_allowed or queue.statistics().acked == 1

    await check_least(consumer(payloads=payloads(also_read=["old/in/"], kms_key=KEY)), exercise)


@pytest.mark.parametrize("create", [True, False])
async def test_logs_need_their_policy_and_no_more(create, autojump_clock):
    async def exercise(local, logs, is_allowed):
        if not create:
            names = {"logGroupName": "/shop", "logStreamName": "host"}
            await local._logs.perform("CreateLogGroup", names)
            await local._logs.perform("CreateLogStream", names)
        local.inject("PutLogEvents", Fault.throttle())
        logs.append("a line")
        await run_for(logs, 10, is_allowed)
        assert not is_allowed or local.log_events("/shop", "host")

    await check_least(lambda: CloudWatchLogs("/shop", "host", create=create), exercise)


async def test_metrics_need_their_policy_and_no_more(autojump_clock):
    async def exercise(local, metrics, is_allowed):
        metrics.record("Orders", 1)
        await run_for(metrics, 1, is_allowed)
        assert not is_allowed or local.metric_data("Orders")

    await check_least(lambda: CloudWatchMetrics("Shop/${a}"), exercise)
    other = LocalAws(policy=policy_of(CloudWatchMetrics("Other")))
    with other.standing_in():
        await exercise(other, CloudWatchMetrics("Shop"), False)
    assert other.denials


async def test_an_outbox_needs_only_what_its_publisher_does(tmp_path):
    def create_app():
        db = BlockingDatabase(f"sqlite:///{tmp_path}/shop.db")
        publisher = Publisher("orders")
        return App(db, publisher, Outbox(db, publisher, create=True))

    async def exercise(local, app, is_allowed):
        queue = local.create_queue("orders")
        db, publisher, outbox = app.components

        async def add():
            await db.run(lambda connection: outbox.add(connection, publisher, "a"))
            await until(lambda: local.denials or queue.statistics().visible)

        await run_for(app, 0, is_allowed, add)

    await check_least(create_app, exercise)


def resources(app, **options):
    return {(each["Action"], each["Resource"]) for each in grants(policy_of(app, **options))}


def rds():
    url = "postgresql://app@db.abc.us-west-2.rds.amazonaws.com/shop"
    return BlockingDatabase(rds_iam(url))


def test_what_the_local_aws_does_not_serve_has_the_arns_that_aws_documents():
    app = App(rds(), worker := Consumer("orders", handle), TaskProtection(worker))
    where = Deployment(account="1" * 12, region="eu-west-1", ecs_clusters=["a"], rds_ids=["db-X"])
    assert resources(app, where=where) > {
        ("rds-db:connect", "arn:aws:rds-db:us-west-2:111111111111:dbuser:db-X/app"),
        ("ecs:UpdateTaskProtection", "arn:aws:ecs:eu-west-1:111111111111:task/a/*"),
    }


def test_an_arn_has_the_place_that_the_component_will_call():
    china = AwsClient(region="cn-north-1")
    app = App(
        Consumer(URL.format("orders"), handle, dead_letter=dead()),
        Consumer(ARN.format("mail"), handle),
        Publisher("far", aws=china),
        TopicPublisher("events", payloads=payloads()),
        CloudWatchLogs("/shop", "host", aws=china),
    )
    assert {arn for _, arn in resources(app, redrive={"mail": "lost"})} == {
        "arn:aws:sqs:eu-west-2:111111111111:orders",
        "arn:aws:sqs:eu-west-2:123456789012:dead",
        "arn:aws:sqs:eu-west-2:111111111111:mail",
        "arn:aws:sqs:eu-west-2:111111111111:lost",
        "arn:aws-cn:sqs:cn-north-1:123456789012:far",
        "arn:aws:sns:eu-west-1:123456789012:events",
        "arn:aws:s3:::files/a${*}${$}/*",
        "arn:aws-cn:logs:cn-north-1:123456789012:log-group:/shop:*",
    }


def test_a_route_that_defers_gets_the_permission_to():
    sending = ("sqs:SendMessage", "arn:aws:sqs:eu-west-1:123456789012:orders")
    assert sending in resources(Consumer("orders", Router({"a": handle, "b": put_off}, field="t")))
    assert sending not in resources(Consumer("orders", Router({"a": handle}, field="t")))


def actions_of(app, besides=None, **facts):
    known = set() if besides is None else resources(besides)
    return {action for action, _ in resources(app, **facts) - known}


def test_the_manuals_table_has_what_describe_gives_each_feature():
    url, dead_url, stored = URL.format("orders"), URL.format("dead"), payloads()
    plain, sender = Consumer(url, handle), Publisher(url)
    tasks = CeleryTasks(Celery(broker="sqs://127.0.0.1:9", set_as_current=False))
    keyed = Publisher(url, payloads=payloads(kms_key=KEY))
    described = {
        "A queue that is given by name": actions_of(Publisher("orders")) - actions_of(sender),
        "`Consumer`": actions_of(plain),
        "`dead_letter`": actions_of(
            Consumer(url, handle, dead_letter=dead(dead_url)),
            App(Consumer(url, handle), Publisher(dead_url)),
        ),
        "`message.defer`": actions_of(Consumer(url, put_off), plain),
        "`CeleryTasks`": actions_of(Consumer(url, tasks), plain),
        "`Publisher`": actions_of(sender),
        "`TopicPublisher`": actions_of(TopicPublisher("events")),
        "Sending": actions_of(Publisher(url, payloads=stored), sender),
        "Receiving": actions_of(Consumer(url, handle, payloads=stored), plain),
        "A KMS key": actions_of(keyed, Publisher(url, payloads=stored)),
        "`CloudWatchLogs`": actions_of(CloudWatchLogs("/shop", "host")),
        "`CloudWatchMetrics`": actions_of(CloudWatchMetrics("Shop")),
        "`TaskProtection`": actions_of(TaskProtection(plain)),
        "`rds_iam`": actions_of(rds()),
    }
    page = (ROOT / "docs/permissions.md").read_text()
    rows = re.findall(r"^\| (?!Feature|`trioruntime )(.*?) \| (.*) \|$", page, re.M)
    for (feature, text), (start, actions) in zip(rows, described.items(), strict=True):
        assert feature.startswith(start)
        assert set(re.findall(r"`([\w-]+:\w+)`", text)) == actions, feature


@pytest.fixture(scope="module")
def known_actions():
    """AWS's authorization reference, as cfn-lint ships it. moto's server depends on that."""
    reference = json.loads((files("cfnlint") / "data/AdditionalSpecs/Policies.json").read_bytes())
    return {f"{name}:{action}" for name, each in reference.items() for action in each["Actions"]}


def test_every_exported_action_is_in_awss_reference(known_actions):
    worker = Consumer("orders", handle, payloads=payloads(), dead_letter=dead())
    others = [CloudWatchLogs("/shop", "host"), CloudWatchMetrics("Shop"), TaskProtection(worker)]
    app = App(rds(), worker, *others, *(make() for make in PUBLISHERS.values()))
    actions = {action.lower() for action, _ in resources(app)}
    assert len(actions) == 18
    assert actions <= known_actions


def test_every_action_that_the_local_aws_asks_for_is_in_awss_reference(known_actions):
    params = {"logGroupName": "a", "Key": "a"}
    asked = {
        permission.action.lower()
        for service in LocalAws()._gateway.services.values()
        for operation in service.operations
        for permission in service.permissions(operation, params)
    }
    assert len(asked) > 35
    assert asked <= known_actions
