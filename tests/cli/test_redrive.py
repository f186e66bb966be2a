"""What `peek` and `redrive` may read, and where, in what order and how `redrive` sends it."""

import json
import random
from contextlib import contextmanager

import click
import pytest
import trio

from tests.cli.test_operator_commands import add_letters, redrive_in_process
from tests.cli.test_queue_commands import aws, bodies, note
from trioruntime._messaging.wire import Attribute, Received, SystemAttributes
from trioruntime.aws import AwsClient
from trioruntime.cli import _redrive, _scan
from trioruntime.cli._peek import show_messages, show_summary
from trioruntime.cli._redrive_order import in_source_order
from trioruntime.local import Fault, LocalAws
from trioruntime.lowlevel import flatten_group
from trioruntime.sqs import Consumer, DeadLetter, Message
from trioruntime.sqs._queue import Address

__all__ = ["aws"]

EMPTY_RECEIVE = Fault.reply(200, b"{}")
DENIED = Fault.error("AccessDenied", status=403)


@pytest.fixture
def local():
    return LocalAws()


@contextmanager
def failing(text):
    """Expect the error that gives the command the status 1."""
    with pytest.raises((click.ClickException, ExceptionGroup)) as caught:
        yield
    [error] = flatten_group(ExceptionGroup("", [caught.value]))
    assert isinstance(error, click.ClickException)
    assert text in error.message


async def on_queue(local, name, work):
    with local.standing_in():
        async with AwsClient() as client:
            return await work(await Address(name=name).resolve(client))


async def peek(local, name, show=show_messages, **options):
    await on_queue(local, name, lambda queue: show(10, queue, trio.Event(), **options))


def calls(local, operation):
    return [call.params for call in local.calls if call.operation == operation]


def live_queue(local):
    queue = local.create_queue("live", dead_letter_queue=local.create_queue("dead"), max_receives=1)
    for number in range(3):
        queue.send(number)
    return queue


def fifo_pair(local):
    return local.create_queue("q.fifo"), local.create_queue("dlq")


def add_numbered(dlq, source, numbers, group="g", reason="no stock"):
    """Add dead letters in this order. Each body is its group and its sequence number."""
    for number in numbers:
        fields = {"reason": reason, "source": source.url, "sequence_number": str(number + 1)}
        attributes = {"trioruntime.dead_letter": json.dumps(fields)}
        dlq.send(f"{group}{number}", group=group, attributes=attributes)


def numbers_in(queue, group="g"):
    return [int(each.body[1:]) for each in queue.messages() if each.group == group]


@pytest.mark.parametrize("show", [show_messages, show_summary])
async def test_peek_receives_nothing_from_a_queue_with_a_redrive_policy(
    local, autojump_clock, show
):
    live_queue(local)
    with failing("--force"):
        await peek(local, "live", show)
    assert calls(local, "ReceiveMessage") == []


@pytest.mark.parametrize("show", [show_messages, show_summary])
async def test_peek_needs_force_if_it_may_not_look_for_a_policy(
    local, autojump_clock, show, capsys
):
    live_queue(local)
    local.inject("GetQueueAttributes", DENIED, times=None)
    with failing("sqs:GetQueueAttributes"):
        await peek(local, "live", show)
    assert calls(local, "ReceiveMessage") == []
    await peek(local, "live", show, force=True)
    assert "3 messages of live" in capsys.readouterr().out


@pytest.mark.parametrize(
    "options",
    [{}, {"to": "q", "dry_run": True}, {"to": "q", "reasons": ("x",)}, {"to": "q.fifo"}],
    ids=str,
)
async def test_a_redrive_that_may_leave_messages_refuses_a_queue_with_a_policy(
    local, autojump_clock, options
):
    live_queue(local)
    for name in ("q", "q.fifo"):
        local.create_queue(name)
    with failing("--force"):
        await redrive_in_process(local, "live", **options)
    assert calls(local, "ReceiveMessage") == []


