import json
import signal
import subprocess
import sysconfig
from functools import partial
from pathlib import Path

import pytest
import trio

from trioruntime.local import Fault, LocalAws
from trioruntime.sqs import Consumer, DeadLetter

PROGRAM = Path(sysconfig.get_path("scripts"), "trioruntime")


class Served(LocalAws):
    def command(self, *args):
        return [PROGRAM, *args, "--local", "--port", self.served_port]

    async def cli(self, *args, stdin=b""):
        done = await trio.run_process(
            self.command(*args), stdin=stdin, capture_stdout=True, capture_stderr=True, check=False
        )
        return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.fixture
async def aws():
    local = Served()
    async with local.serving() as url:
        local.served_port = url.rpartition(":")[2]
        yield local


def bodies(queue):
    return [each.body for each in queue.messages()]


def note(source):
    return {"trioruntime.dead_letter": json.dumps({"reason": "no stock", "source": source.url})}


async def test_send_keeps_order_and_equal_lines_however_the_file_was_saved(aws):
    queue = aws.create_queue("q.fifo")
    lines = [str(number // 2) for number in range(250)]
    data = ("\ufeff" + "\r\n\r\n".join(lines)).encode()
    result = await aws.cli("send", "q.fifo", "--group", "g", stdin=data)
    assert result == (0, "Sent 250 messages to q.fifo: everything up to line 499.\n", "")
    assert bodies(queue) == lines


async def test_send_stops_at_a_bad_line_and_names_it(aws):
    queue = aws.create_queue("q")
    status, out, err = await aws.cli("send", "q", stdin=b"1\n\n2\n{\n3\n")
    assert (status, out) == (1, "Sent 2 messages to q: everything up to line 3.\n")
    assert "line 4: it is not JSON" in err
    assert sorted(bodies(queue)) == ["1", "2"]


async def test_send_names_the_line_that_sqs_refused(aws):
    queue = aws.create_queue("q")
    aws.inject("SendMessageBatch", Fault.entries({0: "InvalidMessageContents"}, sender_fault=True))
    status, out, _ = await aws.cli("send", "q", stdin=b"1\n2\n3\n")
    assert status == 1
    assert f"Sent {len(bodies(queue))} message" in out
    assert "Not sent: line 1.\n" in out


async def test_send_names_the_lines_whose_replies_were_lost(aws):
    queue = aws.create_queue("q.fifo")
    aws.inject("SendMessageBatch", Fault.lose_reply(), times=100)
    status, out, _ = await aws.cli("send", "q.fifo", "--group", "g", stdin=b"\n1\n")
    assert (status, bodies(queue)) == (1, ["1"])
    assert out == "Sent 0 messages to q.fifo.\nUnconfirmed, may have arrived: line 2.\n"


async def test_without_local_the_environment_says_where_sqs_is(aws, monkeypatch):
    queue = aws.create_queue("q")
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{aws.served_port}")
    await trio.run_process([PROGRAM, "send", "q"], stdin=b"1\n", capture_stdout=True)
    assert bodies(queue) == ["1"]


async def test_send_keeps_up_with_a_slow_pipe_and_reports_after_ctrl_c(aws, nursery, tmp_path):
    queue = aws.create_queue("q")
    with (tmp_path / "out").open("wb") as out:
        options = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out, "check": False}
        process = await nursery.start(
            partial(trio.run_process, aws.command("send", "q"), **options)
        )
        async with process.stdin:
            await process.stdin.send_all(b"1\n")
            await queue.wait_for(sent=1, timeout=60)
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 130
    expected = "Sent 1 message to q: everything up to line 1.\nInterrupted.\n"
    assert (tmp_path / "out").read_text() == expected


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        (["peek", "absent"], "does not exist"),
        (["send", "q", "absent.jsonl"], "No such file"),
        (["redrive", "q", "--to", "q"], "dead-letter queue itself"),
    ],
)
async def test_a_mistake_is_one_line(aws, args, cause):
    aws.create_queue("q")
    status, _, err = await aws.cli(*args)
    assert (status, err.count("\n")) == (1, 1)
    assert cause in err


async def test_peek_says_why_a_message_died_and_gives_it_back(aws):
    source, dlq = aws.create_queue("q"), aws.create_queue("dlq")
    message_id = dlq.send("a\nb\x9b", attributes=note(source) | {"blob": b"\x1b"})
    status, out, _ = await aws.cli("peek", "dlq")
    assert status == 0
    for text in (message_id, "no stock", source.url, r"a\nb\x9b", r"blob = b'\x1b'"):
        assert text in out
    assert dlq.statistics().visible == 1


