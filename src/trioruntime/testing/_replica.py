"""One life of a replica of the user's App, and what it still has to do."""

from collections.abc import Callable, Iterator
from typing import Protocol, Self, runtime_checkable

import trio

from .. import Component, ConfigError, Observation, Outcome, Stage, State
from .._core.component import lifecycle_of, members_of
from ..sqs import Consumer
from ._process import Process
from ._timeline import Timeline


# These two stand for classes whose modules need SQLAlchemy, which may not be installed.
@runtime_checkable
class Database(Protocol):
    async def _run_own(self, fn: Callable[..., object]) -> object: ...


@runtime_checkable
class Outbox(Protocol):
    name: str

    async def _hurry(self) -> int: ...


class Replica(Process):
    """A process with the App that *create_app* makes.

    Attributes:
        needs_real_clock: Whether it has a database or a pool, whose work Trio cannot see.
    """

    def __init__(self, name: str, create_app: Callable[[], Component], timeline: Timeline) -> None:
        super().__init__(name)
        self.app = create_app()
        if not isinstance(self.app, Component):
            got = type(self.app).__name__
            raise TypeError(f"run_with_faults: create_app must return an App, not a {got}")
        self._timeline = timeline
        self._components = list(_walk(self.app))
        self.consumers = [each for each in self._components if isinstance(each, Consumer)]
        self.outboxes = [each for each in self._components if isinstance(each, Outbox)]
        self.needs_real_clock = any(
            isinstance(each, Database) or each.backend == "process" for each in self._components
        )
        if not (self.consumers or self.outboxes):
            raise ConfigError("run_with_faults: the App has no Consumer and no Outbox to empty")
        self.start_ended = trio.Event()
        lifecycle_of(self.app).add_observer(self._observe)

    async def serve(self, on_started: Callable[[Self], None]) -> None:
        """Run the App until it stops or is killed."""

        async def run_app() -> None:
            async with self.app.running():
                on_started(self)
                self.start_ended.set()
                await lifecycle_of(self.app).wait_stopped()

        try:
            await self.run(run_app)
        finally:
            self.start_ended.set()

    @property
    def is_running(self) -> bool:
        """Whether it runs, and `on_started` has made its queues known."""
        return self.start_ended.is_set() and not self.is_dead and self.app.state is State.RUNNING

    @property
    def is_at_work(self) -> bool:
        """Whether it is running or stopping."""
        return not self.is_dead and self.app.state in (State.RUNNING, State.STOPPING)

    @property
    def is_stuck(self) -> bool:
        """Whether it has stopped but for a task that ignores its cancellation."""
        return self.app.state is State.STOPPED and lifecycle_of(self.app).run_is_stuck

    def holds_messages(self, queue_name: str | None = None) -> bool:
        """Say whether a consumer, of any queue or of this one, has work in hand."""
        held = (
            each.statistics() for each in self.consumers if queue_name in (None, each.queue_name)
        )
        return any(
            each.active_jobs or each.buffered_events or each.unsent_verdicts for each in held
        )

    def count_parked(self) -> int:
        """Count the messages that have left their queues to wait in the table of a limit."""
        return sum(each.statistics().parked_messages or 0 for each in self.consumers)

    @property
    def has_counted_parked(self) -> bool:
        """Whether `count_parked` includes what an earlier life left in the table."""
        limiters = (each._parts.limiter for each in self.consumers if each._parts)
        return all(each is None or each.has_counted_parked for each in limiters)

    def describe_work(self) -> Iterator[str]:
        if not self.is_running:
            yield f"{self.name} is {'killed' if self.is_dead else self.app.state}"
        for consumer in self.consumers:
            if consumer.statistics().paused:
                yield f"{self.name}'s {consumer.name} is paused"
        for component in self._components:
            for line in component.describe_work():
                yield f"{self.name}'s {component.name}: {line}"

    def _observe(self, observation: Observation) -> None:
        stage, outcome = observation.stage, observation.outcome
        if self.is_dead:
            return
        if stage is Stage.INVOKE and outcome in (Outcome.FAILURE, Outcome.TIMEOUT):
            self._timeline.add(f"{self.name}'s {observation.component} has a {outcome}")
        elif stage is Stage.DUPLICATE:
            self._timeline.add(f"{self.name}'s {observation.component} skips a duplicate")


def _walk(component: Component) -> Iterator[Component]:
    yield component
    for member in members_of(component):
        yield from _walk(member)
