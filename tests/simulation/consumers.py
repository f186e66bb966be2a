"""Runs a `Scenario` against LocalAws, and checks the consumers' promises from the outside."""

import contextlib
import math
from collections import Counter
from unittest import mock

import trio

from tests.simulation.broken_telemetry import failing_observer
from tests.simulation.scenario import ENTRY_STUMBLE, FAILURES, Scenario
from tests.simulation.scheduling import run_seeded
from trioruntime import App, Backoff, State
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer, Message
from trioruntime.sqs._consumer import payloads
from trioruntime.testing import Observations

DEFAULT_GRACE_PERIOD = 30
MOST_STEPS = 200_000
HURRY = 0.1
TIME_TO_EMPTY = 900
# A FIFO follower's receives can count as tries, so `Backoff` may reach its limit several times.
TIME_TO_EMPTY_WITH_LONG_BACKOFFS = 3600


def run(seed, end_at_step=None, small=False):
    """Raise if a promise is broken, or else return the number of scheduler steps."""
    world = World(Scenario(seed, small))

    def on_step(count):
        if count == (end_at_step or world.scenario.end_at_step):
            world.end()
        if count == MOST_STEPS:
            world.broken.add("nothing spins")
            world.scope.cancel()

    with (
        mock.patch.object(AwsClient, "aclose", lambda client: world.note_close(client)),
        mock.patch.object(payloads, "fetch", world.fetch),
    ):
        try:
            steps = run_seeded(seed, world.live, on_step, filter_fails=world.scenario.filter_fails)
        except* SystemExit:
            world.broken.add("a handler cannot end the service")
    assert not world.broken, f"run({seed}, {end_at_step}, {small}) broke: {sorted(world.broken)}"
    return steps


async def passes_on(message, call_next):
    await call_next(message)


async def absorbs(message, call_next):
    with contextlib.suppress(Exception):
        await call_next(message)


async def times_out(message, call_next):
    with trio.move_on_after(1.5):
        await call_next(message)


async def tries_twice(message, call_next):
    try:
        await call_next(message)
    except Exception:
        await call_next(message)


MIDDLEWARE = {
    None: None,
    "passes on": [passes_on],
    "absorbs": [absorbs, passes_on],
    "times out": [times_out],
    "tries twice": [tries_twice],
}


def fail(act):
    if act == "return an error":
        return RuntimeError("as planned")
    if act == "return a coroutine":
        return trio.sleep(0)
    raise SystemExit if act == "exit" else RuntimeError("as planned")


def with_failing_observe(kind):
    class Failing(kind):
        def observe(self, *args, **kwargs):
            super().observe(*args, **kwargs)
            raise RuntimeError("the override fails")

    return Failing


