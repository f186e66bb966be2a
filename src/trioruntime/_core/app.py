"""A component made of components."""

import dataclasses
import itertools
from contextlib import AbstractAsyncContextManager
from typing import Any, TypeVar, Unpack

from .component import Component, ComponentOptions
from .errors import ConfigError, LifecycleError
from .health import Statistics
from .lifecycle import DEFAULT_TIMEOUTS
from .resource import Owned
from .settings import Settings
from .states import State

Member = Component | AbstractAsyncContextManager[Any]
MemberT = TypeVar("MemberT", bound=Member)


class App(Component):
    """Owns *components*: opens them in order, drains them together and closes them in reverse.

    Any async context manager may be a member too, and is owned as a `Resource`. A timeout given
    here bounds that whole phase.

    Args:
        signals: Whether SIGTERM and SIGINT stop it. By default they do if `serve` is the
            program's main task.
    """

    default_name = "app"

    def __init__(
        self, *components: Member, signals: bool | None = None, **options: Unpack[ComponentOptions]
    ) -> None:
        super().__init__(**options)
        if signals is not None:
            Settings(f"App {self.name!r}").instance("signals", signals, bool)
        self._lifecycle.signals = signals
        for component in components:
            self.add(component)

    @property
    def components(self) -> tuple[Component, ...]:
        """The members, in the order of opening."""
        return tuple(self._lifecycle.members)

    def __getitem__(self, name: str) -> Component:
        for member in self.components:
            if member.name == name:
                return member
        known = ", ".join(repr(member.name) for member in self.components) or "none"
        raise KeyError(f"{self.name} has no component {name!r}; it has {known}")

    def add(self, component: MemberT) -> MemberT:
        """Append *component* before the start, and return it."""
        if self.state is not State.NEW:
            raise LifecycleError(f"{self.name} is {self.state}; add components before the start")
        member = self._as_component(component)
        self._check_timeouts(member)
        self._make_name_unique(member)
        member._lifecycle.app = self
        self._lifecycle.members.append(member)
        self._lifecycle.gather_observers()
        return component

    def statistics(self) -> Statistics:
        members = {member.name: member.statistics() for member in self.components}
        return dataclasses.replace(
            super().statistics(),
            restarts=sum(each.restarts for each in members.values()),
            active_jobs=sum(each.active_jobs for each in members.values()),
            buffered_events=sum(each.buffered_events for each in members.values()),
            dropped_events=sum(each.dropped_events for each in members.values()),
            components=members,
        )

    def _as_component(self, member: object) -> Component:
        subject = f"App {self.name!r}"
        if not isinstance(member, Component):
            if isinstance(member, AbstractAsyncContextManager):
                return Owned(member)
            raise ConfigError(
                f"{subject}: a member must be a Component or an async context manager, got a "
                f"{type(member).__name__}; wrap an async function in Job, or a factory in Resource"
            )
        if not hasattr(member, "_lifecycle"):
            raise ConfigError(f"{subject}: {type(member).__name__} must call super().__init__()")
        if member.app is not None:
            raise ConfigError(f"{subject}: {member.name} is already a member of {member.app.name}")
        if member._lifecycle in self._lifecycle.upward():
            raise ConfigError(f"{subject} cannot contain itself")
        if member.state is not State.NEW:
            raise ConfigError(
                f"{subject}: a member must be NEW, but {member.name} is {member.state}"
            )
        return member

    def _check_timeouts(self, member: Component) -> None:
        apps, parts = self._lifecycle.upward(), member._lifecycle.downward()
        for app, part, option in itertools.product(apps, parts, DEFAULT_TIMEOUTS):
            if option in app.given and part.given.get(option, 0) > app.given[option]:
                allowed = f"at most the {app.given[option]:g} seconds of App {app.component.name!r}"
                Settings(part.component.name).refuse(option, allowed, part.given[option])

    def _make_name_unique(self, member: Component) -> None:
        taken = {each.name: each for each in self.components}
        if rival := taken.get(member.name):
            renamed = rival if member._lifecycle.name_is_given else member
            if renamed._lifecycle.name_is_given:
                raise ConfigError(f"App {self.name!r}: two members have name={member.name!r}")
            names = (f"{member.name}-{number}" for number in itertools.count(2))
            renamed.name = next(name for name in names if name not in taken)
