"""A message is dead-lettered only for its own fault, by `DeadLetter` and by a redrive policy."""

import json
from collections import Counter

import pytest
import trio

from tests.sqs.helpers import Handler, calls, counts, fail, fill
from trioruntime import App, Backoff, Capacity, Component, Status
from trioruntime.local import Fault
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message
from trioruntime.testing._process import Network, Process

NOTE = "trioruntime.dead_letter"


class Queues:
    """A queue and its dead-letter queue, joined by the consumer's option or by a policy."""

    def __init__(self, local_aws, by_policy, limit, suffix=""):
        self.local_aws = local_aws
        self.dead = local_aws.create_queue(f"dead{suffix}")
        policy = {"dead_letter_queue": self.dead, "max_receives": limit} if by_policy else {}
        self.orders = local_aws.create_queue(f"orders{suffix}", **policy)
        dead_letter = DeadLetter(self.dead.name, max_receives=limit)
        self.options = {} if by_policy else {"dead_letter": dead_letter}

    def consumer(self, handler, kind=Consumer, **options):
        return kind(self.orders.name, handler, **self.options, **options)

    async def emptied(self):
        await self.orders.wait_for(visible=0, hidden=0, delayed=0)

    def dead_bodies(self):
        return [message.body for message in self.dead.messages()]

    def deny_sends_to(self, queue):
        for operation in ("SendMessage", "SendMessageBatch"):
            denial = Fault.error("AccessDenied", status=403)
            self.local_aws.inject(operation, denial, times=None, queue=queue)


@pytest.fixture(params=["DeadLetter", "policy"])
def make(request, local_aws):
    return lambda limit, suffix="": Queues(local_aws, request.param == "policy", limit, suffix)


NUMBERS = [str(number) for number in range(21)]


@pytest.mark.parametrize("limit", [1, 2, 5])
@pytest.mark.parametrize("retry", [None, 0, Backoff(2)])
async def test_a_bad_head_takes_none_of_its_group_along(make, limit, retry, autojump_clock):
    queues, handler = make(limit, ".fifo"), Handler(failing=["0"] * 99)
    fill(queues.orders, *NUMBERS, group="A")
    async with queues.consumer(handler, retry=retry).running():
        await queues.emptied()
    assert handler.started == ["0"] * limit + NUMBERS[1:]
    assert queues.dead_bodies() == ["0"]


async def test_each_member_of_a_group_gets_all_its_tries(make, autojump_clock):
    async def handler(message: Message[str]):
        attempts.append((message.body, message.attempt))
        assert message.body != "0" and message.attempt == 3

    queues, attempts = make(3, ".fifo"), []
    fill(queues.orders, *NUMBERS[:10], group="A")
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert attempts == [(body, attempt) for body in NUMBERS[:10] for attempt in (1, 2, 3)]
    assert queues.dead_bodies() == ["0"]


async def test_a_group_that_waits_for_its_retry_leaves_its_slot_to_others(make, autojump_clock):
    queues, handler = make(5, ".fifo"), Handler(failing=["A"])
    for body in "AB":
        queues.orders.send(body, group=body)
    async with queues.consumer(handler, concurrency=1, retry=600).running():
        await queues.emptied()
    assert handler.started == ["A", "B", "A"]
    assert handler.times == pytest.approx([0, 0, 600], abs=1)


async def test_a_stop_keeps_the_delay_of_a_retry_in_place(make, autojump_clock):
    queues, handler = make(5, ".fifo"), Handler(failing=["0"])
    fill(queues.orders, "0", "1", group="A")
    async with queues.consumer(handler, retry=600).running():
        await trio.sleep(100)
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert handler.started == ["0", "0", "1"]
    assert handler.times[1] == pytest.approx(600, abs=2)


async def test_without_the_right_to_forward_a_bad_head_still_goes_alone(local_aws, autojump_clock):
    queues, handler = Queues(local_aws, True, 5, ".fifo"), Handler(failing=["0"] * 99)
    queues.deny_sends_to(queues.dead)
    fill(queues.orders, *NUMBERS[:10], group="A")
    async with queues.consumer(handler, retry=1).running():
        await queues.emptied()
    assert (queues.dead_bodies(), handler.finished) == (["0"], NUMBERS[1:10])