@pytest.mark.slow
async def test_peek_shows_why_a_body_did_not_decode_and_its_first_id(aws):
    async def ship(order: dict[str, int]) -> None:
        pass

    source, _ = aws.create_queue("q"), aws.create_queue("dlq")
    first_id = source.send('{"id": "one"}')
    consumer = Consumer("q", ship, retry=0, dead_letter=DeadLetter("dlq", max_receives=2))
    with aws.standing_in():
        async with consumer.running():
            await source.wait_for(acked=1, timeout=60)
    _, out, _ = await aws.cli("peek", "dlq")
    for text in ("Expected `int`", f"first id   {first_id}\n", "died on    receive 2\n"):
        assert text in out


async def test_peek_shows_every_key_of_version_1_of_the_attribute(aws):
    stored = '{"reason": "no", "source": "http://h/1/q", "message_id": "m-1", "receive_count": 5}'
    aws.create_queue("dlq").send("a", attributes={"trioruntime.dead_letter": stored})
    _, out, _ = await aws.cli("peek", "dlq")
    rows = ["died       no", "from       http://h/1/q", "first id   m-1", "died on    receive 5"]
    assert "\n  ".join(rows) in out


@pytest.mark.parametrize("args", [["peek"], ["redrive", "q", "--to"]])
async def test_a_password_in_an_address_is_not_printed(aws, args):
    aws.create_queue("q")
    status, out, err = await aws.cli(*args, "http://user:hunter2@127.0.0.1/1/q")
    assert (status, "password" in err, "hunter2" in out + err) == (1, True, False)


def test_a_password_in_the_name_of_a_local_queue_is_not_printed():
    command = [PROGRAM, "local", "--port", "0", "--queue", "http://user:hunter2@127.0.0.1/1/q"]
    done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=60)
    assert (done.returncode, "not a URL" in done.stderr) == (2, True)
    assert "hunter2" not in done.stderr


async def test_redrive_moves_what_has_a_source_and_gives_back_the_rest(aws):
    source, dlq = aws.create_queue("q"), aws.create_queue("dlq")
    dlq.send("known", attributes=note(source) | {"tenant": "t"})
    dlq.send("unknown")
    status, out, _ = await aws.cli("redrive", "dlq")
    assert (status, bodies(source), bodies(dlq)) == (1, ["known"], ["unknown"])
    assert list(source.messages()[0].attributes) == ["tenant"]
    assert "Moved 1 message" in out
    assert "1 message left" in out
    assert dlq.statistics().visible == 1


async def test_a_limit_leaves_the_other_messages_untouched(aws):
    source, dlq = aws.create_queue("q"), aws.create_queue("dlq")
    for number in range(30):
        dlq.send(number, attributes=note(source))
    status, out, _ = await aws.cli("redrive", "dlq", "--limit", "12")
    assert (status, len(bodies(source)), len(bodies(dlq))) == (0, 12, 18)
    status, out, _ = await aws.cli("peek", "dlq", "--limit", "11")
    assert (status, out.count("no stock"), dlq.statistics().visible) == (0, 11, 18)
    assert sum(each.receive_count for each in dlq.messages()) == 11


async def test_redrive_says_when_a_message_is_in_both_queues(aws):
    source, dlq = aws.create_queue("q"), aws.create_queue("dlq")
    dlq.send(1, attributes=note(source))
    aws.inject("DeleteMessageBatch", Fault.error("AccessDenied"))
    status, out, _ = await aws.cli("redrive", "dlq")
    assert (status, bodies(source), bodies(dlq)) == (1, ["1"], ["1"])
    assert "1 stayed: it was copied but not deleted" in out


async def test_redrive_stops_a_group_at_its_first_failure(aws):
    target, dlq = aws.create_queue("q.fifo"), aws.create_queue("dlq.fifo")
    for body in "1234":
        dlq.send(body, group="g", dedup_id=body)
    aws.inject("SendMessageBatch", Fault.slow(0.001), times=2)
    aws.inject("SendMessageBatch", Fault.error("AccessDenied"))
    status, _, _ = await aws.cli("redrive", "dlq.fifo", "--to", "q.fifo")
    assert (status, bodies(target), bodies(dlq)) == (1, ["1", "2"], ["3", "4"])
    assert dlq.statistics().hidden == 0


@pytest.mark.slow
async def test_redrive_ends_though_a_consumer_sends_everything_back(aws):
    async def fail(body: str) -> None:
        raise ValueError

    dlq = aws.create_queue("dlq")
    source = aws.create_queue("q", dead_letter_queue=dlq)
    for number in range(25):
        dlq.send(number, attributes=note(source))
    with aws.standing_in():
        async with Consumer("q", fail, dead_letter=DeadLetter("dlq", max_receives=1)).running():
            status, out, _ = await aws.cli("redrive", "dlq")
            await dlq.wait_for(sent=50, visible=25, timeout=60)
    assert (status, out.splitlines()[0]) == (0, "Moved 25 messages from dlq.")