class World:
    def __init__(self, scenario):
        self.scenario, self.broken = scenario, set()
        self.local = LocalAws()
        self.local.latency = scenario.latency
        self.local.polls_outlive_clients = scenario.polls_outlive_clients
        self.dead = self.local.create_queue(f"dead{scenario.suffix}")
        redrive = {"dead_letter_queue": self.dead, "max_receives": 4} if scenario.redrives else {}
        self.queue = self.local.create_queue(f"orders{scenario.suffix}", **redrive)
        self.sent = []
        self.earned = set()  # Those whose handler has succeeded or acknowledged them.
        self.excused = set()  # Those whose latest delivery may leave them hidden.
        self.rejected, self.in_hand = set(), set()
        self.acked_now = set()
        self.calls = Counter()  # How often each message has reached a handler.
        self.faults_of = Counter()  # How many tries of each message have failed.
        self.at_fault = set()  # Those whose latest try failed, and not for another message.
        self.faulted, self.cancelled_at = False, math.inf
        self.closes, self.running, self.observed = Counter(), Counter(), Observations()
        self.scope, self.app, self.ended_at = trio.CancelScope(), None, None
        self.fetches = Counter()  # How many have begun, for each message.
        self.fetching = Counter()  # How many are running, for each consumer's setting.
        self.failed_on = {}  # The receive on which each message last failed during the stop.
        self.given_back = Counter()  # How often the stop has released each without a failure.
        store = self.queue._store
        remove, hide = store.remove, store.hide
        store.remove = lambda stored: (self.note_removal(stored), remove(stored))
        store.hide = lambda stored, until: (self.note_hiding(stored, until), hide(stored, until))

    def expect(self, holds, promise):
        if not holds:
            self.broken.add(promise)

    async def live(self):
        with self.local.standing_in():
            tasks, injected = trio.lowlevel.current_statistics().tasks_living, AwsClient()
            consumers = [
                self.consumer(n, injected, o) for n, o in enumerate(self.scenario.consumers)
            ]
            failing = [failing_observer] if self.scenario.observer_fails else []
            self.app = App(
                *consumers,
                observers=[*failing, self.observed],
                signals=False,
                grace_period=self.scenario.grace_period,
            )
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.interfere, consumers)
                with self.scope:
                    await (
                        self.app.serve() if self.ended_at is None else trio.lowlevel.checkpoint()
                    )
                nursery.cancel_scope.cancel()
        self.expect(trio.lowlevel.current_statistics().tasks_living == tasks, "no task is left")
        self.expect(injected not in self.closes, "an injected client stays open")
        self.expect(set(self.closes.values()) <= {1}, "an owned client closes once")
        if self.observed.total("start", component="app"):
            self.expect(len(self.closes) == len(consumers[::2]), "every owned client closes")
            self.check_the_end(consumers)

    def consumer(self, number, injected, options):
        async def single(message: Message[int]):
            return await self.handle(consumer, [message], options)

        async def batch(messages: list[Message[int]]):
            return await self.handle(consumer, messages.copy(), options)

        kind, handler = (BatchConsumer, batch) if "batch_size" in options else (Consumer, single)
        if self.scenario.override_fails:
            kind = with_failing_observe(kind)
        given = options | {"middleware": MIDDLEWARE[options["middleware"]]}
        consumer = kind(self.queue.name, handler, aws=injected if number % 2 else None, **given)
        return consumer

    async def interfere(self, consumers):
        scenario = self.scenario
        events = [(item.sent_at, self.send, item) for item in scenario.items]
        events += [(at, self.inject, *fault) for at, *fault in scenario.faults]
        events += zip(
            sorted(scenario.pauses), [consumers[0].pause, consumers[0].resume], strict=False
        )
        if not scenario.empties:
            events.append((scenario.duration + 1, self.end))
            events.append((scenario.duration + 2, self.cancel_if_planned))
        for at, act, *args in sorted(events, key=lambda event: event[0]):
            await trio.sleep_until(at + 1 if act == self.inject else at)
            act(*args)
        if scenario.empties:
            await self.wait_until_empty(consumers)
            self.end()

    async def wait_until_empty(self, consumers):
        await trio.sleep(5)  # For the last faults to strike.
        self.local.clear_faults()
        consumers[0].resume()
        backs_off = any(isinstance(each["retry"], Backoff) for each in self.scenario.consumers)
        is_slow = backs_off and self.scenario.suffix
        with trio.move_on_after(TIME_TO_EMPTY_WITH_LONG_BACKOFFS if is_slow else TIME_TO_EMPTY):
            while self.queue.messages():
                await trio.sleep(1)
        self.expect(not self.queue.messages(), "the queue empties once the faults are over")

    def send(self, item):
        self.sent.append(item)
        self.queue.send(item.body, group=item.group)

    def inject(self, operation, fault, times):
        hidden = [
            each.id for each in self.queue.messages() if each.receive_count and not each.visible
        ]
        self.faulted = not self.scenario.only_deletes_stumble
        if fault:
            self.local.inject(operation, fault, times=times)
        elif hidden and not self.scenario.suffix:
            self.queue.duplicate(hidden[0])

    def end(self):
        if self.ended_at is None:
            self.ended_at = trio.current_time()
            if self.scenario.ending == "cancel":
                self.cancel()
            elif self.app and self.app.state is not State.NEW:
                self.app.request_stop(timeout=HURRY if self.scenario.ending == "hurry" else None)

    def cancel_if_planned(self):
        if self.scenario.ending == "stop, then cancel":
            self.cancel()

    def cancel(self):
        self.cancelled_at = min(self.cancelled_at, trio.current_time())
        self.scope.cancel()

    def drain_ends(self, shutdown_timeout):
        if self.ended_at is None:
            return math.inf
        allowed = HURRY if self.scenario.ending == "hurry" else shutdown_timeout
        return min(self.ended_at + allowed, self.cancelled_at)

    async def fetch(self, aws, payloads, pointer):
        """Stand in for S3, which is as slow and as faulty as the item says."""
        item = self.scenario.items[int(pointer.key)]
        [options] = [each for each in self.scenario.consumers if each["payloads"] is payloads]
        act, seconds = next(iter(item.fetches[self.fetches[item.number] :]), ("succeed", 0))
        self.fetches[item.number] += 1
        self.fetching[id(payloads)] += 1
        most = options["concurrency"] * options.get("batch_size", 1)
        self.expect(self.fetching[id(payloads)] <= most, "fetches follow the concurrency")
        self.excused.discard(item.body)
        # A message that is running out of receives is fetched and handled during the drain, unless
        # it can be copied. A FIFO message never can, and nor can any once SQS has refused a copy.
        cannot_go_back = any(
            each.group == item.group if item.group else self.faulted and each.body == item.body
            for each in self.queue.messages()
            if each.receive_count > 1
        )
        if item.group and not options["heartbeat"]:
            # Its last receive may have run out, so that the redrive policy has moved it meanwhile.
            cannot_go_back |= any(each.body == item.body for each in self.dead.messages())
        try:
            await trio.sleep(seconds)
        finally:
            self.fetching[id(payloads)] -= 1
            in_time = self.ended_at is None or trio.current_time() <= self.ended_at
            self.expect(in_time or cannot_go_back, "the stop cancels a fetch at once")
        if act == "succeed":
            return pointer.key.encode()
        self.excused.add(item.body)
        self.note_failure({item.body})
        if act == "fail":
            raise AwsError("as planned", code="InternalError")
        return b"junk"

    async def handle(self, consumer, messages, options):
        self.running[consumer] += 1
        self.expect(self.running[consumer] <= options["concurrency"], "the concurrency bound holds")
        if capacity := options.get("capacity"):
            self.expect(self.running.total() <= capacity.size, "the shared capacity holds")
        self.expect(len(messages) <= options.get("batch_size", 1), "the batch size holds")
        self.check_the_start(messages)
        acts = [self.scenario.items[m.body].act(self.calls[m.raw]) for m in messages]
        (ending, seconds), acts = acts[0], [act for act, _ in acts]
        bodies = {message.raw for message in messages}
        self.calls.update(bodies)
        # A verdict from an earlier call stands, if middleware is trying again.
        undecided = {message.raw for message in messages if message.verdict is None}
        self.excused -= undecided
        self.at_fault -= undecided
        self.expect(not (self.is_calm and self.in_hand & bodies), "a message has one handler")
        self.in_hand |= bodies
        try:
            # The verdicts come before the work, so that one which acted too soon would show.
            for message, act in zip(messages, acts, strict=True):
                self.give_verdict(message, act)
            await trio.sleep(seconds)
            if ending in FAILURES:
                self.excused |= bodies
                self.note_failure(bodies)
                return fail(ending)
            is_unfinished = ending == "wind up" and messages[0].stopping
            if is_unfinished:
                self.note_interruption(bodies, options)
            self.note_return(messages, is_unfinished)
        except trio.Cancelled:
            limits = [options["handler_timeout"], options["middleware"] == "times out" and 1.5]
            if any(limits):
                self.excused |= bodies
                self.note_failure(bodies)
            elif self.is_calm:
                in_time = trio.current_time() >= self.drain_ends(consumer.shutdown_timeout) - 1e-6
                self.expect(in_time, "a handler has the whole drain to finish in")
            self.note_interruption(bodies, options)
            if not bodies & self.scenario.swallowing:
                raise
            self.note_return(messages, is_unfinished=True)
        finally:
            self.running[consumer] -= 1
            self.in_hand -= bodies

    def note_failure(self, bodies):
        self.faults_of.update(bodies)
        if self.ended_at is not None:
            failed = (each for each in self.queue.messages() if each.body in bodies)
            self.failed_on |= {each.body: each.receive_count for each in failed}
        if len(bodies) == 1:
            self.at_fault |= bodies

    def note_interruption(self, bodies, options):
        if options["on_interrupt"] != "release":
            self.excused |= bodies
        if options["on_interrupt"] == "fail":
            self.faults_of.update(bodies)
            self.at_fault |= bodies

    def note_return(self, messages, is_unfinished):
        held_up = set()
        for message in messages:
            action = message.verdict and message.verdict.action
            if action != "ack" and (action or is_unfinished):
                held_up |= {message.group} - {None}
            elif message.group not in held_up:
                self.earned.add(message.raw)

    def give_verdict(self, message, act):
        if act in ("ack", "ack and raise"):
            message.ack()
        elif act == "ack now" and message.verdict is None:
            self.earned.add(message.raw)
            self.acked_now.add(message.raw)
            message.ack(now=True)
        elif act in ("retry", "reject", "defer"):
            self.excused.add(message.raw)
            self.note_failure({message.raw})
            if act == "reject":
                self.rejected.add(message.raw)
                message.reject("as planned")
            else:
                message.retry() if act == "retry" else message.defer(2)

    @property
    def is_calm(self):
        """Whether nothing went wrong, and every message was kept hidden for as long as needed."""
        return not self.faulted and all(o["heartbeat"] for o in self.scenario.consumers)

    def dead_bodies(self):
        return {message.body for message in self.dead.messages()}

    def check_the_start(self, messages):
        if self.is_calm:
            # Middleware that tries twice may pass on a message that it has had deleted.
            again = self.earned & {message.raw for message in messages} - self.acked_now
            self.expect(not again, "a finished message is not repeated")
        if self.scenario.suffix:
            done = self.earned | self.dead_bodies()
            for message in messages:
                ahead = (i for i in self.scenario.items[: message.body] if i.group == message.group)
                self.expect(all(item.body in done for item in ahead), "FIFO order holds")
                done.add(message.raw)

    def note_hiding(self, stored, until):
        body = stored.content.message_body
        if self.ended_at is not None and until <= trio.current_time():
            self.given_back[body] += self.failed_on.get(body) != stored.receive_count

    def note_removal(self, stored):
        body, policy = stored.content.message_body, self.queue._store.settings.redrive
        self.check_the_order_of_deletes(body)
        others = (each for each in self.queue._store.messages.values() if each is not stored)
        if body in self.earned or any(each.content.message_body == body for each in others):
            return
        may_be_redriven = policy and stored.receives_here >= policy.max_receives
        allowed = body in self.dead_bodies() or may_be_redriven
        self.expect(allowed, "a message is deleted only after a success or an accepted copy")
        self.check_the_blame(body)

    def check_the_order_of_deletes(self, body):
        scenario = self.scenario
        refuses_entries = any(fault == ENTRY_STUMBLE for _, _, fault, _ in scenario.faults)
        if scenario.suffix and self.is_calm and not (refuses_entries or body in self.acked_now):
            [group] = [item.group for item in scenario.items if item.body == body]
            first = next(each for each in self.queue.messages() if each.group == group)
            self.expect(first.body == body, "a FIFO group is deleted in order")

    def check_the_blame(self, body):
        """Check that *body*, which has become a dead letter, deserves that."""
        if body in self.rejected or body.startswith("junk") or not self.is_calm:
            return
        scenario = self.scenario
        if scenario.suffix and (scenario.pauses or "capacity" in scenario.consumers[0]):
            # On a FIFO queue, no copy can save the receive of a message that is given back.
            return
        limits = [4] * scenario.redrives
        limits += [scenario.dead_letter.max_receives] if scenario.dead_letter else []
        # For the same reason, another consumer counts as a try each time that a stop gave it back.
        tries = self.faults_of[body] + (self.given_back[body] if scenario.suffix else 0)
        deserved = body in self.at_fault and tries >= min(limits)
        self.expect(deserved, "only a message's own failures dead-letter it")

    async def note_close(self, client):
        self.closes[client] += 1

    def check_the_end(self, consumers):
        capacity = self.scenario.consumers[0].get("capacity")
        self.expect(not (capacity and capacity.in_use), "every shared slot is given back")
        left = self.queue.messages()
        accounted = self.earned | self.dead_bodies() | {message.body for message in left}
        self.expect(all(item.body in accounted for item in self.sent), "no message is lost")
        self.expect(not self.app.statistics().restarts, "no consumer crashes")
        bound = self.ended_at + (self.scenario.grace_period or DEFAULT_GRACE_PERIOD) - 1
        self.expect(trio.current_time() <= bound + 1e-6, "the stop fits its bound")
        if not self.is_calm:
            return
        self.expect(not self.earned & {m.body for m in left}, "what finished is deleted")
        aborted = self.observed.total("poll", "cancelled")
        self.expect(not (aborted and self.scenario.lets_polls_finish), "open polls may finish")
        if not aborted:
            hidden = {m.body for m in left if not m.visible and not m.body.startswith("junk")}
            if self.scenario.suffix and self.scenario.redrives:
                # The followers of a failed message stay hidden a little longer than it does.
                failed = {m.group for m in left if self.faults_of[m.body] or "junk" in m.body}
                hidden -= {m.body for m in left if m.group in failed}
            self.expect(hidden <= self.excused, "a stop leaves nothing hidden")