async def test_a_redrive_that_moves_all_that_it_reads_needs_no_force(local, autojump_clock):
    live, target = live_queue(local), local.create_queue("q")
    await redrive_in_process(local, "live", to="q", limit=2)
    assert (bodies(target), [each.receive_count for each in live.messages()]) == (["0", "1"], [0])


@pytest.mark.slow
@pytest.mark.parametrize("args", [["peek"], ["redrive", "--dry-run", "--to", "dead"]])
async def test_force_reads_a_queue_with_a_policy(aws, args):
    live = live_queue(aws)
    status, _, err = await aws.cli(*args, "live")
    assert (status, "--force" in err, live.statistics().received) == (1, True, 0)
    status, out, _ = await aws.cli(*args, "live", "--force")
    assert (status, "3 messages" in out, live.statistics().visible) == (0, True, 3)


async def test_peek_shows_the_attributes_that_a_handler_does_not_see(local, autojump_clock, capsys):
    local.create_queue("q").send("a", attributes={"trioruntime.copy": "{}"})
    await peek(local, "q")
    assert "trioruntime.copy = {}" in capsys.readouterr().out


async def test_a_message_with_no_room_for_its_source_is_not_sent_to_another_queue(
    local, autojump_clock, capsys
):
    async def reject(message: Message[str]) -> None:
        message.reject("no")

    dlq = local.create_queue("dlq")
    a, b = local.create_queue("a", dead_letter_queue=dlq), local.create_queue("b")
    b.send("of b", attributes={f"a{number}": "x" for number in range(10)})
    with local.standing_in():
        async with Consumer("b", reject, dead_letter=DeadLetter("dlq")).running():
            await b.wait_for(acked=1)
    with failing("1 message could not be moved"):
        await redrive_in_process(local)
    assert (bodies(a), bodies(dlq)) == ([], ["of b"])
    assert "give --to" in capsys.readouterr().out
    assert calls(local, "ListDeadLetterSourceQueues") == []


async def test_an_empty_receive_ends_neither_a_peek_nor_a_redrive(local, autojump_clock, capsys):
    source, _ = add_letters(local, "x" * 30)
    local.inject("ReceiveMessage", EMPTY_RECEIVE, times=2)
    await peek(local, "dlq")
    assert "Showed 10 messages" in capsys.readouterr().out
    local.inject("ReceiveMessage", EMPTY_RECEIVE, times=2)
    await redrive_in_process(local)
    assert len(bodies(source)) == 30


async def test_redrive_fails_if_messages_remain_unread(local, autojump_clock):
    source, _ = add_letters(local, "x" * 30)
    await on_queue(local, "dlq", lambda queue: queue.receive(4, 0, 600))
    with failing("about 4 messages could not be read"):
        await redrive_in_process(local)
    assert len(bodies(source)) == 26


async def test_messages_that_another_reader_deleted_do_not_count_as_unread(
    local, autojump_clock, nursery
):
    async def take_two(queue):
        received = await queue.receive(2, 0, 600)
        nursery.start_soon(delete_soon, [each.receipt_handle for each in received])

    async def delete_soon(handles):
        await trio.sleep(0.5)
        await on_queue(local, "dlq", lambda queue: queue.delete(handles))

    source, dlq = add_letters(local, "x" * 5)
    await on_queue(local, "dlq", take_two)
    await redrive_in_process(local)
    assert (len(bodies(source)), bodies(dlq)) == (3, [])


async def test_a_dry_run_that_cannot_reach_the_end_of_a_fifo_group_succeeds(
    local, autojump_clock, capsys
):
    add_letters(local, "x" * 12, ".fifo", groups="g" * 12)
    await redrive_in_process(local, "dlq.fifo", dry_run=True)
    assert "About 2 messages could not be read: a FIFO queue" in capsys.readouterr().out


async def test_redrive_makes_three_calls_for_ten_messages(local, autojump_clock):
    source, dlq = add_letters(local, "x" * 200)
    await redrive_in_process(local)
    assert (len(bodies(source)), bodies(dlq)) == (200, [])
    assert len(local.calls) <= 65