async def test_order_holds_when_only_the_head_is_delivered_again(local_aws, fifo, autojump_clock):
    local_aws.inject("ChangeMessageVisibilityBatch", Fault.entries({1: "Bad"}, sender_fault=True))
    handler = Handler(failing=["0"])
    fill(fifo, "0", "1", "2", group="A")
    async with Consumer("orders.fifo", handler, retry=0).running():
        await fifo.wait_for(acked=3)
    assert handler.started == ["0", "0", "1", "2"]


@pytest.mark.parametrize("suffix", ["", ".fifo"])
@pytest.mark.parametrize("limit", [1, 3])
async def test_only_the_bad_member_of_a_batch_is_dead_lettered(make, suffix, limit, autojump_clock):
    async def store(bodies: list[str]):
        if "7" in bodies:
            raise ValueError("no such product")
        stored.extend(bodies)

    queues, stored = make(limit, suffix), []
    fill(queues.orders, *NUMBERS, group="A")
    async with queues.consumer(store, BatchConsumer).running():
        await queues.emptied()
    [dead_letter] = queues.dead.messages()
    assert json.loads(dead_letter.attributes[NOTE])["reason"] == "ValueError: no such product"
    good = [body for body in NUMBERS if body != "7"]
    assert (stored if suffix else sorted(stored, key=int)) == good


async def test_the_dead_letters_of_a_group_keep_their_order(make, local_aws, autojump_clock):
    local_aws.latency = 0.01
    queues = make(3, ".fifo")
    fill(queues.orders, *NUMBERS[:10], group="A")
    async with queues.consumer(fail, BatchConsumer, retry=0).running():
        await queues.emptied()
    assert queues.dead_bodies() == NUMBERS[:10]
    notes = [json.loads(each.attributes[NOTE]) for each in queues.dead.messages()]
    numbers = [int(note["sequence_number"]) for note in notes]
    assert numbers == sorted(set(numbers))


async def test_what_a_poll_brings_during_the_stop_goes_to_the_next_consumer(make, autojump_clock):
    queues, handler = make(1), Handler()
    async with queues.consumer(handler).running() as consumer:
        await trio.sleep(1)
        consumer.request_stop()
        await trio.sleep(1)
        fill(queues.orders, *NUMBERS[:5])
    assert handler.started == []
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert (sorted(handler.finished), queues.dead_bodies()) == (NUMBERS[:5], [])


@pytest.mark.parametrize("suffix", ["", ".fifo"])
async def test_the_messages_that_wait_at_a_stop_are_not_dead_lettered(make, suffix, autojump_clock):
    queues, handler = make(1, suffix), Handler()
    bodies = [f"{number}:1" for number in range(10)]
    for body in bodies:
        queues.orders.send(body, group=body if suffix else None)
    async with queues.consumer(handler, concurrency=1, prefetch=9).running():
        await trio.sleep(0.5)
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert (sorted(handler.finished), queues.dead_bodies()) == (bodies, [])


async def test_a_message_is_the_same_after_many_stops_and_keeps_its_tries(make, autojump_clock):
    async def handler(message: Message[str]):
        seen.append((message.id, message.event_id, message.sent_at, dict(message.attributes)))
        attempts.append(message.attempt)
        if len(attempts) in (1, 8, 9):
            raise ValueError("no such product")
        await trio.sleep_forever()

    queues, seen, attempts = make(3), [], []
    message_id = queues.orders.send("a", attributes={"tenant": "x"})
    for _ in range(7):
        async with queues.consumer(handler, retry=0, shutdown_timeout=6).running():
            await trio.sleep(1)
    assert attempts == [1, 2, 2, 2, 2, 2, 2, 2, 3]
    assert all(each == seen[0] for each in seen)
    assert seen[0][0] == message_id
    [dead_letter] = queues.dead.messages()
    assert dead_letter.attributes.keys() == {"tenant", NOTE}
    assert json.loads(dead_letter.attributes[NOTE])["message_id"] == message_id


