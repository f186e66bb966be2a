"""Random trees of badly behaved components, ended at a random moment and held to the promises."""

import math
import random
from contextlib import asynccontextmanager, suppress

import trio

from tests.simulation.broken_telemetry import failing_observer
from tests.simulation.scheduling import run_seeded
from trioruntime import (
    App,
    Backoff,
    Component,
    ComponentFailed,
    ConfigError,
    Job,
    Periodic,
    ShutdownError,
    StartError,
    State,
    Supervision,
)

PHASES = ("open", "work", "check", "settle", "background", "close")
TIMEOUTS = ("start_timeout", "shutdown_timeout", "close_timeout")
# Round numbers, so that things often fall due at the same instant.
SECONDS = (0, 0, 0.25, 0.5, 1, 1, 2, 4, 8)
ROUNDING = 1e-6


def run(seed: int, end_at_step: int | None = None) -> int:
    """Run the tree of *seed*, assert every promise, and return the number of scheduler steps."""
    return simulate(seed, end_at_step).steps


def simulate(seed, end_at_step=None):
    world = World(seed, end_at_step)
    try:
        world.steps = run_seeded(seed, world.main, world.on_step, filter_fails=world.filter_fails)
        refused = isinstance(world.error, ConfigError)
        for promise in [refuses_before_opening] if refused else PROMISES:
            promise(world)
    except Exception as error:
        error.add_note(f"Replay with run({seed}, {end_at_step}). The trace:")
        error.add_note("\n".join(f"{at:8.3f} {who} {what}" for at, who, what in world.trace))
        raise
    return world


def tree(component):
    members = getattr(component, "components", ())
    return [component, *(each for member in members for each in tree(member))]


class PlannedError(Exception):
    pass


class Injected(trio.abc.AsyncResource):
    closed = False

    async def aclose(self):
        self.closed = True

    async def use(self):
        await trio.lowlevel.checkpoint()


class Part(Component):
    """Does in each phase what its plan says, and notes it in the trace."""

    def __init__(self, world, plan, **options):
        super().__init__(**options)
        self.world, self.plan, self.injected = world, plan, world.injected

    def note(self, what):
        self.world.note(self, what)

    def observe(self, *args, **kwargs):
        if self.plan["observe"]:
            raise PlannedError(f"{self.name} fails in observe")
        super().observe(*args, **kwargs)

    def defies(self, *phases):
        return any(self.plan[phase][0] == "defy" for phase in phases)

    async def act(self, phase, stopping=None):
        kind, seconds, comes_round = self.plan[phase]
        self.note(f"{phase} begins")
        try:
            if phase == "work" and kind in ("fine", "slow"):
                await stopping.wait()
            elif phase == "work" and kind == "fail":
                with trio.move_on_after(seconds):
                    await stopping.wait()
            elif kind == "fail":
                await trio.sleep(seconds)
            if kind == "slow":
                await trio.sleep(seconds)
            elif kind == "fail":
                self.note(f"{phase} fails")
                raise PlannedError(f"{self.name} fails in {phase}")
            elif kind == "hang":
                await trio.sleep_forever()
            elif kind == "defy":
                with suppress(trio.Cancelled):
                    await trio.sleep_forever()
                self.note(f"{phase} defies")
                with trio.CancelScope(shield=True):
                    await trio.sleep(2 * seconds)
                if comes_round:
                    await trio.lowlevel.checkpoint()
        except trio.Cancelled:
            self.note(f"{phase} is cancelled")
            raise
        except Exception as error:
            # The runtime would take a mistake in this method for one more failure, and hide it.
            if not isinstance(error, PlannedError):
                self.world.mistakes.append(error)
            raise
        finally:
            self.note(f"{phase} ends")

    @asynccontextmanager
    async def open(self):
        await self.act("open")
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.act, "background")
                self.note("opened")
                try:
                    yield
                finally:
                    await self.act("close")
                    nursery.cancel_scope.cancel()
        finally:
            self.note("closed")

    async def work(self, stopping):
        await self.act("work", stopping)

    async def check(self):
        await self.act("check")

    async def settle(self):
        await self.act("settle")


