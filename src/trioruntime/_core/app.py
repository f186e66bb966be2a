"""A component made of components."""

import dataclasses
import itertools
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, TypeVar, Unpack

from .component import Component, ComponentOptions, is_initialized, members_of
from .errors import ConfigError, LifecycleError
from .resource import ContextManagerResource
from .runner import DEFAULT_STALL_AFTER, MIN_GRACE_PERIOD, RunOptions
from .states import State, Statistics
from .tree import DEFAULT_TIMEOUTS
from .validation import Validator

Member = Component | AbstractAsyncContextManager[Any] | AbstractContextManager[Any]
MemberT = TypeVar("MemberT", bound=Member)


class App(Component):
    """Owns *components*: opens them in order, drains them together and closes them in reverse.

    Any context manager may be a member too, and is owned as a `Resource`. A plain one is entered
    and left in a thread. A timeout given here bounds that whole phase.

    Args:
        signals: Whether SIGTERM and SIGINT stop it. By default they do if `serve` is the
            program's main task.
        grace_period: The seconds that the platform allows between SIGTERM and SIGKILL. The stop
            ends a second before that, and the drain gets all the time that settling and closing
            do not need. It belongs to the outermost App. `TRIORUNTIME_GRACE_PERIOD` overrides it.
            The default is 30, or more if the timeouts that were given need more.
        stall_after: The seconds for which Trio's thread may be blocked before the line that blocks
            it is logged, or `None` for never. This applies only where the App takes the signals.
    """

    default_name = "app"

    def __init__(
        self,
        *components: Member,
        signals: bool | None = None,
        grace_period: float | None = None,
        stall_after: float | None = DEFAULT_STALL_AFTER,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        validator = Validator(f"App {self.name!r}")
        if signals is not None:
            validator.instance("signals", signals, bool)
        if grace_period is not None:
            validator.between("grace_period", grace_period, MIN_GRACE_PERIOD)
        if stall_after is not None:
            validator.positive("stall_after", stall_after)
        self.__run_options = RunOptions(
            signals=signals, grace_period=grace_period, stall_after=stall_after
        )
        for component in components:
            self.add(component)

    @property
    def components(self) -> tuple[Component, ...]:
        """The members, in the order of opening."""
        return members_of(self)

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
        member._lifecycle.join(self._lifecycle)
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

    def _run_options(self) -> RunOptions:
        return self.__run_options

    def _as_component(self, member: object) -> Component:
        subject = f"App {self.name!r}"
        if not isinstance(member, Component):
            if isinstance(member, AbstractAsyncContextManager | AbstractContextManager):
                return ContextManagerResource(member)
            raise ConfigError(
                f"{subject}: a member must be a Component or a context manager, got a "
                f"{type(member).__name__}; wrap an async function in Job, or a factory in Resource"
            )
        if not is_initialized(member):
            raise ConfigError(f"{subject}: {type(member).__name__} must call super().__init__()")
        if member.app is not None:
            raise ConfigError(f"{subject}: {member.name} is already a member of {member.app.name}")
        if member._lifecycle in self._lifecycle.upward():
            raise ConfigError(f"{subject} cannot contain itself")
        if member._run_options().grace_period is not None:
            raise ConfigError(
                f"{subject}: its member {member.name} has a grace_period, which belongs to the "
                "outermost App; move it there"
            )
        if member.state is not State.NEW:
            raise ConfigError(
                f"{subject}: a member must be NEW, but {member.name} is {member.state}"
            )
        return member

    def _check_timeouts(self, member: Component) -> None:
        """Refuse a timeout, in or under *member*, that is longer than an enclosing App's."""
        apps = self._lifecycle.upward()
        parts = member._lifecycle.downward()
        for app, part, option in itertools.product(apps, parts, DEFAULT_TIMEOUTS):
            if option in app.given and part.given.get(option, 0) > app.given[option]:
                allowed = f"at most the {app.given[option]:g} seconds of App {app.component.name!r}"
                Validator(part.component.name).refuse(option, allowed, part.given[option])

    def _make_name_unique(self, member: Component) -> None:
        """Add a number to a default name that is taken. A name that the user gave is kept."""
        taken = {each.name: each for each in self.components}
        if rival := taken.get(member.name):
            renamed = rival if "name" in member._lifecycle.given else member
            if "name" in renamed._lifecycle.given:
                raise ConfigError(f"App {self.name!r}: two members have name={member.name!r}")
            names = (f"{member.name}-{number}" for number in itertools.count(2))
            renamed._take_name(next(name for name in names if name not in taken))
