"""Replicas under random limits, which are stopped, killed and cut off from their database.

Shared limits run their real SQL, on SQLite in memory with the virtual clock as its own. Each run
goes on until the queue and the table of parked messages are empty.
"""

import functools
import math
import random
from collections import Counter, defaultdict
from typing import NamedTuple

import pytest
import trio
from sqlalchemy import MetaData, StaticPool, create_engine

from tests.simulation.scenario import OPERATIONS, STUMBLES
from tests.simulation.scheduling import run_seeded
from trioruntime import App, Component, ComponentFailed, ServiceError
from trioruntime.db._interface import AbstractDatabase
from trioruntime.limits import Concurrency, Rate, _keys, _round, _store
from trioruntime.limits._tables import define_tables
from trioruntime.local import LocalAws
from trioruntime.sqs import BatchConsumer, Consumer, DeadLetter, Message
from trioruntime.sqs._consumer import admission
from trioruntime.testing._process import Network, Process, current_process, is_in_dead_process

MOST_STEPS = 100_000
TIME_TO_EMPTY = 400
MOST_IDLE_TIME = 4
MOST_TIME_BEHIND_A_BUSY_KEY = 20
LONGER_THAN_A_PERMIT = 32
CALM = ("none", "busy key")
METADATA = MetaData()


def run(seed):
    """Raise if a promise is broken, or else return the number of scheduler steps."""
    world = World(Scenario(seed))

    def on_step(count):
        if count == MOST_STEPS:
            world.broken.add("nothing spins")
            world.scope.cancel()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_keys, "read_clock", lambda connection: 1.8e9 + trio.current_time())
        patch.setattr(_store, "require_tables", lambda *arguments: None)
        if world.scenario.overflows:
            patch.setattr(admission, "MAX_LINE", 2)
        try:
            steps = run_seeded(seed, world.live, on_step)
        except* ComponentFailed:
            world.broken.add("no consumer crashes")
    assert not world.broken, f"run({seed}) broke: {sorted(world.broken)}"
    return steps


class Rule(NamedTuple):
    """A `Rate` if it has a *burst*, and else a `Concurrency`. *field* chooses an item's key."""

    name: str
    number: int
    burst: int | None
    field: int | None
    is_shared: bool


class Item(NamedTuple):
    kind: str
    keys: tuple[str, str]
    group: str
    sent_at: float
    seconds: float