async def test_a_message_with_no_room_for_a_mark_survives_its_last_receive(make, autojump_clock):
    queues, handler = make(1), Handler()
    queues.orders.send("a:10", attributes={f"a{number}": "x" for number in range(10)})
    async with queues.consumer(handler, shutdown_timeout=6).running():
        await trio.sleep(1)
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert (handler.finished, queues.dead_bodies()) == (["a:10"], [])


@pytest.mark.parametrize("mark", ["junk", "{}", '{"message_id":"x","sent_timestamp":0,"tries":-1}'])
async def test_a_malformed_mark_is_ignored(make, mark, autojump_clock):
    async def handler(message: Message[str]):
        seen.append((message.id, message.attempt))

    queues, seen = make(3), []
    message_id = queues.orders.send("a", attributes={"trioruntime.copy": mark})
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert seen == [(message_id, 1)]


async def test_a_note_takes_the_place_of_the_event_id_if_it_must(make, autojump_clock):
    async def reject(message):
        message.reject("no")

    queues = make(3)
    attributes = {f"a{number}": "x" for number in range(9)}
    queues.orders.send("a", attributes=attributes | {"trioruntime.event_id": "e1"})
    async with queues.consumer(reject).running():
        await queues.emptied()
    [dead_letter] = queues.dead.messages()
    assert json.loads(dead_letter.attributes[NOTE])["event_id"] == "e1"


async def test_the_redrive_policy_moves_a_plain_failure_itself(local_aws, autojump_clock):
    queues = Queues(local_aws, True, 3)
    fill(queues.orders, "a")
    async with queues.consumer(fail).running():
        await queues.emptied()
    assert (queues.orders.statistics().redriven, calls(local_aws, "SendMessageBatch")) == (1, [])


@pytest.mark.parametrize("denied", ["orders", "dead"])
async def test_the_start_names_a_missing_permission_and_nothing_is_lost(
    make, denied, caplog, autojump_clock
):
    queues, handler = make(1), Handler()
    queues.deny_sends_to(getattr(queues, denied))
    fill(queues.orders, "a:1", "b:1", "c:1")
    async with queues.consumer(handler, concurrency=1, prefetch=2).running():
        assert f"lacks the permission sqs:SendMessage on the queue {denied}." in caplog.text
        await trio.sleep(0.5)
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert sorted(handler.finished) == ["a:1", "b:1", "c:1"]


async def test_the_start_says_that_it_may_not_read_the_policy(
    local_aws, queue, caplog, autojump_clock
):
    local_aws.inject("GetQueueAttributes", Fault.error("AccessDenied", status=403), times=None)
    async with Consumer("orders", fail, visibility_timeout=30).running():
        assert "lacks the permission sqs:GetQueueAttributes" in caplog.text


async def test_a_role_with_every_permission_starts_in_silence_and_sends_nothing(
    make, caplog, autojump_clock
):
    queues = make(3)
    async with queues.consumer(fail).running():
        pass
    assert (caplog.text, queues.orders.messages(), queues.dead.messages()) == ("", [], [])


async def test_a_handler_that_never_ends_keeps_a_suspect_waiting_only_briefly(
    local_aws, autojump_clock
):
    queues, handler = Queues(local_aws, False, 1), Handler()
    mark = json.dumps({"message_id": "first", "sent_timestamp": 0, "tries": 1})
    fill(queues.orders, "stuck:inf")
    async with queues.consumer(handler).running():
        await handler.has_started(1)
        queues.orders.send("suspect:inf", attributes={"trioruntime.copy": mark})
        await trio.sleep(10)
        fill(queues.orders, "later")
        await handler.has_started(3)
    assert handler.started == ["stuck:inf", "suspect:inf", "later"]
    assert handler.times == pytest.approx([0, 30, 90], abs=1.5)


