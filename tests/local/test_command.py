"""`trioruntime local` with topics and buckets, in a real process."""

import json
import subprocess
from contextlib import closing

import boto3
import pytest

from tests.sqs.test_addresses import PROGRAM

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
