"""`stats`, `peek --summary` and the options of `redrive`."""

import json
import os
import pty
import signal
import subprocess
import uuid
from collections import Counter
from contextlib import closing, suppress
from functools import partial

import click
import pytest
import trio

from tests.cli.test_queue_commands import PROGRAM, aws, bodies
from tests.moto_server import session_with
from trioruntime.aws import AwsClient
from trioruntime.cli._reasons import matches, pattern_of, summary_lines
from trioruntime.cli._redrive import RedriveOptions, redrive_messages
from trioruntime.cli._stats import StatsCommand
from trioruntime.local import Fault, LocalAws
from trioruntime.sqs import Consumer, DeadLetter
from trioruntime.sqs._queue import Address

__all__ = ["aws"]

TRACE = "Root=1-5759e988-bd862e3fe1be46a994272793;Sampled=1"


def add_letters(local, reasons, suffix="", groups=None):
    """Make a queue, and a dead-letter queue whose bodies are the positions of *reasons*."""
    source, dlq = local.create_queue(f"q{suffix}"), local.create_queue(f"dlq{suffix}")
    for number, reason in enumerate(reasons):
        note = json.dumps({"reason": reason, "source": source.url})
        fifo = {"group": groups[number], "dedup_id": str(number)} if groups else {}
        dlq.send(number, attributes={"trioruntime.dead_letter": note}, **fifo)
    return source, dlq


async def redrive_in_process(local, name="dlq", **options):
    with local.standing_in():
        async with AwsClient() as client:
            queue = await Address(name=name).resolve(client)
            await redrive_messages(RedriveOptions(**options), queue, trio.Event())


async def start(nursery, command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return await nursery.start(partial(trio.run_process, command, check=False, **pipes))


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("order 7 took 1.5s", "order 1,234 took 30s", True),
        (f"no {uuid.UUID(int=1)}", f"no {uuid.UUID(int=2**127 - 1)}", True),
        ("no cus_9s6XKzkNRiz8i3", "no cus_N1ffrFe8Nx4bq", True),
        ("at 0x7f3a9c001d60", "at 0xdeadbeef", True),
        ("Http404Error", "Http500Error", False),
        ("KeyError: 'sku'", "KeyError: 'price'", False),
    ],
)
def test_only_ids_and_numbers_are_ignored_in_a_reason(first, second, same):
    assert (pattern_of(first) == pattern_of(second)) is same


def test_a_line_of_the_summary_is_printable_and_matches_its_reasons():
    reasons = [f"\x1b[2Jorder {number}\nfailed\ud800" for number in range(5)]
    lines = summary_lines(Counter(reasons))
    assert all(line.isprintable() for line in lines)
    count, text = lines[0].split(maxsplit=1)
    assert (count, lines[-1].strip()) == ("5", "and 2 others")
    assert all(matches(reason, [text]) for reason in reasons)
    assert not matches("order 1 failed", [text])


async def test_stats_shows_the_other_queues_when_one_is_missing(aws):
    dlq = aws.create_queue("dlq")
    dlq.send(1)
    aws.create_queue("q", dead_letter_queue=dlq, delay=900).send(1)
    status, out, _ = await aws.cli("stats", "absent", "q", "dlq")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert (status, lines[1:4]) == (1, ["absent ? ? ? ?", "q 0 0 1 1 in dlq", "dlq 1 0 0 -"])
    assert "does not exist" in lines[4]


@pytest.mark.parametrize("fault", [Fault.error("AccessDenied"), Fault.hang()])
async def test_stats_outlasts_a_denied_or_silent_queue(fault, autojump_clock, capsys):
    local = LocalAws()
    for name in "ab":
        local.create_queue(name).send(1)
    local.inject("GetQueueAttributes", fault)
    command = StatsCommand(["a", "b"], True, None)
    with local.standing_in():
        async with AwsClient() as client:
            with pytest.RaisesGroup(click.ClickException):
                await command.run(client, [Address(name="a"), Address(name="b")], trio.Event())
    rows = json.loads(capsys.readouterr().out)["queues"]
    assert {(row["waiting"], bool(row["error"])) for row in rows} == {(1, False), (None, True)}