class World:
    """One tree, the way in which it is ended, and all that was seen of it."""

    def __init__(self, seed, end_at_step):
        self.random = rng = random.Random(seed)
        self.injected = Injected()
        self.trouble = rng.choice((0, 0.1, 0.25, 0.5))
        self.given = {}
        self.grace_period = rng.choice((None, None, 2, 5, 10, 30, 120))
        self.filter_fails = rng.random() < 0.2
        self.root = self.build("app", dict.fromkeys(TIMEOUTS, math.inf), depth=0)
        self.everyone = tree(self.root)
        self.parts = [each for each in self.everyone if isinstance(each, Part)]
        self.ending = rng.choice(("stop", "member", "shorten", "cancel"))
        self.member = rng.choice(self.everyone[1:])
        self.end_at = rng.choice(SECONDS) + rng.choice((0, 1, 4, 8, 16))
        self.gap, self.short = rng.choice(SECONDS), rng.choice((0, 0.5, 1))
        self.end_at_step = math.inf if end_at_step is None else end_at_step
        self.scope, self.ended = trio.CancelScope(), trio.Event()
        self.trace, self.places, self.mistakes = [], {}, []
        self.stop_step, self.stop_time, self.stopped_time = {}, {}, None
        self.drain_by = math.inf
        self.error = self.served_until = None

    def build(self, name, limits, depth):
        rng = self.random
        options = {
            option: min(limit, rng.choice((0.5, 1, 2, 4, 8, 20)))
            for option, limit in limits.items()
            # Few timeouts are given under a grace period, or most trees would not fit into it.
            if rng.random() < (0.4 if self.grace_period is None else self.grace_period / 200)
        }
        limits = limits | options
        if rng.random() < 0.6:
            options["supervision"] = Supervision(
                restarts=rng.randrange(3),
                reset_after=rng.choice((3, 60)),
                backoff=Backoff(rng.choice((0, 0.5, 2))),
                critical=rng.random() < 0.5,
            )
        if rng.random() < 0.1:
            options["observers"] = [failing_observer]
        self.given[name], draw = options, rng.random()
        if depth == 0 or (depth < 3 and draw < 0.2):
            names = [f"{name}.{number}" for number in range(rng.randint(1, 4))]
            members = [self.build(each, limits, depth + 1) for each in names]
            grace_period = None if depth else self.grace_period
            return App(*members, name=name, signals=False, grace_period=grace_period, **options)
        if draw > 0.95:
            return Job(Injected.use, self.injected, name=name, **options)
        if draw > 0.9:
            return Periodic(Injected.use, self.injected, every=4, name=name, **options)
        plan = {phase: self.behaviour(phase) for phase in PHASES}
        return Part(self, plan | {"observe": rng.random() < 0.1}, name=name, **options)

    def behaviour(self, phase):
        rng = self.random
        # Trouble in `open` is rarer, or few trees would get as far as working.
        troubled = rng.random() < self.trouble / (4 if phase == "open" else 1)
        kinds = ("fail", "hang", "defy") if troubled else ("fine", "fine", "fine", "slow")
        return rng.choice(kinds), rng.choice(SECONDS), rng.random() < 0.5

    def note(self, component, what):
        self.places.setdefault((component, what), []).append(len(self.trace))
        self.trace.append((trio.current_time(), component.name, what))

    def every(self, component, what):
        """Return the places in the trace at which *what* happened to *component*."""
        return self.places.get((component, what), [])

    def first(self, component, what):
        return min(self.every(component, what), default=math.inf)

    def stuck(self, part, place, *phases):
        """Tell whether, at *place*, *part* had defied a cancellation for its `close_timeout`."""
        since = min(self.first(part, f"{phase} defies") for phase in phases)
        if since > place:
            return False
        # At the end of a grace period's phase, code is given up on sooner.
        if self.first(self.root, "stopping") < place:
            return True
        return self.trace[place][0] - self.trace[since][0] >= part.close_timeout - ROUNDING

    def stopped_with(self, component):
        """Return the innermost thing around *component* that was stopped ahead of its App."""
        while component.app and self.stop_step[component] == self.stop_step[component.app]:
            component = component.app
        return component

    def on_step(self, step):
        if step >= self.end_at_step and self.root.state is not State.NEW:
            self.watch_states(step - 0.5)
            self.end()
        self.watch_states(step)

    def watch_states(self, step):
        for each in self.everyone:
            if each not in self.stop_step and each.state in (State.STOPPING, State.STOPPED):
                self.stop_step[each], self.stop_time[each] = step, trio.current_time()
                self.note(each, "stopping")
        if self.stopped_time is None and self.root.state is State.STOPPED:
            self.stopped_time = trio.current_time()

    def end(self):
        if self.ended.is_set() or self.served_until is not None:
            return
        self.ended.set()
        self.note(self.root, f"is ended: {self.ending}")
        if self.ending == "cancel":
            self.drain_by = trio.current_time()
            self.scope.cancel()
        else:
            (self.member if self.ending == "member" else self.root).request_stop()

    async def finish(self):
        with trio.move_on_after(self.end_at):
            await self.ended.wait()
        self.end()
        await trio.sleep(self.gap)
        if self.ending == "member":
            self.root.request_stop()
        elif self.ending == "shorten":
            self.drain_by = trio.current_time() + self.short
            self.root.request_stop(timeout=self.short)

    async def probe(self):
        for pause in (0.25, 0.75, 3, 4):
            await trio.sleep(pause)
            await self.root.health()

    async def main(self):
        before = trio.lowlevel.current_statistics().tasks_living
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.finish)
            nursery.start_soon(self.probe)
            try:
                with self.scope:
                    await self.root.serve()
            except Exception as error:
                self.error = error
            self.served_until = trio.current_time()
            self.note(self.root, f"served: {type(self.error).__name__}")
            nursery.cancel_scope.cancel()
        self.tasks_left = trio.lowlevel.current_statistics().tasks_living - before


