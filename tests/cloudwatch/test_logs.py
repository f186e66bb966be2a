import contextlib
import logging
import logging.config
import subprocess
import sys
import time

import boto3
import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked

from trioruntime import App, ConfigError, Job, StartError, Status
from trioruntime.aws import AwsClient, AwsError
from trioruntime.cloudwatch import CloudWatchLogs
from trioruntime.cloudwatch._logs import count_rejected
from trioruntime.local import Fault, LocalAws

PUT = "PutLogEvents"
DAY = 86_400


def lines(local_aws):
    return [event.message for event in local_aws.log_events("group", "stream")]


def puts(local_aws):
    return [call for call in local_aws.calls if call.operation == PUT]


@contextlib.contextmanager
def on_root_logger(logs, caplog):
    handler = logs.handler()
    logging.root.addHandler(handler)
    try:
        with caplog.at_level(logging.DEBUG):
            yield
    finally:
        logging.root.removeHandler(handler)


@pytest.fixture
def logs(local_aws):
    return CloudWatchLogs("group", "stream")


async def test_lines_go_on_the_timer_also_those_from_before_the_start(
    local_aws, logs, autojump_clock
):
    logs.append("early")
    async with logs.running():
        logs.append("late")
        await trio.sleep(16)
        assert lines(local_aws) == ["early", "late"]
    assert [call.at for call in puts(local_aws)] == [5]


async def test_a_full_batch_from_threads_goes_without_the_timer(local_aws):
    def write(name):
        for number in range(5000):
            logs.append(f"{name} {number}")

    def watch(observation):
        if observation.stage == "flush":
            flushed.set()

    flushed = trio.Event()
    logs = CloudWatchLogs("group", "stream", flush_interval=3600, observers=[watch])
    async with logs.running():
        async with trio.open_nursery() as nursery:
            for name in "abc":
                nursery.start_soon(trio.to_thread.run_sync, write, name)
        await flushed.wait()
    assert len(set(lines(local_aws))) == len(lines(local_aws)) == 15_000


async def test_batches_obey_the_count_byte_order_and_span_rules(local_aws, logs, autojump_clock):
    now = time.time()
    for text, at in [("x" * 400_000, now)] * 3 + [("y", now - n) for n in range(12_000)]:
        logs.append(text, at)
    logs.append("three days ago", now - 3 * DAY)
    async with logs.running():
        await logs.flush()
    assert [len(call.params["logEvents"]) for call in puts(local_aws)] == [2, 10_000, 2001, 1]
    assert len(lines(local_aws)) == 12_004


async def test_awkward_text_costs_the_next_line_nothing(local_aws, logs, autojump_clock):
    async with logs.running():
        for text in "", "한" * 700_000, "lone \ud800", "ok":
            logs.append(text)
    korean, surrogate, ok = lines(local_aws)
    assert (set(korean), len(korean)) == ({"한"}, 333_324)
    assert (surrogate, ok) == ("lone \\ud800", "ok")
    statistics = logs.statistics()
    assert (statistics.dropped_events, statistics.truncated_events) == (1, 1)


async def test_rejected_events_are_counted_and_not_sent_again(local_aws, autojump_clock):
    seen, now = [], time.time()
    async with CloudWatchLogs(
        "group", "stream", shutdown_observers=[seen.append]
    ).running() as logs:
        for text, at in ("old", now - 15 * DAY), ("good", now), ("new", now + 3 * 3600):
            logs.append(text, at)
        await trio.sleep(60)
    assert (lines(local_aws), len(puts(local_aws))) == (["good"], 2)
    assert (seen[0].outcome, seen[0].pending, seen[0].dropped) == ("success", 0, 2)


@pytest.mark.parametrize(
    ("info", "count"),
    [
        ({}, 0),
        ({"tooOldLogEventEndIndex": 2, "expiredLogEventEndIndex": 3}, 3),
        ({"tooOldLogEventEndIndex": 1, "tooNewLogEventStartIndex": 8}, 3),
        ({"expiredLogEventEndIndex": 6, "tooNewLogEventStartIndex": 5}, 10),
    ],
)
def test_rejected_ranges_are_counted_as_a_union(info, count):
    assert count_rejected(info, 10) == count


async def test_under_throttling_memory_is_bounded_and_it_catches_up(local_aws, autojump_clock):
    logs = CloudWatchLogs("group", "stream", max_buffer_bytes=126 * 100, flush_interval=3600)
    async with logs.running():
        local_aws.inject(PUT, Fault.throttle(), times=None)
        for number in range(3000):
            logs.append(f"{number:0100}")
            await trio.sleep(0.02)
            assert logs.statistics().buffered_events <= 200  # The buffer, and a batch on the wire.
        assert len(puts(local_aws)) < 40
        assert (await logs.health()).status is Status.DOWN
        local_aws.clear_faults()
        await trio.sleep(11)
        assert [int(line) for line in lines(local_aws)][-100:] == list(range(2900, 3000))
        assert logs.statistics().dropped_events == 3000 - len(lines(local_aws))


async def test_a_failed_flush_raises_and_keeps_its_lines_in_order(local_aws, logs, autojump_clock):
    async with logs.running():
        local_aws.inject(PUT, Fault.error("AccessDeniedException"))
        logs.append("first")
        with pytest.raises(AwsError, match="AccessDenied"):
            await logs.flush()
        logs.append("second")
    assert lines(local_aws) == ["first", "second"]


