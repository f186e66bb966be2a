"""`trioruntime local` with topics and buckets, in a real process."""

import json
import re
import subprocess
from contextlib import ExitStack, closing, contextmanager

import boto3
import pytest
from click.testing import CliRunner

from tests.sqs.test_addresses import PROGRAM
from trioruntime.cli import main

COMMAND = [PROGRAM, "local", "--port=0"]


def test_the_command_makes_topics_subscriptions_and_buckets():
    options = "--topic=idle --bucket=payloads --subscribe=events:a --subscribe-raw=events:b"
    with subprocess.Popen(
        [*COMMAND, *options.split()], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            lines = [process.stdout.readline().strip() for _ in range(8)]
            url = lines[1].removeprefix("export AWS_ENDPOINT_URL=")
            idle, events = (line.removeprefix("# Topic ") for line in lines[6:])
            session = boto3.Session("local", "local", region_name="us-east-1")
            with (
                closing(session.client("sns", endpoint_url=url)) as sns,
                closing(session.client("sqs", endpoint_url=url)) as sqs,
                closing(session.client("s3", endpoint_url=url)) as s3,
            ):
                assert [each["TopicArn"] for each in sns.list_topics()["Topics"]] == [events, idle]
                assert [each["Name"] for each in s3.list_buckets()["Buckets"]] == ["payloads"]
                sns.publish(TopicArn=events, Message="hello")
                [wrapped] = sqs.receive_message(QueueUrl=f"{url}/000000000000/a")["Messages"]
                [raw] = sqs.receive_message(QueueUrl=f"{url}/000000000000/b")["Messages"]
                assert json.loads(wrapped["Body"])["Message"] == raw["Body"] == "hello"
        finally:
            process.terminate()
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("option", "explanation"),
    [
        ("--bucket=Payloads", "--bucket 'Payloads': A bucket's name"),
        ("--subscribe=events", "expected TOPIC:QUEUE"),
        ("--subscribe-raw=events:a.fifo", "A FIFO queue cannot subscribe"),
        ("--topic=http://user:hunter2@127.0.0.1/t", "--topic takes a name, not a URL"),
    ],
)
def test_a_bad_option_is_explained(option, explanation):
    result = subprocess.run(
        [*COMMAND, option], capture_output=True, text=True, timeout=60, check=False
    )
    assert result.returncode != 0
    assert explanation in result.stderr
    assert "hunter2" not in result.stderr


SERVICE = """
from trioruntime import App
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.s3 import S3Payloads
from trioruntime.sns import TopicPublisher
from trioruntime.sqs import Consumer, DeadLetter

events = TopicPublisher("events", payloads=S3Payloads("payloads"))
logs = CloudWatchLogs("/shop", "host", create=False, flush_interval=0.1)
print("imported", flush=True)


async def ship(body: str):
    await events.send(body)
    logs.append(body)
    await logs.flush()
    print("shipped", body, flush=True)


app = App(logs, events, Consumer("orders", ship, wait_time=1, dead_letter=DeadLetter("dead")))
"""


@contextmanager
def running(directory, *arguments, **options):
    (directory / "service.py").write_text(SERVICE)
    with subprocess.Popen(
        [PROGRAM, *arguments], cwd=directory, stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.terminate()
            process.communicate()
    assert process.returncode == 0


@pytest.mark.slow
def test_the_command_makes_what_an_app_needs_with_the_settings_given(tmp_path):
    options = "--from service:app --host localhost --redrive orders:dead:3 --redrive dead:lost"
    options += " --visibility-timeout orders:90"
    with running(tmp_path, "local", "--port=0", *options.split()) as process:
        lines = [process.stdout.readline().strip() for _ in range(11)]
        assert "imported" not in lines
        url = lines[1].removeprefix("export AWS_ENDPOINT_URL=")
        session = boto3.Session("local", "local", region_name="us-east-1")
        with ExitStack() as stack:
            sqs, sns, s3, logs = (
                stack.enter_context(closing(session.client(name, endpoint_url=url)))
                for name in ("sqs", "sns", "s3", "logs")
            )
            dead, _, orders = sqs.list_queues()["QueueUrls"]
            found = sqs.get_queue_attributes(QueueUrl=orders, AttributeNames=["All"])["Attributes"]
            assert found["VisibilityTimeout"] == "90"
            assert json.loads(found["RedrivePolicy"]) == {
                "deadLetterTargetArn": "arn:aws:sqs:us-east-1:000000000000:dead",
                "maxReceiveCount": 3,
            }
            assert dead.endswith("/dead")
            assert len(sns.list_topics()["Topics"]) == len(s3.list_buckets()["Buckets"]) == 1
            assert logs.get_log_events(logGroupName="/shop", logStreamName="host")["events"] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("removed", "expected"), [("", "shipped 41"), ("sns:Publish", "LocalAws denied sns:Publish")]
)
def test_run_enforces_the_described_policy_on_the_app_but_not_on_send(tmp_path, removed, expected):
    (tmp_path / "service.py").write_text(SERVICE)
    describe = "describe service:app --format iam --account 123456789012 --region eu-west-1"
    policy = subprocess.check_output([PROGRAM, *describe.split()], cwd=tmp_path, text=True)
    policy = policy.replace(f', "{removed}"', "")
    (tmp_path / "policy.json").write_text(policy, encoding="utf-8-sig", newline="\r\n")
    run = "run service:app --local --port 0 --policy policy.json"
    with running(tmp_path, *run.split(), stderr=subprocess.STDOUT) as process:
        port = process.stdout.readline().strip().rpartition(":")[2]
        send = [PROGRAM, "send", "orders", "--local", "--port", port]
        subprocess.run(send, input=b"41\n", check=True, timeout=60)
        assert expected in next(
            line for line in process.stdout if re.search("denied|shipped", line)
        )


@pytest.mark.parametrize(
    ("content", "explanation"),
    [
        (None, "No such file"),
        (b"", "it is not JSON"),
        (b"null", "must be a JSON object"),
        (b"[" * 100_000, "it is not JSON"),
        (b" " * 2**21, "bytes at most"),
        (b'{"Statement": [], "Statement": []}', "'Statement' twice"),
        ('{"Statement": {"NotAction": "*"}}'.encode("utf-16"), "the element 'NotAction'"),
    ],
    ids=["missing", "empty", "null", "deep", "large", "repeated", "unevaluated"],
)
def test_a_bad_policy_file_is_explained(tmp_path, content, explanation):
    if content is not None:
        (tmp_path / "policy.json").write_bytes(content)
    result = CliRunner().invoke(main, ["local", "--port=0", f"--policy={tmp_path}/policy.json"])
    assert result.exit_code == 2
    assert explanation in result.stderr


@pytest.mark.parametrize(
    ("options", "explanation"),
    [
        ("--redrive a", "expected QUEUE:TARGET"),
        ("--redrive a:b:0", "maxReceiveCount"),
        ("--redrive a:b --redrive b:a", "circle"),
        ("--redrive a:b --redrive a:c", "only one redrive policy"),
        ("--visibility-timeout 30", "expected QUEUE:SECONDS"),
        ("--visibility-timeout a:50000", "0 to 43200"),
    ],
)
def test_a_bad_setting_of_a_queue_is_explained(options, explanation):
    result = CliRunner().invoke(main, ["local", "--port=0", *options.split()])
    assert result.exit_code == 2
    assert explanation in result.stderr