@pytest.mark.parametrize("ending", ["ctrl-c", "closed pipe"])
async def test_watch_prints_a_line_for_each_look_and_ends_cleanly(aws, nursery, ending):
    command = aws.command("stats", "q", "--watch", "--json", "--interval", "0.1")
    process = await start(nursery, command)
    output = await process.stdout.receive_some()
    aws.create_queue("q").send(1)
    while b'"waiting": 1' not in output:
        output += (chunk := await process.stdout.receive_some())
        assert chunk
    looks = [json.loads(line)["queues"][0] for line in output.splitlines()]
    assert ("does not exist" in looks[0]["error"], looks[-1]["error"]) == (True, None)
    if ending == "ctrl-c":
        process.send_signal(signal.SIGINT)
    else:
        await process.stdout.aclose()
    assert await process.stderr.receive_some() == b""
    assert await process.wait() == 0


async def test_a_dry_run_changes_nothing_and_a_limit_counts_matches(autojump_clock, capsys):
    local = LocalAws()
    source, dlq = add_letters(local, ["other"] * 15 + ["no stock"] * 5)
    before = {each.id for each in dlq.messages()}
    await redrive_in_process(local, reasons=("stock",), dry_run=True)
    assert f"Would move 5 messages from dlq.\n5 would go to {source.url}" in capsys.readouterr().out
    assert ({each.id for each in dlq.messages()}, bodies(source)) == (before, [])
    await redrive_in_process(local, reasons=("stock",), limit=2)
    assert (len(bodies(source)), dlq.statistics().visible) == (2, 18)
    assert all(int(body) >= 15 for body in bodies(source))


async def test_a_match_does_not_overtake_an_earlier_message_of_its_group(autojump_clock):
    local = LocalAws()
    source, dlq = add_letters(local, "xyxxx", ".fifo", groups="aaabb")
    with pytest.RaisesGroup(click.ClickException, allow_unwrapped=True, flatten_subgroups=True):
        await redrive_in_process(local, "dlq.fifo", reasons=("x",), rate=1)
    assert [body for body in bodies(source) if body != "0"] == ["3", "4"]
    assert (bodies(dlq), dlq.statistics().hidden) == (["1", "2"], 0)


async def test_a_slow_rate_lets_no_held_message_expire(autojump_clock):
    local = LocalAws()
    source, dlq = add_letters(local, "yx" * 4)
    began = trio.current_time()
    await redrive_in_process(local, reasons=("x",), rate=0.002)
    assert 1500 <= trio.current_time() - began < 1510
    assert sorted(bodies(source)) == ["1", "3", "5", "7"]
    assert [each.receive_count for each in dlq.messages()] == [1] * 4
    assert dlq.statistics().visible == 4


async def test_a_message_that_could_not_be_kept_hidden_is_not_copied(autojump_clock, capsys):
    local = LocalAws()
    source, dlq = add_letters(local, "xx")
    local.inject("ChangeMessageVisibilityBatch", Fault.error("AccessDenied"), times=None)
    with pytest.RaisesGroup(click.ClickException, allow_unwrapped=True, flatten_subgroups=True):
        await redrive_in_process(local, rate=0.002)
    assert (len(bodies(source)), len(bodies(dlq))) == (1, 1)
    assert "1 stayed: it could not be kept hidden" in capsys.readouterr().out


async def test_ctrl_c_ends_a_slow_redrive_and_loses_nothing(aws, nursery):
    source, dlq = add_letters(aws, "x" * 5)
    process = await start(nursery, aws.command("redrive", "dlq", "--rate", "0.02"))
    await source.wait_for(sent=1, timeout=60)
    process.send_signal(signal.SIGINT)
    assert await process.wait() == 130
    assert sorted(bodies(source) + bodies(dlq)) == list("01234")
    assert dlq.statistics().visible == 4


@pytest.mark.parametrize("option", [["--reason", ""], ["--rate", "nan"], ["--rate", "0"]])
async def test_a_bad_option_moves_nothing(aws, option):
    source, _ = add_letters(aws, "x")
    status, _, err = await aws.cli("redrive", "dlq", *option)
    assert (status, option[0] in err, bodies(source)) == (2, True, [])


