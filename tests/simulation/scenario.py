"""Random settings, messages and faults for a few consumers of one queue."""

import math
import random
from dataclasses import dataclass

from trioruntime import Backoff, Capacity
from trioruntime._messaging.pointer import Pointer, encode_pointer
from trioruntime.local import Fault
from trioruntime.s3 import S3Payloads
from trioruntime.sqs import DeadLetter
from trioruntime.testing._plan import PASSING_FAULTS

OPERATIONS = [
    "ReceiveMessage",
    "DeleteMessageBatch",
    "ChangeMessageVisibilityBatch",
    "SendMessageBatch",
]
FAULTS = [
    *PASSING_FAULTS.values(),
    Fault.reply(200, b"<html>"),
    Fault.error("AccessDenied", status=403),
    Fault.hang(),
    Fault.slow(3),
]
ENTRY_FAULTS = [
    Fault.entries({0: "InternalError"}),
    Fault.entries({0: "Bad", 1: "Bad"}, sender_fault=True),
]
ENTRY_STUMBLE = Fault.entries({0: "InternalError"})
STUMBLES = [*PASSING_FAULTS.values(), ENTRY_STUMBLE]
VERDICTS = ["ack", "ack now", "retry", "reject", "defer"]
# A batch ends as the act of its first message says.
FAILURES = [
    "raise",
    "raise",
    "ack and raise",
    "ack and raise",
    "exit",
    "return an error",
    "return a coroutine",
]
ACTS = ["return"] * 14 + ["wind up"] * 2 + VERDICTS + FAILURES
MIDDLEWARE = [None] * 3 + ["passes on", "absorbs", "times out", "tries twice"]
SECONDS = [0, 0, 0, 0.01, 0.3, 0.3, 2, 8, math.inf]
FETCHES = ["succeed"] * 5 + ["fail", "give junk"]


@dataclass
class Item:
    """A message, and for each of its tries what the handler does and for how long.

    If its body is stored in S3, *fetches* says the same of its first fetches.
    """

    number: int
    sent_at: float
    group: str | None
    is_junk: bool
    plan: list[tuple[str, float]]
    fetches: list[tuple[str, float]] | None = None

    @property
    def body(self):
        if self.fetches is not None:
            return encode_pointer(Pointer("payloads", str(self.number)))
        return f"junk {self.number}" if self.is_junk else str(self.number)

    def act(self, earlier_calls):
        return self.plan[earlier_calls] if earlier_calls < len(self.plan) else ("return", 0)


