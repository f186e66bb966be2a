"""Settings that cannot work, replies that refuse events, and lines that shipping causes."""

import json
import logging
import logging.handlers
import queue
import time

import httpx
import pytest
import trio

from trioruntime import StartError, Status
from trioruntime.aws import AwsClient
from trioruntime.cloudwatch import CloudWatchLogs, CloudWatchMetrics
from trioruntime.local import Fault

both_kinds = pytest.mark.parametrize("kind", ["logs", "metrics"])


def make(kind, **options):
    if kind == "logs":
        return CloudWatchLogs("group", "stream", create=False, **options)
    return CloudWatchMetrics("Shop", **options)


@both_kinds
@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("AWS_DEFAULT_REGION", None, "no region"),
        ("AWS_PROFILE", "missing", "missing"),
        ("AWS_ENDPOINT_URL", "ftp://127.0.0.1", "AWS_ENDPOINT_URL"),
        ("AWS_ACCESS_KEY_ID", None, "no credentials"),
        ("AWS_ACCESS_KEY_ID", "two words", "stray character"),
    ],
)
async def test_a_setting_that_cannot_work_fails_the_start(kind, variable, value, says, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    if value:
        monkeypatch.setenv(variable, value)
    with pytest.raises(StartError, match=says):
        async with make(kind).running():
            pass


@both_kinds
async def test_checking_the_settings_sends_nothing(kind):
    requests = []
    async with (
        AwsClient(transport=httpx.MockTransport(requests.append)) as aws,
        make(kind, aws=aws).running() as component,
    ):
        assert (await component.health()).status is Status.UP
    assert requests == []


@both_kinds
async def test_a_batch_that_is_too_large_is_split_and_only_a_lone_item_is_dropped(
    kind, local_aws, autojump_clock, caplog
):
    def proxy(request):
        body = json.loads(request.content)
        items = body.get("logEvents") or body.get("MetricData", [])
        names = [item.get("message") or item["MetricName"] for item in items]
        if len(names) > limit or "huge" in names:
            return httpx.Response(413, text="<html>Too large</html>")
        batches.append(names)
        return httpx.Response(200, json={})

    async def send(names):
        for name in names:
            component.append(name) if kind == "logs" else component.record(name, 1)
        await trio.sleep(61)

    batches, limit = [], 10
    names = [str(number) for number in range(100)]
    async with (
        AwsClient(transport=httpx.MockTransport(proxy)) as aws,
        make(kind, aws=aws).running() as component,
    ):
        await send([*names[:50], "huge", *names[50:]])
        assert [name for batch in batches for name in batch] == names
        statistics = component.statistics()
        assert (statistics.sent_events, statistics.dropped_events) == (100, 1)
        assert (await component.health()).status is Status.UP
        limit = 1000
        for _ in range(2):
            await send(names)
        assert batches[-1] == names
    assert "HTTP 413" in caplog.text


async def test_the_warning_says_why_events_were_rejected(local_aws, autojump_clock, caplog):
    async with CloudWatchLogs("group", "stream").running() as logs:
        for days in -15, -15, 0, 1:
            logs.append("line", time.time() + days * 86_400)
        await logs.flush()
        expired = b'{"rejectedLogEventsInfo": {"expiredLogEventEndIndex": 1}}'
        local_aws.inject("PutLogEvents", Fault.reply(200, expired))
        logs.append("line")
    assert "2 events that are over 14 days old" in caplog.text
    assert "1 events that are over 2 hours ahead" in caplog.text
    assert "1 events that are older than the group's retention" in caplog.text


async def test_behind_a_queue_handler_its_own_warnings_are_not_shipped(local_aws, autojump_clock):
    def users_factory(*args, **kwargs):
        record = logging.LogRecord(*args, **kwargs)
        record.shop = "eu"
        return record

    logs, records = CloudWatchLogs("group", "stream"), queue.Queue()
    handler = logs.handler()
    handler.setFormatter(logging.Formatter("%(shop)s %(message)s"))
    listener = logging.handlers.QueueListener(records, handler)
    queue_handler = logging.handlers.QueueHandler(records)
    original_factory = logging.getLogRecordFactory()
    logging.setLogRecordFactory(users_factory)
    logging.root.addHandler(queue_handler)
    try:
        async with logs.running():
            local_aws.inject("PutLogEvents", Fault.error("AccessDeniedException"))
            logs.append("first")
            await trio.sleep(60)
            logging.getLogger("shop").warning("second")
            assert any("could not send" in record.msg for record in records.queue)
            listener.start()
            listener.stop()
    finally:
        logging.root.removeHandler(queue_handler)
        logging.setLogRecordFactory(original_factory)
    shipped = [event.message for event in local_aws.log_events("group", "stream")]
    assert shipped == ["first", "eu second"]
