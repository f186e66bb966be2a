"""Runs a `Scenario` against LocalAws, and checks the consumers' promises from the outside."""

import math
from collections import Counter
from unittest import mock

import trio

from tests.simulation.broken_telemetry import failing_observer
from tests.simulation.scenario import Scenario
from tests.simulation.scheduling import run_seeded
from trioruntime import App, State
from trioruntime.aws import AwsClient, AwsError
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer, Message
from trioruntime.sqs._consumer import convert, payloads
from trioruntime.testing import Observations

CLOSE_TIMEOUT = 5
MOST_STEPS = 200_000
HURRY = 0.1
TIME_TO_EMPTY = 900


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
        # How long decoding takes is the one thing that the seed does not fix.
        mock.patch.object(convert, "MAX_TURN", math.inf),
    ):
        steps = run_seeded(seed, world.live, on_step, filter_fails=world.scenario.filter_fails)
    assert not world.broken, f"run({seed}, {end_at_step}, {small}) broke: {sorted(world.broken)}"
    return steps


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
        self.faulted, self.cancelled_at = False, math.inf
        self.closes, self.running, self.observed = Counter(), Counter(), Observations()
        self.scope, self.app, self.ended_at = trio.CancelScope(), None, None
        self.fetches = Counter()  # How many have begun, for each message.
        self.fetching = Counter()  # How many are running, for each consumer's setting.
        remove = self.queue._store.remove
        self.queue._store.remove = lambda stored: (self.note_removal(stored), remove(stored))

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
            await self.handle(consumer, [message], options)

        async def batch(messages: list[Message[int]]):
            await self.handle(consumer, messages, options)

        kind, handler = (BatchConsumer, batch) if "batch_size" in options else (Consumer, single)
        if self.scenario.override_fails:
            kind = with_failing_observe(kind)
        consumer = kind(self.queue.name, handler, aws=injected if number % 2 else None, **options)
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
        with trio.move_on_after(TIME_TO_EMPTY):
            while self.queue.messages():
                await trio.sleep(1)
        self.expect(not self.queue.messages(), "the queue empties once the faults are over")

    def send(self, item):
        self.sent.append(item)
        self.queue.send(item.body, group=item.group)

    def inject(self, operation, fault, times):
        hidden = [message.id for message in self.queue.messages() if not message.visible]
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
        try:
            await trio.sleep(seconds)
        finally:
            self.fetching[id(payloads)] -= 1
            in_time = self.ended_at is None or trio.current_time() <= self.ended_at
            self.expect(in_time, "the stop cancels a fetch at once")
        if act == "succeed":
            return pointer.key.encode()
        self.excused.add(item.body)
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
        acts = [self.scenario.items[m.body].act(m.receive_count) for m in messages]
        bodies = {message.raw for message in messages}
        self.excused -= bodies
        self.expect(not (self.is_calm and self.in_hand & bodies), "a message has one handler")
        self.in_hand |= bodies
        try:
            await trio.sleep(acts[0][1])
            for message, (act, _) in zip(messages, acts, strict=True):
                self.give_verdict(message, act)
            if acts[0][0] == "raise":
                raise RuntimeError("as planned")
            self.note_return(messages, [act for act, _ in acts])
        except BaseException as error:
            by_the_stop = isinstance(error, trio.Cancelled) and not options["handler_timeout"]
            if by_the_stop and self.is_calm:
                in_time = trio.current_time() >= self.drain_ends(consumer.shutdown_timeout) - 1e-6
                self.expect(in_time, "a handler has the whole drain to finish in")
            if not (by_the_stop and options["on_interrupt"] == "release"):
                self.excused |= bodies
            if not (isinstance(error, trio.Cancelled) and bodies & self.scenario.swallowing):
                raise
        finally:
            self.running[consumer] -= 1
            self.in_hand -= bodies

    def note_return(self, messages, acts):
        held_up = set()
        for message, act in zip(messages, acts, strict=True):
            if act in ("retry", "reject"):
                held_up |= {message.group} - {None}
            elif message.group not in held_up:
                self.earned.add(message.raw)

    def give_verdict(self, message, act):
        if act == "ack":
            self.earned.add(message.raw)
            message.ack()
        elif act in ("retry", "reject"):
            self.excused.add(message.raw)
            if act == "reject":
                self.rejected.add(message.raw)
            message.retry() if act == "retry" else message.reject("as planned")

    @property
    def is_calm(self):
        """Whether nothing went wrong, and every message was kept hidden for as long as needed."""
        return not self.faulted and all(o["heartbeat"] for o in self.scenario.consumers)

    def dead_bodies(self):
        return {message.body for message in self.dead.messages()}

    def check_the_start(self, messages):
        if self.is_calm:
            again = self.earned & {message.raw for message in messages}
            self.expect(not again, "a finished message is not repeated")
        if self.scenario.suffix:
            done = self.earned | self.dead_bodies()
            for message in messages:
                ahead = (i for i in self.scenario.items[: message.body] if i.group == message.group)
                self.expect(all(item.body in done for item in ahead), "FIFO order holds")
                done.add(message.raw)

    def note_removal(self, stored):
        body, policy = stored.content.message_body, self.queue._store.settings.redrive
        may_be_redriven = policy and stored.receives_here >= policy.max_receives
        allowed = body in self.earned or body in self.dead_bodies() or may_be_redriven
        self.expect(allowed, "a message is deleted only after a success or an accepted copy")
        if body not in self.earned | self.rejected and not may_be_redriven:
            limits = [o["dead_letter"] for o in self.scenario.consumers if o["dead_letter"]]
            due = any(stored.receives_here >= each.max_receives for each in limits)
            self.expect(due, "a message is dead-lettered only if rejected or out of receives")

    async def note_close(self, client):
        self.closes[client] += 1

    def check_the_end(self, consumers):
        capacity = self.scenario.consumers[0].get("capacity")
        self.expect(not (capacity and capacity.in_use), "every shared slot is given back")
        left = self.queue.messages()
        accounted = self.earned | self.dead_bodies() | {message.body for message in left}
        self.expect(all(item.body in accounted for item in self.sent), "no message is lost")
        self.expect(not self.app.statistics().restarts, "no consumer crashes")
        drained = max(self.drain_ends(consumer.shutdown_timeout) for consumer in consumers)
        grace_period = self.scenario.grace_period
        bound = self.ended_at + grace_period - 1 if grace_period else drained + CLOSE_TIMEOUT
        self.expect(trio.current_time() <= bound + 1e-6, "the stop fits its bound")
        if not self.is_calm:
            return
        self.expect(not self.earned & {m.body for m in left}, "what finished is deleted")
        aborted = self.observed.total("poll", "cancelled")
        self.expect(not (aborted and self.scenario.lets_polls_finish), "open polls may finish")
        if not aborted:
            hidden = {m.body for m in left if not m.visible and not m.body.startswith("junk")}
            self.expect(hidden <= self.excused, "a stop leaves nothing hidden")