def refuses_before_opening(world):
    given = [each for options in world.given.values() for each in options]
    assert {"shutdown_timeout", "close_timeout"} & set(given), "defaults did not shrink to fit"
    assert world.grace_period, "a tree with no grace period was refused"
    assert f"grace_period={world.grace_period}" in str(world.error)
    assert not any(world.every(part, "open begins") for part in world.parts)


def opens_in_order(world):
    for index, part in enumerate(world.parts):
        assert len(world.every(part, "open begins")) <= 1, f"{part.name} opened twice"
        for place in world.every(part, "open begins"):
            for earlier in world.parts[:index]:
                assert open_or_excused(world, earlier, place), (
                    f"{part.name} began to open before {earlier.name} was open"
                )


def open_or_excused(world, part, place):
    left = world.stopped_with(part) is not world.root and world.first(part, "stopping") < place
    return left or world.first(part, "opened") < place


def work_waits(world):
    place = min((world.first(part, "work begins") for part in world.parts), default=math.inf)
    for part in world.parts if place < math.inf else ():
        assert open_or_excused(world, part, place), f"work began before {part.name} was open"


def drains_and_settles(world):
    for part in world.parts:
        if not world.every(part, "work begins") or world.every(part, "background fails"):
            continue
        deadline = min(world.stop_time[part] + part.shutdown_timeout, world.drain_by)
        for place in world.every(part, "work is cancelled"):
            assert world.trace[place][0] >= deadline - ROUNDING, f"{part.name} had no whole drain"
            is_late = world.trace[place][0] > world.drain_by + ROUNDING
            assert part.defies("work") or not is_late, f"{part.name}'s drain was not shortened"
        assert len(world.every(part, "settle begins")) == 1, f"{part.name} did not settle once"


def closes_in_order(world):
    for part in world.parts:
        counts = {len(world.every(part, what)) for what in ("opened", "close begins", "closed")}
        assert counts in ({0}, {1}), f"{part.name} did not close once for each open"
        place = world.first(part, "close begins")
        crashed = world.first(part, "background fails") < place
        if place == math.inf or crashed or opened_late(world, part):
            continue
        together = [each for each in tree(world.stopped_with(part)) if isinstance(each, Part)]
        for other in together:
            for phase in ("work", "settle"):
                ended = max(world.every(other, f"{phase} ends"), default=-1) < place
                assert ended or world.stuck(other, place, phase), (
                    f"{part.name} closed during the {phase} of {other.name}"
                )
        for later in together[together.index(part) + 1 :]:
            if world.every(later, "opened") and not opened_late(world, later):
                closed = world.first(later, "closed") < place
                assert closed or world.stuck(later, place, "close", "background"), (
                    f"{part.name} closed before {later.name}"
                )


def opened_late(world, part):
    """Tell whether *part* was stuck opening, so that the stop went on without it."""
    return world.stuck(part, world.first(part, "opened"), "open")


def ends_cleanly(world):
    assert not world.mistakes, f"a hook raised what was not planned: {world.mistakes}"
    # An error in the runtime's own tasks also ends the run, but that is only the last resort.
    for error in [world.error, *getattr(world.error, "errors", ())]:
        assert "without an orderly stop" not in str(error), f"the runtime itself failed: {error}"
    assert not world.injected.closed, "the injected resource was closed"
    assert world.tasks_left == 0, "a task was left"
    assert world.trace[-1][2].startswith("served"), "something ran after serve had ended"
    for each in world.everyone:
        assert each.state is State.STOPPED, f"{each.name} ended {each.state}"
    allowed = StartError | ComponentFailed | ShutdownError | None
    assert isinstance(world.error, allowed), f"serve raised {world.error!r}"
    assert not isinstance(world.error, BaseExceptionGroup), "serve raised a group"
    if world.scope.cancel_called:
        assert world.scope.cancelled_caught, "the cancellation did not propagate"
    elif any(world.every(part, "open fails") for part in world.parts):
        assert isinstance(world.error, StartError), f"an open failed, but got {world.error!r}"


def stops_in_time(world):
    bound = world.stop_time[world.root] + (world.grace_period or longest_default(world)) - 1
    assert world.stopped_time <= bound + ROUNDING, f"stopped at {world.stopped_time}, not {bound}"
    if not any(part.defies(*PHASES) for part in world.parts):
        assert world.served_until == world.stopped_time, "serve went on after the stop"


def longest_default(world):
    """Return the most that the default grace period may grow to, for the given timeouts."""
    drain = max(options.get("shutdown_timeout", 0) for options in world.given.values())
    closes = [options.get("close_timeout", 0) for options in world.given.values()]
    # A `close_timeout` is for cancelled work to end, for settling and for closing.
    return 30 + max(0, drain - 19) + 2 * max(closes) + sum(closes)


PROMISES = (
    opens_in_order,
    work_waits,
    drains_and_settles,
    closes_in_order,
    ends_cleanly,
    stops_in_time,
)