async def test_a_failed_entry_keeps_only_its_own_message(local, autojump_clock):
    source, dlq = add_letters(local, "x" * 5)
    local.inject("SendMessageBatch", Fault.entries({1: "InternalError"}))
    local.inject("DeleteMessageBatch", Fault.entries({2: "InternalError"}))
    with failing("2 messages could not be moved"):
        await redrive_in_process(local)
    assert (bodies(source), bodies(dlq)) == (["0", "2", "3", "4"], ["1", "3"])


async def test_large_messages_are_split_between_calls(local, autojump_clock):
    source, dlq = add_letters(local, "")
    for _ in range(5):
        dlq.send("é" * 200_000, attributes=note(source))
    await redrive_in_process(local)
    assert sorted(len(call["Entries"]) for call in calls(local, "SendMessageBatch")) == [1, 2, 2]


async def test_batches_keep_to_the_rate(local, autojump_clock):
    source, _ = add_letters(local, "x" * 200)
    await redrive_in_process(local, rate=50)
    assert (len(bodies(source)), trio.current_time()) == (200, pytest.approx(3.9))


@pytest.mark.parametrize("seed", range(3))
async def test_groups_go_from_a_standard_queue_in_order_and_one_to_a_call(
    local, autojump_clock, seed
):
    source, dlq = fifo_pair(local)
    letters = [(group, number) for group in "abc" for number in range(15)]
    random.Random(seed).shuffle(letters)
    for group, number in letters:
        add_numbered(dlq, source, [number], group)
    await redrive_in_process(local)
    assert [numbers_in(source, group) for group in "abc"] == [list(range(15))] * 3
    sends = calls(local, "SendMessageBatch")
    assert [sorted(each["MessageGroupId"] for each in call["Entries"]) for call in sends] == [
        list("abc")
    ] * 15


async def test_a_fifo_dead_letter_queue_also_sends_one_of_a_group_to_a_call(local, autojump_clock):
    source, dlq = add_letters(local, "x" * 6, ".fifo", groups="ababab")
    local.inject("SendMessageBatch", Fault.entries({0: "InternalError"}))
    with failing("3 messages could not be moved"):
        await redrive_in_process(local, "dlq.fifo")
    assert (bodies(source), bodies(dlq)) == (["1", "3", "5"], ["0", "2", "4"])


@pytest.mark.parametrize("number", [None, "", "x", "9" * 5000, 7], ids=lambda each: repr(each)[:5])
def test_a_letter_without_a_usable_number_goes_by_its_time(number):
    def letter(body, sent, number):
        fields = {"source": "q.fifo"} | ({} if number is None else {"sequence_number": number})
        system = SystemAttributes(sent_timestamp=str(sent), message_group_id="g")
        attributes = {"trioruntime.dead_letter": Attribute("String", json.dumps(fields))}
        return _scan.ScannedMessage(Received(body, "handle", body, system, attributes))

    letters = [
        letter("e", 1000, "10"),
        letter("d", 1001, number),
        letter("b", 999, number),
        letter("c", 1002, "9"),
        letter("a", 998, number),
    ]
    assert [each.received.body for each in in_source_order(letters)] == list("abcde")


@pytest.mark.parametrize("operation", ["SendMessageBatch", "DeleteMessageBatch"])
async def test_a_failure_holds_back_the_rest_of_its_group_until_the_next_run(
    local, autojump_clock, operation
):
    source, dlq = fifo_pair(local)
    add_numbered(dlq, source, reversed(range(12)))
    local.inject(operation, Fault.slow(0), times=2)
    local.inject(operation, Fault.entries({0: "InternalError"}))
    with failing("10 messages could not be moved"):
        await redrive_in_process(local)
    assert sorted(numbers_in(dlq)) == list(range(2, 12))
    await redrive_in_process(local)
    assert numbers_in(source) == list(range(12))


