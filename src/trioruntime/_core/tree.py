"""A component's place among its Apps, and the settings and observers that it inherits there."""

import inspect
import time
from collections.abc import Iterator, Mapping
from typing import Any, Self

from .hooks import Hooks
from .logs import RepeatedFault, logger
from .observations import Observation, Observer
from .supervision import Supervision

# The plan of the stop replaces the last two when the tree starts.
DEFAULT_TIMEOUTS = {"start_timeout": 30.0, "shutdown_timeout": 15.0, "close_timeout": 5.0}
DEFAULTS = {**DEFAULT_TIMEOUTS, "supervision": Supervision()}

Observers = tuple[Observer, ...]


class TreeNode:
    """One component in a tree of Apps. The tree does not change once it has started.

    Attributes:
        component: The component that this node stands for.
        given: The settings that the user passed to this very component. An App may change the
            name only if it is not here.
        parent: The node of the App of which the component is a member.
        members: The nodes of an App's members, in the order of opening.
        observers: The component's own observers, and those of each enclosing App.
    """

    def __init__(self, component: Hooks, given: Mapping[str, Any], observers: Observers) -> None:
        self.component = component
        self.given = given
        self.parent: Self | None = None
        self.members: list[Self] = []
        self.observers: Observers = ()
        self._own_observers = observers
        self._observer_errors = RepeatedFault(logger, clock=time.monotonic)
        self._defaults = DEFAULTS
        self._gather_observers()

    def join(self, parent: Self) -> None:
        """Become the last member of *parent*."""
        self.parent = parent
        parent._add_child(self)

    def upward(self) -> Iterator[Self]:
        """Yield this node, then that of each enclosing App."""
        yield self
        if self.parent is not None:
            yield from self.parent.upward()

    def downward(self) -> Iterator[Self]:
        """Yield this node, then every node under it, in the order of opening."""
        yield self
        for member in self.members:
            yield from member.downward()

    def setting(self, option: str) -> Any:
        """Return the value given to this component, or to the nearest App, or else the default."""
        for node in self.upward():
            if option in node.given:
                return node.given[option]
        return self._defaults[option]

    def is_given(self, option: str) -> bool:
        """Say whether the user gave *option* to this component or to an App around it."""
        return any(option in node.given for node in self.upward())

    def note_flush_timeout(self) -> None:
        """Count a `flush_timeout` that is set on the instance as given. A class's is a default."""
        if "flush_timeout" in vars(self.component):
            self.given = {**self.given, "flush_timeout": self.component.flush_timeout}

    def replace_defaults(self, defaults: Mapping[str, Any]) -> None:
        """Use *defaults* here and in every node below, for the options that were not given."""
        self._defaults = {**DEFAULTS, **defaults}
        for member in self.members:
            member.replace_defaults(defaults)

    def add_observer(self, observer: Observer) -> None:
        """Let *observer* see this component and everything under it."""
        self._own_observers += (observer,)
        self._gather_observers()

    def notify_observers(self, observation: Observation) -> None:
        """Call each observer. One that raises is logged, and the others are still called."""
        for observer in self.observers:
            try:
                observer(observation)
            except Exception:
                name = self.component.name
                self._observer_errors.error("An observer of %s failed", name, exc_info=True)

    def _add_child(self, child: Self) -> None:
        self.members.append(child)
        self._gather_observers()

    def _gather_observers(self) -> None:
        """Work out `observers` here and in every node below, so that `observe` need not."""
        inherited = self.parent.observers if self.parent is not None else ()
        from_members = [each for member in self.members for each in member.component.app_observers]
        everyone = [*inherited, *self._own_observers, *from_members]
        # A bound method is a new object each time, while two equal objects are still two observers.
        distinct = {each if inspect.isroutine(each) else id(each): each for each in everyone}
        self.observers = tuple(distinct.values())
        for member in self.members:
            member._gather_observers()