class Scenario:
    """Limits, messages, and one kind of trouble for them. Stops and SQS's faults may join it."""

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        pick = chance.choice
        self.fifo, self.has_database = pick([False, False, True]), pick([False, False, True])
        faults = ["outage", "outage", "lost replies", "late reply"] * self.has_database
        self.trouble = pick(["none", "none", "busy key", "stops", "stops", "kill", *faults])
        self.dead_letters = pick([None, "by policy", "by policy", "by option"])
        self.max_receives = pick([3, 5] if self.trouble == "kill" else [1, 3, 3])
        self.latency, self.database_latency = pick([0, 0.002, 0.1]), pick([0.001, 0.03])
        self.replicas = pick([1, 2, 2]) if self.has_database else 1
        self.consumers = pick([1, 1, 2]) if self.replicas == 1 else 1
        self.overflows = pick([False, False, True])
        batches = {"batch_size": pick([2, 5]), "batch_wait": pick([0, 0.3])}
        self.options = pick([{}, {}, batches]) | {
            "concurrency": pick([1, 3, 10]),
            "prefetch": pick([0, 0, 5]),
            "retry": pick([0, 1]),
            "visibility_timeout": pick([5, 30]),
            "heartbeat": bool(self.dead_letters) or pick([True, False]),
            "on_lease_lost": pick(["cancel", "continue"]),
            "wait_time": 5,
        }
        self.rules = [self._rule(number) for number in range(pick([1, 1, 2, 3]))]
        self.items = [self._item() for _ in range(pick([3, 6, 10]))]
        self.begins = chance.uniform(0, 1.5)
        self.lasts = pick([0.3, 2, LONGER_THAN_A_PERMIT] if self.trouble == "outage" else [0.3, 2])
        self.cut_off = pick([{0}, {0}, {0, 1}])
        self.hangs = pick([False, True])
        self.stops = [chance.uniform(0, 1.5) for _ in range(pick([1, 3]))]
        self.shutdown_timeout = pick([0.1, 15])
        if self.trouble != "stops" and (self.trouble in CALM or chance.random() < 0.7):
            self.stops = []
        count = 0 if self.trouble in CALM else pick([0, 0, 2])
        self.stumbles = [(pick(OPERATIONS[1:]), pick(STUMBLES)) for _ in range(count)]
        self._fit_the_trouble()

    def _rule(self, number):
        pick = self.chance.choice
        count, burst = pick([(1, None), (1, None), (2, None), (pick([1, 4, 20]), pick([1, 1, 3]))])
        is_shared = self.has_database and (not number or pick([False, True]))
        return Rule(f"limit{number}", count, burst, pick([None, 0, 0, 1]), is_shared)

    def _item(self):
        pick = self.chance.choice
        kind = pick(["good"] * 12 + ["fails once", "key raises"])
        sent_at = pick([0, 0, self.chance.uniform(0, 2)])
        return Item(kind, (pick("aab"), pick("xyz")), pick("ABC"), sent_at, pick([0, 0.05, 0.4]))

    def _fit_the_trouble(self):
        """Set the scene, and leave out what the manual says is impossible."""
        self.items.sort(key=lambda item: item.sent_at)
        if self.trouble == "busy key":
            rules = [rule._replace(field=rule.field or 0) for rule in self.rules]
            self.rules = [rules[0]._replace(number=1, burst=None), *rules[1:]]
            self.items = [Item("busy", ("a", "x"), item.group, 0, 0) for item in self.items]
            self.items.append(Item("quiet", ("q", "q"), "Q", 0, 0))
            self.options |= {"concurrency": max(2, self.options["concurrency"]), "heartbeat": True}
            if "batch_size" in self.options:
                self.options["batch_wait"] = 0
        if self.trouble == "late reply":
            self.rules[0] = self.rules[0]._replace(number=self.chance.choice([1, 4]), burst=1)
            self.begins /= 4
        if self.lasts == LONGER_THAN_A_PERMIT:
            self.options["heartbeat"] = True
            self.items[1] = self.items[1]._replace(kind="long")
        if self.stumbles or (self.stops and self.trouble != "stops"):
            # A receive counts if what became of its message cannot be saved.
            self.max_receives = max(3, self.max_receives)
        # So short a drain aborts a poll, whose reply may be on its way with messages in it.
        aborted = len(self.stops) if self.latency and self.shutdown_timeout < 1 else 0
        self.max_receives += aborted
        if self.fifo and self.stops and self.dead_letters:
            # No copy can save a receive, so it matters how many stops a message meets.
            self.max_receives, self.shutdown_timeout = 4 + len(self.stops), 15
        is_keyed = any(rule.field is not None for rule in self.rules)
        unfit = {"key raises"} if not (is_keyed and self.dead_letters) else set()
        unfit |= {"fails once"} if self.max_receives - aborted == 1 else set()
        self.items = [i._replace(kind="good") if i.kind in unfit else i for i in self.items]


@functools.cache
def connect():
    """Return the one connection of all runs, since compiling the statements takes long."""
    engine = create_engine("sqlite://", poolclass=StaticPool)
    define_tables(METADATA)
    METADATA.create_all(engine)
    return engine.connect()


def sql(statement):
    return connect().connection.driver_connection.execute(statement)


@AbstractDatabase.register
class Database(Component):
    """One replica's way to the database. A transaction takes no time, but the network does."""

    def __init__(self, world, replica):
        super().__init__()
        self.world, self.replica, self.is_working = world, replica, False

    async def work(self, stopping):
        self.is_working = True  # The faults spare the start, which would fail.

    async def _run_apart(self, fn):
        scenario = self.world.scenario
        await trio.sleep(scenario.database_latency)
        has_begun = self.is_working and trio.current_time() >= scenario.begins
        is_struck = has_begun and self.replica in scenario.cut_off
        is_struck &= trio.current_time() < scenario.begins + scenario.lasts
        if is_in_dead_process() or (is_struck and scenario.trouble == "outage"):
            await trio.sleep(math.inf if scenario.hangs else 0)
            raise ServiceError("the database is down")
        with connect().begin():
            result = fn(connect())
        await trio.sleep(scenario.database_latency)
        if is_struck and scenario.trouble == "lost replies":
            raise ServiceError("it is not known whether the commit succeeded")
        if is_struck and scenario.trouble == "late reply" and result and result.answers:
            await trio.sleep(3)
        return result