class Scenario:
    def __init__(self, seed, small=False):
        chance = self.chance = random.Random(seed)
        self.suffix = chance.choice(["", ".fifo"])
        self.latency = chance.choice([0, 0.002, 0.1])
        self.duration = (
            chance.choice([0.05, 0.5, 3] if small else [0.05, 0.5, 3, 10, 40]) * chance.random()
        )
        self.ending = chance.choice(
            ["stop", "stop", "stop", "hurry", "cancel", "stop, then cancel"]
        )
        # Some runs go on until the queue is empty, so they hold nothing that could never finish.
        self.empties = not small and chance.random() < 0.15
        # An end at a random time would never fall between two steps of one moment.
        steps = [None] if small or self.empties else [None, chance.randint(40, 400)]
        self.end_at_step = chance.choice(steps)
        self.polls_outlive_clients = chance.random() < 0.5
        self.redrives = chance.random() < 0.2
        self.dead_letter = chance.choice(
            [None, DeadLetter(f"dead{self.suffix}", max_receives=chance.choice([1, 3]))]
        )
        self.consumers = [self._options() for _ in range(1 if small else chance.randint(1, 3))]
        # Junk that returns at once would go round for ever, in no virtual time.
        no_junk = self.empties or any(each["retry"] == 0 for each in self.consumers)
        self.junk_share = 0 if no_junk else 0.07
        count = chance.randint(1, 4 if small else 10 if self.empties else 25)
        times = sorted(chance.choice([0, chance.uniform(0, self.duration)]) for _ in range(count))
        self.items = [self._item(*each) for each in enumerate(times)]
        self.faults = [self._fault() for _ in range(chance.choice([0, 0, 2, 6]))]
        self.pauses = [self._moment() for _ in range(chance.choice([0, 0, 0, 2]))]
        # A delete that fails only for a while is tried again, so it excuses nothing.
        self.only_deletes_stumble = not self.faults and chance.random() < 0.3
        if self.only_deletes_stumble:
            self.faults = [self._stumble() for _ in range(2)]
        # The handler of each of these messages catches its cancellation and returns.
        self.swallowing = {item.body for item in self.items if chance.random() < 0.3}
        self.observer_fails = chance.random() < 0.15
        self.override_fails = chance.random() < 0.15
        self.filter_fails = chance.random() < 0.15
        self.grace_period = chance.choice([None, None, None, 5, 30])
        for options in self.consumers if self.grace_period else ():
            if options["shutdown_timeout"] > self.grace_period / 2 or chance.random() < 0.5:
                del options["shutdown_timeout"]
        # The shortest grace period leaves no time to try a delete several times.
        self.only_deletes_stumble &= self.grace_period != 5
        if chance.random() < 0.35:
            self._store_payloads()
        if chance.random() < 0.35:
            self._share_a_capacity()

    @property
    def lets_polls_finish(self):
        return self.ending == "stop" and all(
            each["finish_polls"]
            # Where a grace period sets the drain, the consumer shortens its polls to fit.
            and each.get("shutdown_timeout", math.inf) > each["wait_time"] + 2 * self.latency
            for each in self.consumers
        )

    def _share_a_capacity(self):
        pick = self.chance.choice
        capacity = Capacity(pick([1, 2, 6]))
        for options in self.consumers:
            options.update(capacity=capacity, priority=pick([0, 0, 1]), weight=pick([1, 3]))

    def _store_payloads(self):
        pick = self.chance.choice
        seconds = SECONDS[:-1] if self.empties else SECONDS
        for options in self.consumers:
            options["payloads"] = S3Payloads("payloads")
        for item in self.items:
            if not item.is_junk and self.chance.random() < 0.7:
                swallows = item.body in self.swallowing
                item.fetches = [(pick(FETCHES), pick(seconds)) for _ in range(3)]
                if swallows:
                    self.swallowing.add(item.body)

    def _moment(self):
        return self.chance.uniform(0, self.duration * 1.2)

    def _item(self, number, sent_at):
        pick = self.chance.choice
        seconds = SECONDS[:-1] if self.empties else SECONDS
        plan = [(pick(ACTS), pick(seconds)) for _ in range(3)]
        is_junk = self.chance.random() < self.junk_share
        return Item(number, sent_at, pick("ABC") if self.suffix else None, is_junk, plan)

    def _options(self):
        pick = self.chance.choice
        batches = {"batch_size": pick([2, 5, 12]), "batch_wait": pick([0, 0.2, 2])}
        return pick([{}, {}, batches]) | {
            "concurrency": pick([1, 2, 5, 15]),
            "prefetch": pick([0, 0, 3, 12]),
            "wait_time": pick([0, 1, 5]),
            "finish_polls": pick([True, True, True, False]),
            "visibility_timeout": pick([None, None, 3, 10]),
            "heartbeat": pick([True] * 5 + [False]),
            "on_lease_lost": pick(["cancel", "continue"]),
            "on_interrupt": pick(["release", "expire", "fail"]),
            "handler_timeout": pick([None, None, 1, 5]),
            "retry": pick([None, 0, 1, Backoff(0.5)]),
            "dead_letter": self.dead_letter,
            "middleware": pick(MIDDLEWARE),
            "rate_limit": pick([None, None, None, 4]),
            "shutdown_timeout": pick([1, 6, 15]),
        }

    def _stumble(self):
        pick = self.chance.choice
        return self._moment() - 1, "DeleteMessageBatch", pick(STUMBLES), pick([1, 3])

    def _fault(self):
        """Return when, the operation, the fault and how often. No fault means a duplicate."""
        pick, operation = self.chance.choice, self.chance.choice(OPERATIONS)
        fault = pick([*FAULTS, None, *(ENTRY_FAULTS if operation.endswith("Batch") else ())])
        return self._moment(), operation, fault, pick([1, 1, 3, 20])
