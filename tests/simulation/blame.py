"""Replicas that are stopped, killed and cut off from their database, and who is blamed for that.

Each run goes on until the queue is empty. Exactly the bad messages must then be dead letters.
"""

import json
import random
from collections import Counter

import trio

from tests.simulation.scheduling import run_seeded
from trioruntime import App, Backoff, Component, ServiceError
from trioruntime._core.outages import record_outage
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message
from trioruntime.sqs._consumer.acknowledge import FULL_BATCH_WAIT
from trioruntime.testing._process import Network, Process

MOST_STEPS = 400_000
TIME_TO_EMPTY = 20_000
CHECK_TIME = 0.01


def run(seed):
    """Raise if a promise is broken, or else return the number of scheduler steps."""
    world = World(Scenario(seed))

    def on_step(count):
        if count == MOST_STEPS:
            world.broken.add("nothing spins")
            world.scope.cancel()

    steps = run_seeded(seed, world.live, on_step)
    assert not world.broken, f"run({seed}) broke: {sorted(world.broken)}"
    return steps


class Scenario:
    """Messages that are good, fail once, always fail or kill, and one kind of trouble for them."""

    def __init__(self, seed):
        chance = random.Random(seed)
        pick = chance.choice
        self.fifo, self.by_policy = pick([False, True]), pick([False, True])
        self.trouble = pick(["none", "stops", "outage", "kills"])
        self.limit = pick([1, 2, 3, 5])
        self.latency = pick([0, 0.002, 0.1])
        self.groups = pick(["A", "ABC", "ABCDEFGHIJKLMNOPQRSTU"])
        batches = {"batch_size": pick([3, 10]), "batch_wait": pick([0, 0.5])}
        self.options = pick([{}, {}, batches]) | {
            "concurrency": pick([1, 3, 10]),
            "prefetch": pick([0, 0, 9]),
            "retry": pick([None, 0, 1, Backoff(0.5)]),
            "visibility_timeout": pick([5, 30]),
            "wait_time": pick([1, 5]),
            "on_interrupt": pick(["release", "expire"]),
        }
        self.replicas = 1 if self.trouble == "kills" else pick([1, 2])
        self.stops = [chance.uniform(0, 3) for _ in range(pick([1, 3, 8]))]
        self.shutdown_timeout = pick([0.1, 15])
        self.outage = (chance.uniform(0, 2), pick([0.5, 3, 100]))
        self.requires = pick([False, True])
        self.kinds = ["good"] * pick([3, 10, 21])
        self.seconds = [pick([0, 0.01, 0.3, 1]) for _ in self.kinds]
        others = ["bad", "bad", "asks to retry"][: pick([0, 1, 1, 3])]
        if self.trouble == "kills":
            others = ["killer"] * (1 if self.fifo else pick([1, 1, 2]))
        elif self.trouble == "none" and self.limit > 1 and "batch_size" not in self.options:
            others += ["fails once"] * pick([0, 9])
        for kind, place in zip(others, chance.sample(range(21), 21), strict=False):
            self.kinds[place % len(self.kinds)] = kind
        # The messages may have been received often before the consumer was given a `DeadLetter`.
        has_past = self.trouble == "none" and not (self.fifo or self.by_policy)
        self.earlier_receives = pick([0, 0, 9]) if has_past and "fails once" not in others else 0
        self._keep_within_the_limits()

    def _keep_within_the_limits(self):
        """Leave out what the manual says that a redrive policy makes impossible."""
        if self.by_policy and self.trouble == "kills":
            self.limit = max(self.limit, 2)
            if self.fifo and self.limit < 5:
                self.groups = "A"
                self.options = {k: v for k, v in self.options.items() if "batch" not in k}
        if self.fifo and self.trouble == "stops":
            # No copy can save a receive, so it matters how many stops a message meets.
            self.shutdown_timeout = 15
            if not (self.by_policy and self.limit <= 2):
                self.stops = self.stops[: max(1, self.limit - 2)]


def number_of(body):
    return json.loads(body)[0]


class Outage(ServiceError):
    pass


class Database(Component):
    def __init__(self, world):
        super().__init__()
        self.world, self.last_check_passed = world, True

    async def check(self):
        await trio.sleep(CHECK_TIME)
        self.last_check_passed = not self.world.is_down()
        if not self.last_check_passed:
            raise OSError("down")