class World:
    def __init__(self, scenario):
        self.scenario, self.broken = scenario, set()
        self.local = LocalAws()
        self.local.latency = scenario.latency
        suffix = ".fifo" if scenario.fifo else ""
        self.dead = self.local.create_queue(f"dead{suffix}")
        policy = {"dead_letter_queue": self.dead, "max_receives": scenario.max_receives}
        self.queue = self.local.create_queue(
            f"orders{suffix}", **policy if scenario.dead_letters == "by policy" else {}
        )
        self.scope, self.quiet_began = trio.CancelScope(), trio.Event()
        self.ids, self.calls, self.done, self.failed = {}, Counter(), Counter(), set()
        # For each key of each limit, how many messages run, and when each began.
        self.running, self.starts = Counter(), defaultdict(list)
        self.active_at = 0  # When a handler last ended, or a message was sent.

    def expect(self, holds, promise):
        if not holds:
            self.broken.add(promise)

    async def live(self):
        with connect().begin():
            for table in [*METADATA.tables, "sqlite_sequence"]:
                sql(f"DELETE FROM {table}")
        for operation, fault in self.scenario.stumbles:
            self.local.inject(operation, fault, times=2)
        with self.local.standing_in(), self.local._gateway.intercepted(Network()), self.scope:
            async with trio.open_nursery() as nursery:
                for replica in range(self.scenario.replicas):
                    nursery.start_soon(self.supervise, replica, nursery)
                for number, item in enumerate(self.scenario.items):
                    if item.sent_at:
                        await trio.sleep_until(item.sent_at)
                    group = item.group if self.scenario.fifo else None
                    self.ids[number] = self.queue.send(str(number), group=group)
                    self.active_at = trio.current_time()
                with trio.move_on_after(TIME_TO_EMPTY):
                    while not self.is_empty():
                        await trio.sleep(0.5)
                self.check_the_end()
                nursery.cancel_scope.cancel()

    def is_empty(self):
        parked = sql("SELECT count(*) FROM trioruntime_limit_messages").fetchone()[0]
        return not (parked or self.queue.messages())

    async def supervise(self, replica, nursery):
        scenario = self.scenario
        for seconds in () if replica else scenario.stops:
            await Process().run(functools.partial(self.serve_for, seconds))
        if scenario.trouble == "kill" and not replica:
            process = Process()
            nursery.start_soon(process.run, self.app(replica).serve)
            await trio.sleep(scenario.begins)
            process.kill()
        await Process().run(self.app(replica).serve)

    async def serve_for(self, seconds):
        app = self.app(0)
        async with app.running():
            await trio.sleep(seconds)
        self.expect(not app.statistics().restarts, "no consumer crashes")

    def app(self, replica):
        async def single(message: Message[int]):
            await self.handle(app, [message])

        async def batch(messages: list[Message[int]]):
            await self.handle(app, messages)

        scenario, db = self.scenario, Database(self, replica)
        options = scenario.options | {"limits": [self.limit(rule, db) for rule in scenario.rules]}
        if scenario.dead_letters == "by option":
            options["dead_letter"] = DeadLetter(self.dead.name, max_receives=scenario.max_receives)
        kind, handler = (BatchConsumer, batch) if "batch_size" in options else (Consumer, single)
        consumers = [kind(self.queue.name, handler, **options) for _ in range(scenario.consumers)]
        app = App(db, *consumers, signals=False, shutdown_timeout=scenario.shutdown_timeout)
        return app

    def limit(self, rule, db):
        def key(message):
            item = self.scenario.items[message.body]
            if item.kind == "key raises":
                raise KeyError("as planned")
            return item.keys[rule.field]

        options = {"db": db, "name": rule.name, "metadata": METADATA} if rule.is_shared else {}
        options["key"] = None if rule.field is None else key
        if rule.burst:
            return Rate(rule.number, burst=rule.burst, **options)
        return Concurrency(rule.number, **options)

    async def handle(self, app, messages):
        if is_in_dead_process():
            await trio.sleep_forever()
        self.expect(not app.statistics().restarts, "no consumer crashes")
        numbers = [message.body for message in messages.copy()]
        items = [self.scenario.items[number] for number in numbers]
        self.check_the_start(messages.copy())
        keys = [self.key_of(rule, item) for item in items for rule in self.scenario.rules]
        for key in keys:
            self.check_the_limit(key)
        try:
            await self.work_on(numbers, items)
        finally:
            self.running.subtract(keys)
            self.active_at = trio.current_time()
        for message in messages:
            self.done[message.body] += 1

    async def work_on(self, numbers, items):
        kinds = {item.kind for item in items}
        is_long = "long" in kinds and trio.current_time() < LONGER_THAN_A_PERMIT / 2
        if "quiet" in kinds:
            self.quiet_began.set()
        with trio.move_on_at(MOST_TIME_BEHIND_A_BUSY_KEY) as waiting:
            if "busy" in kinds:
                await self.quiet_began.wait()
        self.expect(not waiting.cancelled_caught, "a busy key does not hold up another")
        await trio.sleep(LONGER_THAN_A_PERMIT if is_long else items[0].seconds)
        failing = {n for n in numbers if self.scenario.items[n].kind == "fails once"} - self.failed
        if failing:
            self.failed |= failing
            raise RuntimeError("as planned")

    def key_of(self, rule, item):
        process = None if rule.is_shared else current_process.get()
        return rule, process, None if rule.field is None else item.keys[rule.field]

    def check_the_limit(self, key):
        rule, now, scenario = key[0], trio.current_time(), self.scenario
        self.running[key] += 1
        self.starts[key].append(now)
        if not rule.burst:
            self.expect(self.running[key] <= rule.number, "a Concurrency is never exceeded")
            return
        # A handler may begin after its slot: it waits for the reply, and for its call's last slot.
        late = _round.HORIZON + 2 * scenario.database_latency + 1e-4
        for count, first in enumerate(reversed(self.starts[key]), 1):
            most = rule.burst + (now - first + late) * rule.number
            self.expect(count <= most, "a Rate is never exceeded")

    def check_the_start(self, messages):
        scenario, items = self.scenario, self.scenario.items
        over = {*self.done, *self.dead_numbers()}
        all_succeed = all(item.kind not in ("fails once", "key raises") for item in items)
        is_calm = scenario.trouble in CALM and scenario.options["heartbeat"]
        if is_calm and all_succeed and not (scenario.overflows or self.running.total()):
            idle_time = trio.current_time() - self.active_at
            self.expect(idle_time <= MOST_IDLE_TIME, "a free permit is soon used")
        for message in messages:
            number = message.body
            self.expect(message.id == self.ids[number], "a message keeps its ID")
            self.expect(items[number].kind != "key raises", "a message without a key never runs")
            if is_calm:
                self.expect(number not in self.done, "a finished message is not repeated")
                self.expect(message.attempt <= self.calls[number] + 1, "waiting is no try")
            if scenario.fifo:
                ahead = {n for n in range(number) if items[n].group == items[number].group}
                self.expect(ahead <= over, "FIFO order holds")
            over.add(number)
            self.calls[number] += 1

    def dead_numbers(self):
        return {int(message.body) for message in self.dead.messages()}

    def check_the_end(self):
        items, dead = self.scenario.items, self.dead_numbers()
        bad = {number for number, item in enumerate(items) if item.kind == "key raises"}
        self.expect(self.is_empty(), "the queue and the table empty once the faults are over")
        self.expect(dead <= bad, "no message is dead-lettered for having waited")
        if self.is_empty():
            self.expect(self.ids.keys() <= {*self.done, *dead}, "no message is lost")