async def test_health_is_down_while_every_slot_is_stuck(queue, autojump_clock):
    fill(queue, *["a:inf"] * 9, "b:2000", "c")
    handler = Handler()
    async with Consumer("orders", handler).running() as consumer:
        statuses = []
        for time in (890, 910, 1990, 2010):
            await trio.sleep_until(time)
            statuses.append((await consumer.health()).status)
        assert not handler.cancelled
    assert statuses == [Status.UP, Status.DOWN, Status.DOWN, Status.UP]


async def test_health_is_down_while_a_shared_capacity_is_stuck(local_aws, autojump_clock):
    capacity, consumers = Capacity(2), []
    for name in "ab":
        fill(local_aws.create_queue(name), "x:inf")
        consumers.append(Consumer(name, Handler(), capacity=capacity))
    async with App(*consumers).running() as app:
        await trio.sleep(910)
        health = await app.health()
    assert [each.status for each in health.components.values()] == [Status.DOWN] * 2


def replica(handler):
    capacity = Capacity(4)
    urgent = Consumer("urgent", handler, capacity=capacity, priority=1)
    return App(urgent, Consumer("bulk", handler, capacity=capacity))


async def test_a_full_replica_leaves_its_waiting_messages_to_an_idle_one(local_aws, autojump_clock):
    urgent, busy, idle = local_aws.create_queue("urgent"), Handler(), Handler()
    fill(local_aws.create_queue("bulk"), *["bulk:1800"] * 4)
    async with replica(busy).running():
        await busy.has_started(4)
        fill(urgent, *"abcd")
        await trio.sleep(1)
        async with replica(idle).running():
            await urgent.wait_for(acked=4, timeout=90)
    assert sorted(idle.finished) == [*"abcd"]


async def test_with_no_other_replica_the_waiting_messages_lose_nothing(local_aws, autojump_clock):
    dead, handler = local_aws.create_queue("dead"), Handler()
    urgent = local_aws.create_queue("urgent", dead_letter_queue=dead, max_receives=2)
    fill(local_aws.create_queue("bulk"), *["bulk:1790"] * 8)
    async with replica(handler).running():
        await handler.has_started(4)
        fill(urgent, *"abcd")
        await handler.has_started(8)
    assert (Counter(handler.started[4:8]), counts(dead)) == (Counter("abcd"), (0, 0, 0))


@pytest.mark.parametrize("suffix", ["", ".fifo"])
async def test_each_try_gets_a_body_that_no_earlier_one_has_changed(make, suffix, autojump_clock):
    async def store(rows: list[dict]):
        for row in rows:
            row["cents"] *= 100
        assert all(row["cents"] for row in rows)
        stored.extend(row["cents"] for row in rows)

    queues, stored = make(2, suffix), []
    for number, cents in enumerate([1, 1, 0, 1, 1]):
        queues.orders.send({"id": number, "cents": cents}, group="A")
    async with queues.consumer(store, BatchConsumer).running():
        await queues.emptied()
    assert stored == [100] * 4


async def test_a_message_that_failed_before_it_had_a_limit_still_runs(local_aws, autojump_clock):
    queues, handler = Queues(local_aws, False, 5), Handler()
    fill(queues.orders, *NUMBERS[:5])
    async with Consumer("orders", fail).running():
        await trio.sleep(220)
    async with queues.consumer(handler).running():
        await queues.emptied()
    assert (sorted(handler.finished), queues.dead_bodies()) == (NUMBERS[:5], [])


@pytest.mark.parametrize("limit", [2, 3, 5])
async def test_frequent_deploys_dead_letter_nothing_of_a_slow_group(make, limit, autojump_clock):
    queues, handler = make(limit, ".fifo"), Handler()
    bodies = [f"{number}:60" for number in range(10)]
    fill(queues.orders, *bodies, group="A")
    while queues.orders.messages():
        async with queues.consumer(handler).running():
            await trio.sleep(70)
    assert (handler.finished, queues.dead_bodies()) == (bodies, [])


