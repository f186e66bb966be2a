"""Counts the events of a run, carries out its `Plan`, and writes both in the timeline."""

import itertools
import json
import os
import random
from functools import partial
from types import FrameType
from typing import Any

import trio

from ..local import Fault, LocalAws, LocalQueue
from ._pace import Pace
from ._plan import PASSING_FAULTS, Action, Event, Plan
from ._process import Network, Process, current_process
from ._replica import Replica
from ._timeline import Timeline

Json = dict[str, Any]

EVENTS = {
    "ReceiveMessage": Event.RECEIVE,
    "DeleteMessage": Event.DELETE,
    "DeleteMessageBatch": Event.DELETE,
    "SendMessage": Event.SEND,
    "SendMessageBatch": Event.SEND,
    "Publish": Event.SEND,
    "PublishBatch": Event.SEND,
}

# A late message is delayed by up to this many seconds.
MAX_LAG = 10


class Injector(Network):
    """An interceptor for *local*. Any thread may call `on_wait`.

    Attributes:
        may_poll: Polls wait for this, so that one replica does not finish before another starts.
    """

    def __init__(self, plan: Plan, local: LocalAws, pace: Pace, timeline: Timeline) -> None:
        self.may_poll = trio.Event()
        self._plan = plan
        self._actions = dict(plan.actions)
        self._local = local
        self._pace = pace
        self._timeline = timeline
        self._counters = {event: itertools.count(1) for event in Event}
        self._places: set[tuple[tuple[str, int], ...]] = set()
        # The ID of the message for each receipt handle, and the messages that have been received.
        self._ids: dict[str, str] = {}
        self._received: set[str] = set()

    def end_faults(self) -> None:
        self._actions.clear()

    def reorder(self, queue: LocalQueue, chance: random.Random) -> None:
        """Number the messages of *queue* in their order, and have some arrive late if planned."""
        self._timeline.name_messages(message.id for message in queue.messages())
        if self._plan.reorders and not queue.name.endswith(".fifo"):
            queue._store.set_lag(partial(self._choose_lag, queue.name, chance))

    def on_step(self, task: trio.lowlevel.Task) -> None:
        replica = task.context.get(current_process)
        if self._received and isinstance(replica, Replica) and replica.is_at_work:
            self._end(replica, self._count(Event.STEP), "")

    def on_wait(self, replica: Process, frames: list[FrameType]) -> None:
        if not (isinstance(replica, Replica) and replica.is_at_work):
            return
        code, line = frames[0].f_code, frames[0].f_lineno
        where = f" at {os.path.basename(code.co_filename)}:{line}, in {code.co_name}"
        place = tuple((frame.f_code.co_filename, frame.f_lasti) for frame in frames)
        if place not in self._places:
            self._places.add(place)
            self._end(replica, self._count(Event.NEW_LINE), where)
        self._end(replica, self._count(Event.WAIT), where)

    async def choose_fault(self, operation: str, params: Json) -> Fault | None:
        replica, event = current_process.get(), EVENTS.get(operation)
        if not (event and isinstance(replica, Replica) and replica.is_at_work):
            return None
        if event is Event.RECEIVE and not self.may_poll.is_set():
            await self.may_poll.wait()
        if self._pace.is_virtual:
            await trio.sleep(self._plan.latency)
        if replica.is_dead:
            return None
        action, target = self._count(event), _target(params)
        call = f"{event.name.lower()} {'to' if event is Event.SEND else 'from'} {target}"
        self._end(replica, action, f" before its {call} reaches AWS")
        if replica.is_dead:
            # The service's code may be the caller, and is halted only as it resumes.
            await trio.lowlevel.checkpoint()
        if isinstance(action, str):
            self._timeline.add(f"{replica.name}'s {call} {action}", is_fault=True)
            return PASSING_FAULTS[action]
        if action is Action.UNDO_DELETE and not target.endswith(".fifo"):
            messages = self._name_deleted(params)
            text = f"{replica.name} deletes {messages}, but {target} keeps a duplicate"
            self._timeline.add(text, is_fault=True)
            successes = [{"Id": entry.get("Id")} for entry in params.get("Entries", ())]
            return Fault.reply(200, json.dumps({"Successful": successes, "Failed": []}).encode())
        return None

    def performed(self, operation: str, params: Json, result: Json) -> None:
        replica, event = current_process.get(), EVENTS.get(operation)
        if not (isinstance(replica, Replica) and replica.is_at_work):
            return
        target = _target(params)
        if event is Event.RECEIVE and (messages := result.get("Messages")):
            self._on_received(replica, target, messages)
        elif event is Event.DELETE:
            self._timeline.add(f"{replica.name} deletes {self._name_deleted(params)}")
        elif event is Event.SEND and (entries := result.get("Successful", [result])):
            messages = self._timeline.name_messages(entry["MessageId"] for entry in entries)
            self._timeline.add(f"{replica.name} sends {messages} to {target}")
            self._end(replica, self._count(Event.SENT), " before it has the reply")

    def _on_received(self, replica: Replica, queue_name: str, messages: list[Json]) -> None:
        ids = [message["MessageId"] for message in messages]
        again = " again" * self._received.issuperset(ids)
        self._received.update(ids)
        self._ids.update((each["ReceiptHandle"], each["MessageId"]) for each in messages)
        named = self._timeline.name_messages(ids)
        self._timeline.add(f"{replica.name} receives {named} from {queue_name}{again}")
        action = self._count(Event.RECEIVED)
        self._end(replica, action, " before it has the reply")
        if action is Action.DUPLICATE and not queue_name.endswith(".fifo"):
            queue = self._local.queues[queue_name]
            if any(each.id == ids[0] and not each.visible for each in queue.messages()):
                named = self._timeline.name_messages(ids[:1])
                self._timeline.add(f"{queue_name} offers a duplicate of {named}", is_fault=True)
                queue.duplicate(ids[0])

    def _count(self, event: Event) -> Action | str | None:
        """Count an occurrence of *event*, and return the action that is due."""
        return self._actions.get((event, next(self._counters[event])))

    def _end(self, replica: Replica, action: Action | str | None, where: str) -> None:
        """Kill or stop *replica*, if that is the *action*."""
        if replica.is_dead:
            return
        if action is Action.KILL:
            self._timeline.add(f"{replica.name} is killed{where}", is_fault=True)
            replica.kill()
        elif action is Action.STOP:
            self._timeline.add(f"{replica.name} is asked to stop", is_fault=True)
            replica.app.request_stop()

    def _choose_lag(self, queue_name: str, chance: random.Random, message_id: str) -> float:
        if chance.random() < 0.25:
            return 0
        seconds = chance.uniform(0, MAX_LAG)
        named = self._timeline.name_messages([message_id])
        self._timeline.add(f"{queue_name} holds {named} back for {seconds:.1f} s")
        return seconds

    def _name_deleted(self, params: Json) -> str:
        handles = (entry.get("ReceiptHandle") for entry in params.get("Entries", [params]))
        return self._timeline.name_messages(self._ids.get(each, each) for each in handles)


def _target(params: Json) -> str:
    """Return the name of the queue or topic that a call is to."""
    address = str(params.get("QueueUrl") or params.get("TopicArn"))
    return address.replace(":", "/").rpartition("/")[2]
