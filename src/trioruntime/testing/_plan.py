"""Which faults a seed has, and when. This is a pure function of the seed.

A fault is due when an event happens for the nth time, and not at a time of the clock. So it strikes
however fast the service is, and it replays on the real clock too.
"""

import enum
import random
from dataclasses import dataclass

from ..local import Fault


class Event(enum.Enum):
    """Something that is counted, over all replicas."""

    NEW_LINE = enum.auto()  # The service's code waits at a line for the first time.
    WAIT = enum.auto()  # The service's code waits.
    STEP = enum.auto()  # A task runs, after the first message has been received.
    RECEIVE = enum.auto()  # This and the next two are calls on their way to AWS.
    SEND = enum.auto()
    DELETE = enum.auto()
    RECEIVED = enum.auto()  # This and the next are calls whose replies are on their way back.
    SENT = enum.auto()


class Action(enum.Enum):
    KILL = enum.auto()
    STOP = enum.auto()
    DUPLICATE = enum.auto()  # A message that is being handled is delivered again.
    UNDO_DELETE = enum.auto()  # A message that was deleted is delivered again.


# The faults that a client gets over by trying again, with their words for the timeline.
PASSING_FAULTS = {
    "is throttled": Fault.throttle(),
    "gets a server error": Fault.reply(500),
    "cannot connect": Fault.refuse(),
    "loses its reply": Fault.lose_reply(),
}

# An event, and which occurrence of it.
Moment = tuple[Event, int]

# Seeds take their first kill from this list in turn, so any 30 consecutive seeds have every one.
# Chance alone would often miss the one line at which a kill does harm.
LINES = [1, 2, 3, 4, 1, 5, 2, 6, 7, 3, 8, 9, 10, 11, 12]
CALLS: list[Moment | None] = [
    (Event.DELETE, 1),
    (Event.SEND, 1),
    (Event.SENT, 1),
    None,
    (Event.DELETE, 1),
    (Event.SEND, 2),
    (Event.DELETE, 2),
    (Event.SEND, 1),
    None,
    (Event.SENT, 2),
    (Event.DELETE, 1),
    (Event.SEND, 3),
    (Event.RECEIVED, 1),
    (Event.SEND, 1),
    None,
]
FIRST_KILLS = [
    moment
    for line, call in zip(LINES, CALLS, strict=True)
    for moment in ((Event.NEW_LINE, line), call)
]

# The most stops and kills of one plan.
MAX_ENDINGS = 3

# For each event, the highest occurrence at which a fault is placed by chance.
SPANS = {
    Event.WAIT: 30,
    Event.STEP: 300,
    Event.SEND: 4,
    Event.SENT: 4,
    Event.DELETE: 3,
    Event.RECEIVE: 4,
    Event.RECEIVED: 3,
}


@dataclass(frozen=True, kw_only=True)
class Plan:
    """It has at most two kills, because each uses up one of a message's receives.

    Attributes:
        actions: What happens at each moment. A text is a key of `PASSING_FAULTS`.
        reorders: Whether standard queues deliver some messages late.
        latency: On a virtual clock, the seconds that a call takes to reach AWS.
        downtime: On a virtual clock, the seconds from the end of a replica to its next start.
    """

    actions: dict[Moment, Action | str]
    reorders: bool
    latency: float
    downtime: float


def make_plan(seed: int) -> Plan:
    chance = random.Random(seed)

    def moment(*events: Event) -> Moment:
        event = chance.choice(events)
        # Early moments are likelier, since a test of one message never reaches the late ones.
        return event, 1 + int(SPANS[event] * chance.random() ** 2)

    actions: dict[Moment, Action | str] = {}
    # A client tries a call five times, so it gets past all of these.
    for _ in range(chance.randint(0, 4)):
        when = moment(Event.RECEIVE, Event.SEND, Event.DELETE)
        actions[when] = chance.choice([*PASSING_FAULTS, "loses its reply"])
    for action, events in (
        (Action.DUPLICATE, [Event.RECEIVED]),
        (Action.UNDO_DELETE, [Event.DELETE]),
        (Action.STOP, [Event.WAIT, Event.STEP, Event.RECEIVED]),
        (Action.KILL, [Event.WAIT, Event.STEP, *SPANS]),
    ):
        if chance.random() < 0.5:
            actions[moment(*events)] = action
    if first_kill := FIRST_KILLS[seed % len(FIRST_KILLS)]:
        actions[first_kill] = Action.KILL
    return Plan(
        actions=actions,
        reorders=seed % 4 != 0,
        latency=chance.choice([0.002, 0.02, 0.1]),
        downtime=chance.choice([0, 1, 10]),
    )