async def test_a_batch_that_can_never_succeed_does_not_block_the_rest(
    local_aws, logs, autojump_clock
):
    async with logs.running():
        local_aws.inject(PUT, Fault.error("InvalidParameterException"))
        logs.append("refused")
        await trio.sleep(6)
        logs.append("next")
    assert (lines(local_aws), logs.statistics().dropped_events) == (["next"], 1)


async def test_a_vanished_group_is_made_again(local_aws, logs, autojump_clock):
    async with logs.running(), AwsClient() as aws:
        await aws.call("logs", "DeleteLogGroup", logGroupName="group")
        logs.append("again")
    assert lines(local_aws) == ["again"]


async def test_nothing_is_created_unless_asked(local_aws, autojump_clock):
    async with CloudWatchLogs("group", "stream", create=False).running() as logs:
        logs.append("nowhere")
    assert {call.operation for call in local_aws.calls} == {PUT}
    assert logs.statistics().buffered_events == 1


async def test_a_stream_that_cannot_be_made_fails_the_start(local_aws, logs, autojump_clock):
    local_aws.inject("CreateLogStream", Fault.error("AccessDeniedException"))
    with pytest.raises(StartError, match="CreateLogStream"):
        await logs.serve()


async def test_listed_first_it_ships_the_last_lines_of_the_others(
    local_aws, logs, autojump_clock, caplog
):
    with on_root_logger(logs, caplog):
        async with App(logs, Job(trio.sleep_forever, name="worker")).running():
            pass
    assert lines(local_aws)[-1].startswith("worker stopped in")


async def test_its_own_warnings_are_not_shipped(local_aws, logs, autojump_clock, caplog):
    async with logs.running():
        with on_root_logger(logs, caplog):
            local_aws.inject(PUT, Fault.error("AccessDeniedException"))
            logging.getLogger("shop").debug("one line")
            await trio.sleep(60)
            assert logs.statistics().buffered_events == 0
    assert "could not send" in caplog.text
    assert lines(local_aws) == ["one line"]


async def test_boto3_reads_back_from_moto_the_users_line_and_none_of_botocores(moto_url, caplog):
    async with AwsClient(endpoint_url=moto_url) as aws:
        logs = CloudWatchLogs("/shop/orders", "replica-1", aws=aws)
        with on_root_logger(logs, caplog):
            async with logs.running():
                logging.getLogger("shop").debug("상자 %d", 1)
    assert any(record.name.startswith("botocore") for record in caplog.records)
    with contextlib.closing(boto3.client("logs", endpoint_url=moto_url)) as client:
        reply = client.get_log_events(logGroupName="/shop/orders", logStreamName="replica-1")
    _plan, started, own = (event["message"] for event in reply["events"])
    assert (started.startswith("logs started"), own) == (True, "상자 1")


def test_logging_can_be_configured_again_with_lines_in_the_buffer():
    program = """
import logging.config
from trioruntime.cloudwatch import CloudWatchLogs
logs = CloudWatchLogs("group", "stream")
config = {"version": 1, "handlers": {"cw": {"()": logs.handler}}, "root": {"handlers": ["cw"]}}
for _ in range(2):
    logging.config.dictConfig(config)
    logging.warning("buffered")
print(logs.statistics().buffered_events)
"""
    assert subprocess.check_output([sys.executable, "-c", program], timeout=60).strip() == b"2"


def test_bad_names_and_arguments_are_refused(logs):
    for group, stream in ("aws/x", "s"), ("two words", "s"), ("g", "a:b"), ("g", ""):
        with pytest.raises(ConfigError, match=r"(group|stream) must be"):
            CloudWatchLogs(group, stream)
    with pytest.raises(ValueError, match="epoch seconds"):
        logs.append("in milliseconds", time.time() * 1000)
    with pytest.raises(TypeError, match="not a bytes"):
        logs.append(b"line")


FAULTS = [
    Fault.throttle(),
    Fault.refuse(),
    Fault.hang(),
    Fault.slow(4),
    Fault.reply(200, b"<html>"),
    Fault.error("InvalidParameterException"),
    Fault.error("ResourceNotFoundException"),
]
STEPS = st.one_of(
    st.tuples(st.just("append"), st.integers(0, 700), st.sampled_from([0, 0, -2, -20, 1])),
    st.tuples(st.just("fault"), st.sampled_from(FAULTS), st.integers(1, 4)),
    st.tuples(st.just("wait"), st.floats(0, 10), st.booleans()),
)


@given(st.lists(STEPS, max_size=40), st.booleans())
def test_every_line_is_delivered_once_or_counted_as_dropped(steps, cancel):
    async def run():
        with local.standing_in(), trio.CancelScope() as scope:
            async with logs.running():
                for number, (kind, first, second) in enumerate(steps):
                    if kind == "append":
                        logs.append(f"{number} " * first, time.time() + second * DAY)
                    elif kind == "fault":
                        local.inject(PUT, first, times=second)
                    else:
                        with trio.move_on_after(first), contextlib.suppress(AwsError):
                            await (logs.flush() if second else trio.sleep_forever())
                await wait_all_tasks_blocked()
                if cancel:
                    scope.cancel()

    local, seen = LocalAws(), []
    logs = CloudWatchLogs(
        "group", "stream", max_buffer_bytes=2000, shutdown_observers=[seen.append]
    )
    trio.run(run, clock=MockClock(autojump_threshold=0))
    delivered = lines(local)
    assert len(set(delivered)) == len(delivered) == logs.statistics().sent_events
    assert sum(step[0] == "append" for step in steps) == len(delivered) + seen[0].dropped