async def test_a_limit_moves_the_start_of_a_group(local, autojump_clock):
    source, dlq = fifo_pair(local)
    add_numbered(dlq, source, reversed(range(25)))
    await redrive_in_process(local, limit=3)
    assert (numbers_in(source), dlq.statistics().visible) == ([0, 1, 2], 22)


async def test_a_letter_that_does_not_match_holds_back_only_its_own_source(local, autojump_clock):
    source, dlq = fifo_pair(local)
    other = local.create_queue("other.fifo")
    add_numbered(dlq, source, [2, 0])
    add_numbered(dlq, source, [1], reason="late")
    add_numbered(dlq, other, [4, 3])
    with failing("1 message could not be moved"):
        await redrive_in_process(local, reasons=("stock",))
    assert (numbers_in(source), numbers_in(other)) == ([0], [3, 4])


async def test_a_letter_with_no_source_holds_back_the_rest_of_its_group(local, autojump_clock):
    source, dlq = fifo_pair(local)
    add_numbered(dlq, source, [0])
    await trio.sleep(1)
    dlq.send("g1", group="g")
    await trio.sleep(1)
    add_numbered(dlq, source, [2])
    with failing("2 messages could not be moved"):
        await redrive_in_process(local)
    assert numbers_in(source) == [0]
    await redrive_in_process(local, to="q.fifo")
    assert numbers_in(source) == [0, 1, 2]


async def test_no_group_moves_while_a_letter_is_in_flight_elsewhere(local, autojump_clock, capsys):
    source, dlq = fifo_pair(local)
    standard = local.create_queue("q")
    add_numbered(dlq, source, range(5))
    dlq.send("tenant's", group="g", attributes=note(standard))
    await on_queue(local, "dlq", lambda queue: queue.receive(1, 0, 600))
    with failing("4 messages could not be moved"):
        await redrive_in_process(local)
    assert (bodies(source), bodies(standard), dlq.statistics().visible) == ([], ["tenant's"], 4)
    assert "not every message could be read; --unordered" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("module", "bound", "value", "error"),
    [
        (_redrive, "MAX_BYTES_TO_SORT", 2000, "not read to its end"),
        (_scan, "MAX_HELD", 20, "could not be moved"),
    ],
)
async def test_too_much_to_sort_moves_only_unordered(
    local, autojump_clock, monkeypatch, module, bound, value, error
):
    monkeypatch.setattr(module, bound, value)
    source, dlq = fifo_pair(local)
    add_numbered(dlq, source, reversed(range(40)))
    with failing(error):
        await redrive_in_process(local)
    assert (bodies(source), dlq.statistics().visible) == ([], 40)
    await redrive_in_process(local, unordered=True)
    assert sorted(numbers_in(source)) == list(range(40))


async def test_sorting_gives_up_if_letters_keep_arriving(
    local, autojump_clock, nursery, monkeypatch
):
    async def keep_adding():
        for number in range(1, 1000):
            await trio.sleep(0.1)
            add_numbered(dlq, source, [number])

    monkeypatch.setattr(_redrive, "MAX_ARRIVALS", 20)
    source, dlq = fifo_pair(local)
    add_numbered(dlq, source, [0])
    nursery.start_soon(keep_adding)
    with failing("more than 20 messages arrived"):
        await redrive_in_process(local)
    assert (bodies(source), dlq.statistics().hidden) == ([], 0)


@pytest.mark.slow
@pytest.mark.parametrize(("args", "order"), [([], [0, 1, 2]), (["--unordered"], [2, 0, 1])])
async def test_the_command_sorts_a_group_unless_told_not_to(aws, args, order):
    source, dlq = fifo_pair(aws)
    add_numbered(dlq, source, [2, 0, 1])
    result = await aws.cli("redrive", "dlq", *args)
    assert result == (0, "Moved 3 messages from dlq.\nAbout 0 messages left.\n", "")
    assert numbers_in(source) == order