@pytest.mark.parametrize("limit", [1, 3, 4])
async def test_one_deploy_makes_no_message_run_alone(local_aws, limit, autojump_clock):
    queues, handler = Queues(local_aws, limit > 1, limit, ".fifo"), Handler()
    for number in range(10):
        queues.orders.send(f"{number}:60", group=str(number))
    async with queues.consumer(handler).running():
        await handler.has_started(10)
    began = trio.current_time()
    async with queues.consumer(handler).running():
        await queues.emptied()
        assert trio.current_time() - began < 70


class Dependency(Component):
    pass


async def test_a_failure_during_the_drain_holds_back_no_last_receive(local_aws, autojump_clock):
    queues, handler, db = Queues(local_aws, True, 1, ".fifo"), Handler(["0:1"]), Dependency()
    for number in range(5):
        queues.orders.send(f"{number}:1", group=str(number))
    consumer = queues.consumer(handler, concurrency=1, prefetch=4, requires=[db])
    async with App(db, consumer).running():
        await trio.sleep(0.5)
    assert (len(handler.finished), queues.dead_bodies()) == (4, ["0:1"])


async def test_a_last_receive_runs_at_the_stop_despite_a_pause(local_aws, autojump_clock):
    queues, handler = Queues(local_aws, True, 1, ".fifo"), Handler()
    async with queues.consumer(handler).running() as consumer:
        await trio.sleep(1)
        consumer.pause()
        queues.orders.send("a", group="A")
        await trio.sleep(10)
        assert handler.started == []
    assert handler.finished == ["a"]


async def test_a_paused_consumers_suspect_holds_up_no_other_consumer(local_aws, autojump_clock):
    queues, other, handler = (
        Queues(local_aws, False, 2, ".fifo"),
        local_aws.create_queue("b"),
        Handler(),
    )
    queues.orders.send("suspect", group="A")
    async with Consumer("orders.fifo", fail, retry=1, wait_time=1).running():
        await trio.sleep(1.5)
        await queues.orders.wait_for(received=2)
    paused = queues.consumer(handler)
    async with App(paused, Consumer("b", handler)).running():
        await queues.orders.wait_for(received=3)
        paused.pause()
        await trio.sleep(6)
        other.send("b")
        await other.wait_for(acked=1, timeout=1)
    assert handler.finished[0] == "b"


async def die_of_fatal(local_aws, queue, dead):
    """Run a replica that has handled a message already, and so takes followers, until it dies."""

    async def handle(body: str):
        if body == "fatal":
            process.kill()
            await trio.sleep_forever()

    process, dead_letter = Process(), DeadLetter(dead.name, max_receives=2)
    queue.send("quick", group="other")
    consumer = Consumer(queue.name, handle, dead_letter=dead_letter)
    with local_aws._gateway.intercepted(Network()):
        await process.run(App(consumer, signals=False).serve)


def receive_counts(queue):
    return [message.receive_count for message in queue.messages() if message.group == "A"]


@pytest.mark.parametrize("ahead", [[], ["good"]])
async def test_a_suspect_that_kills_comes_back_without_its_followers(
    local_aws, fifo, ahead, autojump_clock
):
    dead = local_aws.create_queue("dead.fifo")
    fill(fifo, *ahead, "fatal", "a", "b", group="A")
    for stored in fifo._store.messages.values():
        stored.receive_count = 2
        fifo._store.hide(stored, 10)
    await die_of_fatal(local_aws, fifo, dead)
    assert receive_counts(fifo) == [3, 3, 3]
    await die_of_fatal(local_aws, fifo, dead)
    assert receive_counts(fifo) == [4, 3, 3]


async def test_followers_with_the_count_of_a_convicted_killer_are_handled(make, autojump_clock):
    queues, handler = make(5, ".fifo"), Handler()
    fill(queues.orders, "fatal", "a", "b", group="A")
    for stored in queues.orders._store.messages.values():
        stored.receive_count = 7 if queues.options else 4
    async with queues.consumer(handler).running():  # A new consumer takes one at a time.
        await queues.emptied()
    assert (handler.finished, queues.dead_bodies()) == (["a", "b"], ["fatal"])
