"""What the runtime knows of a component: its state, its place in the tree and its settings."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import trio

from .observations import Observer
from .states import NEXT_STATES, State, StopReason
from .supervision import Supervision

if TYPE_CHECKING:
    from .app import App
    from .component import Component
    from .host import Host

DEFAULT_TIMEOUTS = {"start_timeout": 30.0, "shutdown_timeout": 15.0, "close_timeout": 5.0}
DEFAULTS = {**DEFAULT_TIMEOUTS, "supervision": Supervision()}

# Another thread may ask for a stop just as the run begins. Only one of the two may find it NEW.
leaving_new = threading.RLock()


@dataclass(eq=False)
class Lifecycle:
    """Kept apart from `Component`, so that a subclass is free to name its own attributes."""

    component: Component
    given: dict[str, Any]
    own_observers: tuple[Observer, ...]
    name_is_given: bool
    observers: tuple[Observer, ...] = ()
    observer_errors: int = 0
    signals: bool | None = None
    app: App | None = None
    members: list[Component] = field(default_factory=list)
    host: Host | None = None
    state: State = State.NEW
    stop_reason: StopReason | None = None
    has_run: bool = False
    start_ended: trio.Event = field(default_factory=trio.Event)
    stopped: trio.Event = field(default_factory=trio.Event)

    def move_to(self, state: State) -> None:
        assert state in NEXT_STATES[self.state], f"{self.state} cannot become {state}"
        self.state = state
        self.has_run |= state is State.RUNNING
        if state in (State.RUNNING, State.STOPPED):
            self.start_ended.set()
        if state is State.STOPPED:
            self.stopped.set()

    def upward(self) -> Iterator[Lifecycle]:
        """Yield this, then each enclosing App."""
        yield self
        if self.app is not None:
            yield from self.app._lifecycle.upward()

    def downward(self) -> Iterator[Lifecycle]:
        """Yield this, then everything in it, in the order of opening."""
        yield self
        for member in self.members:
            yield from member._lifecycle.downward()

    def setting(self, option: str) -> Any:
        given = (each.given[option] for each in self.upward() if option in each.given)
        return next(given, DEFAULTS[option])

    def gather_observers(self) -> None:
        """Add up the observers of this and of everything in it."""
        inherited = self.app._lifecycle.observers if self.app is not None else ()
        lent = [observer for member in self.members for observer in member.app_observers]
        everyone = [*inherited, *self.own_observers, *lent]
        # A bound method is a new object each time, while two equal objects are still two observers.
        distinct = {each if inspect.isroutine(each) else id(each): each for each in everyone}
        self.observers = tuple(distinct.values())
        for member in self.members:
            member._lifecycle.gather_observers()