@pytest.mark.slow
@pytest.mark.parametrize("args", [["peek", "--summary"], ["redrive", "--dry-run"]])
async def test_progress_is_shown_on_a_terminal_and_only_there(aws, args):
    add_letters(aws, "x" * 25)
    status, out, err = await aws.cli(*args, "dlq")
    assert (status, err, "\x1b" in out) == (0, "", False)
    reader, terminal = pty.openpty()
    done = await trio.run_process(aws.command(*args, "dlq"), stderr=terminal, capture_stdout=True)
    os.close(terminal)
    shown = b""
    async with trio.lowlevel.FdStream(reader) as stream:
        # Linux reports the end of a terminal's output as an error.
        with suppress(trio.BrokenResourceError):
            async for chunk in stream:
                shown += chunk
    assert b"20 of about 25 read" in shown
    assert (shown.endswith(b"\r\x1b[K"), done.stdout.decode()) == (True, out)


async def test_the_trace_header_survives_forwarding_and_redrive(autojump_clock):
    async def fail(body: str) -> None:
        raise ValueError

    local = LocalAws()
    source, _ = add_letters(local, [])
    with local.standing_in():
        async with AwsClient() as client:
            header = {"AWSTraceHeader": {"DataType": "String", "StringValue": TRACE}}
            message = {"MessageBody": "a", "MessageSystemAttributes": header}
            await client.call("sqs", "SendMessage", QueueUrl=source.url, **message)
            async with Consumer("q", fail, dead_letter=DeadLetter("dlq", max_receives=1)).running():
                await source.wait_for(acked=1)
            await redrive_in_process(local)
            [received] = await (await Address(name="q").resolve(client)).receive(1, 1, 30)
    assert received.attributes.aws_trace_header == TRACE


@pytest.mark.slow
async def test_the_summary_counts_letters_that_sqs_moved(aws):
    _, dlq = add_letters(aws, ["order 1", "order 22"])
    aws.create_queue("other", dead_letter_queue=dlq, max_receives=1).send(1)
    with aws.standing_in():
        async with AwsClient() as client:
            queue = await Address(name="other").resolve(client)
            for _ in range(2):
                await queue.receive(1, 0, 0)
    status, out, _ = await aws.cli("peek", "dlq", "--summary")
    assert (status, dlq.statistics().visible) == (0, 3)
    assert "2  order <*>\n" in out
    assert "1  SQS moved it after too many receives\n" in out


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["", ".fifo"])
def test_an_operator_counts_and_redrives_on_moto(moto_url, suffix):
    def cli(*args):
        env = os.environ | {"AWS_ENDPOINT_URL": moto_url}
        return subprocess.check_output([PROGRAM, *args], env=env, text=True, timeout=60)

    name, dead = (uuid.uuid4().hex + suffix for _ in range(2))
    fifo = {"FifoQueue": "true", "ContentBasedDeduplication": "true"} if suffix else {}
    session = session_with("testing", "testing")
    with closing(session.create_client("sqs", endpoint_url=moto_url)) as sqs:
        dead_url = sqs.create_queue(QueueName=dead, Attributes=fifo)["QueueUrl"]
        arn = f"arn:aws:sqs:us-east-1:123456789012:{dead}"
        policy = {"RedrivePolicy": json.dumps({"deadLetterTargetArn": arn, "maxReceiveCount": 5})}
        url = sqs.create_queue(QueueName=name, Attributes=fifo | policy)["QueueUrl"]
        for reason in ("order 1 is late", "order 22 is late", "no stock"):
            note = json.dumps({"reason": reason, "source": url})
            sqs.send_message(
                QueueUrl=dead_url,
                MessageBody=reason,
                MessageAttributes={
                    "trioruntime.dead_letter": {"DataType": "String", "StringValue": note}
                },
                **({"MessageGroupId": "g"} if suffix else {}),
            )
    assert "2  order <*> is late\n" in cli("peek", dead, "--summary")
    assert "Moved 2 messages" in cli("redrive", dead, "--reason", "order <*> is", "--rate", "20")
    first, second = json.loads(cli("stats", name, dead, "--json"))["queues"]
    assert (first["waiting"], first["dead_letter_queue"], first["dead_letters"]) == (2, dead, 1)
    assert (second["waiting"], second["in_flight"]) == (1, 0)