class Receives(Network):
    """Notes when SQS gives out each message, and with what count."""

    def __init__(self):
        self.made = []
        self.came_after = {}  # The messages that stood before each one in its latest receive.

    def performed(self, operation, params, result):
        numbers = []
        for message in result.get("Messages", ()):
            number = number_of(message["Body"])
            count = int(message["Attributes"]["ApproximateReceiveCount"])
            self.made.append((trio.current_time(), number, count))
            self.came_after[number] = numbers.copy()
            numbers.append(number)

    def between(self, start, end, least_count=1):
        return {n for at, n, count in self.made if start <= at <= end and count >= least_count}


class World:
    def __init__(self, scenario):
        self.scenario, self.broken = scenario, set()
        self.local = LocalAws()
        self.local.latency = scenario.latency
        suffix = ".fifo" if scenario.fifo else ""
        self.dead = self.local.create_queue(f"dead{suffix}")
        policy = {"dead_letter_queue": self.dead, "max_receives": scenario.limit}
        self.queue = self.local.create_queue(
            f"orders{suffix}", **policy if scenario.by_policy else {}
        )
        self.scope, self.process, self.receives = trio.CancelScope(), None, Receives()
        # The messages that have lost a try in one of the ways that the manual lists as limits.
        self.unlucky = set()
        self.begun = set()
        self.done, self.failures, self.deaths, self.ids = [], Counter(), 0, {}

    def expect(self, holds, promise):
        if not holds:
            self.broken.add(promise)

    def group_of(self, number):
        groups = self.scenario.groups
        return groups[number % len(groups)] if self.scenario.fifo else None

    def is_down(self, after=0):
        begins, lasts = self.scenario.outage
        age = trio.current_time() + after - begins
        return self.scenario.trouble == "outage" and 0 <= age < lasts

    async def live(self):
        for number in range(len(self.scenario.kinds)):
            self.ids[number] = self.queue.send([number], group=self.group_of(number))
        for stored in self.queue._store.messages.values():
            stored.receive_count = self.scenario.earlier_receives
        with self.local.standing_in(), self.local._gateway.intercepted(self.receives), self.scope:
            async with trio.open_nursery() as nursery:
                for number in range(self.scenario.replicas):
                    nursery.start_soon(self.supervise, number)
                with trio.move_on_after(TIME_TO_EMPTY):
                    while self.queue.messages():
                        await trio.sleep(1)
                self.check_the_end()
                nursery.cancel_scope.cancel()

    async def supervise(self, replica):
        stops = self.scenario.stops if self.scenario.trouble == "stops" and not replica else []
        for seconds in stops:
            async with self.app(self.scenario.shutdown_timeout).running():
                await trio.sleep(seconds)
                aborted_at = trio.current_time() + self.scenario.shutdown_timeout
            # A poll that the stop has aborted may have had its reply on the way.
            self.unlucky |= self.receives.between(aborted_at - self.scenario.latency, aborted_at)
        while True:
            self.process = Process()
            await self.process.run(self.app(15).serve)
            await trio.sleep(1)

    def app(self, shutdown_timeout):
        async def single(message: Message[list[int]]):
            await self.handle(db, [message])

        async def batch(messages: list[Message[list[int]]]):
            await self.handle(db, messages)

        scenario, db = self.scenario, Database(self)
        options = scenario.options | {"requires": [db] if scenario.requires else []}
        if not scenario.by_policy:
            options["dead_letter"] = DeadLetter(self.dead.name, max_receives=scenario.limit)
        kind, handler = (BatchConsumer, batch) if "batch_size" in options else (Consumer, single)
        consumer = kind(self.queue.name, handler, **options)
        return App(db, consumer, signals=False, shutdown_timeout=shutdown_timeout)

    async def handle(self, db, messages):
        # This copy is no loop over *messages*, whose first one leaves out what is held back.
        given = messages.copy()
        kinds = {
            number_of(message.raw): self.scenario.kinds[number_of(message.raw)] for message in given
        }
        for message in given:
            self.expect(message.id == self.ids[number_of(message.raw)], "a message keeps its ID")
            self.check_the_first_attempt(message)
        began = trio.current_time()
        await trio.sleep(self.scenario.seconds[number_of(given[0].raw)])
        if self.is_down():
            if self.scenario.requires and db.last_check_passed and not self.is_down(2 * CHECK_TIME):
                self.unlucky.update(kinds)  # No health check may see this outage.
            error = OSError("down") if self.scenario.requires else Outage("down")
            if not self.scenario.requires:
                record_outage(error, db)
            raise error
        if "killer" in kinds.values():
            await self.die(began)
        failing = [
            number
            for number, kind in kinds.items()
            if kind == "bad" or (kind == "fails once" and not self.failures[number])
        ]
        if failing:
            self.failures.update(failing if len(kinds) == 1 else ())
            raise RuntimeError("as planned")
        for message in messages:
            number = number_of(message.raw)
            self.expect(message.body == [number], "each try gets the body that was sent")
            message.body.clear()
            if kinds[number] == "asks to retry":
                self.failures[number] += 1
                message.retry()
            else:
                self.check_the_order(number)
                self.done.append(number)

    async def die(self, began):
        if self.scenario.by_policy and not self.scenario.fifo:
            # A last receive whose reply came after this handler began may not have a copy yet.
            now, latency = trio.current_time(), self.scenario.latency
            since = max(began - latency + 1e-9, now - 3 * latency - FULL_BATCH_WAIT)
            self.unlucky |= self.receives.between(since, now, least_count=self.scenario.limit)
        self.deaths += not self.process.is_dead
        self.process.kill()
        await trio.sleep_forever()

    def dead_letters(self):
        return {number_of(message.body): message for message in self.dead.messages()}

    def check_the_first_attempt(self, message):
        number = number_of(message.raw)
        if self.scenario.fifo and self.scenario.trouble == "stops" and number not in self.begun:
            self.begun.add(number)
            if self.group_of(number) in map(self.group_of, self.receives.came_after[number]):
                self.expect(message.attempt == 1, "a follower's receives are not its tries")

    def check_the_order(self, number):
        if self.scenario.fifo:
            ahead = {n for n in range(number) if self.group_of(n) == self.group_of(number)}
            self.expect(ahead <= {*self.done, *self.dead_letters()}, "FIFO order holds")

    def check_the_end(self):
        scenario, dead = self.scenario, self.dead_letters()
        kinds = dict(enumerate(scenario.kinds))
        good = {number for number, kind in kinds.items() if kind in ("good", "fails once")}
        self.expect(not self.queue.messages(), "the queue empties")
        wronged = (good & dead.keys()) - self.unlucky
        self.expect(not wronged, "only a message's own failures dead-letter it")
        self.expect(good <= {*self.done, *dead}, "no message is lost")
        self.expect(kinds.keys() - good <= dead.keys(), "a bad message is dead-lettered")
        # A death between a copy and the delete of its original leaves two, each with its own count.
        letters = [kinds[number_of(message.body)] for message in self.dead.messages()]
        killers = max(letters.count("killer"), scenario.kinds.count("killer"))
        self.expect(self.deaths <= killers * (scenario.limit + 4), "the deaths are few")
        # A FIFO message cannot take its count along to another process.
        is_counted = not (scenario.fifo and scenario.trouble == "stops")
        is_counted &= not scenario.earlier_receives
        for number in dead.keys() - good:
            note = json.loads(dead[number].attributes.get("trioruntime.dead_letter", "{}"))
            if kinds[number] == "killer":
                has_room = not (scenario.fifo and scenario.by_policy and scenario.limit < 5)
                has_room &= number not in self.unlucky
                says_so = "kills the process" in note.get("reason", "")
                self.expect(says_so or not has_room, "the reason names the deaths")
            elif "batch_size" in scenario.options:
                has_failed = self.failures[number] or number in self.unlucky
                self.expect(has_failed or not is_counted, "it has failed by itself")
            elif is_counted:
                tries = self.failures[number] + (number in self.unlucky)
                self.expect(tries >= scenario.limit, "it has had all its tries")
                # A failure is excused if an outage or a stop follows before its health check ends.
                may_be_excused = scenario.requires and scenario.trouble != "none"
                extra = self.failures[number] > scenario.limit and not may_be_excused
                self.expect(not extra, "it has had no more than its tries")
