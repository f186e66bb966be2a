"""The component that holds a task's scale-in protection while its consumers have work."""

import math
import os
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Unpack

import httpx
import trio

from .. import Component, ComponentOptions, ConfigError, Need, State
from .._core.workers import this_process
from .._messaging.gate import Gate
from .._messaging.message import Delivery
from ..lowlevel import Notifier, RepeatedFault, Validator, get_logger
from ..sqs import Consumer
from ..sqs._consumer.consumer import gated_by
from ._agent import AgentError, set_protection
from ._claims import Claim

logger = get_logger("trioruntime")

# ECS protects a task for at most this many minutes at a time.
MAX_MINUTES = 2880

# The seconds until protection is asked for again, after a success and after a failure. Asking again
# is how the task learns that it holds up a deployment.
RENEW_INTERVAL = 120
RETRY_INTERVAL = 15

# The seconds between looks at the consumers, while the task is protected.
CHECK_INTERVAL = 1

# Protection is released once the consumers have been idle for this many seconds.
IDLE_TIME = 10

# The seconds for which a task stays unprotected so that ECS can stop it.
RELEASE_TIME = 30

# A task that is giving way waits for its handlers for this many seconds, or for `max_protected` if
# that is more. Without a limit, one handler that hangs would stop all other work for good.
MIN_FINISH_TIME = 3600

# The wait must fit into one grant of protection, since ECS may refuse every later one.
MAX_FINISH_TIME = (MAX_MINUTES - 60) * 60

# The reason that ECS gives when protected tasks are holding up a deployment.
DEPLOYMENT_BLOCKED = "DEPLOYMENT_BLOCKED"

# The reason that ECS gives once it has decided to stop the task.
TASK_STOPPING = "TASK_STOPPING_OR_STOPPED"


class TaskIsStopping(Exception):
    """ECS is stopping the task, and nothing can protect it any more."""


class ProtectionGate(Gate):
    """Lets a handler begin if *may_begin* says so, and none while the task is giving way.

    Giving way releases no message, because each release would use up a receive.
    """

    is_pause = True

    def __init__(self, may_begin: Callable[[], bool]) -> None:
        self._may_begin = may_begin

    def try_enter(self, delivery: Delivery) -> bool:
        return self.allows_polls and self._may_begin()

    def set(self, *, giving_way: bool) -> None:
        self.allows_polls = not giving_way
        self.wake()


class TaskProtection(Component):
    """Protects this ECS task from scale-in and deployments while *consumers* are working.

    A handler begins only once the agent has been asked. If the agent fails, the consumers work on
    without protection. If it says that the task is stopping, they take no more work. Without
    `ECS_AGENT_URI` in the environment, this component does nothing. Under `--workers`, the task is
    protected while any worker needs it, and all of them give way together.

    Args:
        max_protected: After this many seconds of protection, the consumers finish their work and
            the task is released for a while, so that a busy task cannot block a deployment.
    """

    default_name = "task-protection"
    default_readiness = False
    drains = False

    def __init__(
        self,
        *consumers: Consumer,
        max_protected: float = 3600,
        **options: Unpack[ComponentOptions],
    ) -> None:
        super().__init__(**options)
        validator = Validator(self)
        if not consumers:
            raise ConfigError(f"{validator.subject}: give it the consumers whose work it protects")
        self._consumers = [validator.instance("each consumer", c, Consumer) for c in consumers]
        self._gates = [ProtectionGate(self._may_begin) for _ in consumers]
        self._max_protected = validator.positive("max_protected", max_protected)
        self._finish_time = min(max(self._max_protected, MIN_FINISH_TIME), MAX_FINISH_TIME)
        self._is_task_stopping = False
        self._client: httpx.AsyncClient | None = None
        self._handlers_may_begin = False
        # Whether a handler has begun, or has asked to, since this was last read.
        self._has_had_work = False
        self._changed = Notifier()
        # A call that failed may still have taken effect, so it moves this too.
        self._may_be_protected_until = -math.inf
        self._error: AgentError | None = None
        self._fault = RepeatedFault(logger)
        self._claim = Claim(this_process.worker) if this_process.worker else None

    def describe_needs(self) -> Iterator[Need | Component]:
        actions = ["ecs:UpdateTaskProtection"]
        yield Need("agent", "of ECS", actions=actions, resource="task/${ClusterName}/*")
        yield from self._consumers

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        if not (uri := os.environ.get("ECS_AGENT_URI")):
            logger.info("%s does nothing, because ECS_AGENT_URI is not set", self.name)
            yield
            return
        # The agent is on the task's own host, so no proxy applies.
        async with httpx.AsyncClient(base_url=uri, trust_env=False) as self._client:
            with ExitStack() as stack:
                for consumer, gate in zip(self._consumers, self._gates, strict=True):
                    stack.enter_context(gated_by(consumer, gate))
                yield
            with suppress(TaskIsStopping):
                await self._release()

    async def work(self, stopping: trio.Event) -> None:
        if self._client is None or self._is_task_stopping:
            return
        began = released_at = -math.inf
        try:
            if self._claim:
                self._may_be_protected_until = trio.current_time() + await self._claim.inherit()
                await self._release()
            while True:
                await self._wait_for_work()
                # A release that was too short for ECS to act on does not restart the count.
                if trio.current_time() - released_at >= RELEASE_TIME:
                    began = trio.current_time()
                until = began + self._max_protected
                if self._claim:
                    until = await self._join_other_workers(self._claim)
                is_giving_way = await self._protect_work(until)
                self._handlers_may_begin = self._has_had_work = False
                await self._release()
                released_at = trio.current_time()
                if is_giving_way:
                    await trio.sleep(RELEASE_TIME)
                    # The consumers go on only once ECS has agreed to protect the task again.
                    self._has_had_work, released_at = True, -math.inf
        except TaskIsStopping:
            logger.info("%s is pausing the consumers, because ECS is stopping the task", self.name)
        finally:
            self._set_gates(giving_way=self._is_task_stopping)

    async def check(self) -> None:
        """Raise if the latest call to the agent failed."""
        if self._error is not None:
            raise AgentError(str(self._error))

    def _may_begin(self) -> bool:
        self._has_had_work = True
        self._changed.notify()
        return self._handlers_may_begin or self.state is State.STOPPING

    async def _wait_for_work(self) -> None:
        """Return when there is work. Until then, repeat a release that has failed."""
        while not self._has_had_work:
            with trio.move_on_after(RETRY_INTERVAL if self._may_be_protected else math.inf):
                await self._changed.wait_until(lambda: self._has_had_work)
                return
            await self._release()

    async def _join_other_workers(self, claim: Claim) -> float:
        """Wait while the task is giving way, and return when it is next to do so."""
        while (seconds := await claim.join(self._max_protected, RELEASE_TIME)) is None:
            self._set_gates(giving_way=True)
            await trio.sleep(CHECK_INTERVAL)
        return trio.current_time() + seconds

    @property
    def _may_be_protected(self) -> bool:
        has_claim = self._claim is not None and self._claim.is_held
        return has_claim or trio.current_time() < self._may_be_protected_until

    async def _protect_work(self, until: float) -> bool:
        """Keep the task protected until the consumers are idle. Say whether they were made so."""
        renew_at = idle_at = -math.inf
        is_giving_way = False
        give_up_at = max(until, trio.current_time()) + self._finish_time
        while True:
            if trio.current_time() >= renew_at:
                refusal = await self._set(_minutes_to_cover(give_up_at - trio.current_time()))
                renew_at = trio.current_time() + (RETRY_INTERVAL if refusal else RENEW_INTERVAL)
                if refusal and refusal.reason == DEPLOYMENT_BLOCKED:
                    until = -math.inf
                elif not is_giving_way:
                    self._let_handlers_begin()
            now = trio.current_time()
            if now >= until and not is_giving_way:
                is_giving_way = True
                give_up_at = now + self._finish_time
                logger.info("%s is pausing the consumers, so that ECS may stop the task", self.name)
                self._set_gates(giving_way=True)
            if now >= give_up_at:
                logger.warning("%s is releasing the task, although handlers still run", self.name)
                return True
            is_working = any(map(_is_working, self._consumers))
            if is_working or self._has_had_work:
                idle_at, self._has_had_work = now + IDLE_TIME, False
            if not is_working and (is_giving_way or now >= idle_at):
                return is_giving_way
            await trio.sleep(CHECK_INTERVAL)

    def _let_handlers_begin(self) -> None:
        self._handlers_may_begin = True
        self._set_gates(giving_way=False)

    def _set_gates(self, *, giving_way: bool) -> None:
        for gate in self._gates:
            gate.set(giving_way=giving_way)

    async def _release(self) -> None:
        if self._may_be_protected and await self._set(None) is None:
            self._may_be_protected_until = -math.inf

    async def _set(self, minutes: int | None) -> AgentError | None:
        """Protect or release the task. A failure is logged and returned, unless it is final."""
        assert self._client is not None
        if minutes is not None:
            expiry = trio.current_time() + minutes * 60
            self._may_be_protected_until = max(self._may_be_protected_until, expiry)
        call = self._claim.set_protection if self._claim else set_protection
        try:
            await call(self._client, minutes)
        except AgentError as error:
            self._error = error
            if error.reason == TASK_STOPPING:
                self._is_task_stopping = True
                self._may_be_protected_until = -math.inf
                raise TaskIsStopping from None
            what = "release" if minutes is None else "protect"
            self._fault.warning("%s could not %s the task: %s", self.name, what, error)
        else:
            self._error = None
        return self._error


def _minutes_to_cover(seconds: float) -> int:
    """Return the protection to ask for, so that it lasts for *seconds* with no renewal."""
    return math.ceil(min(max(seconds, 0) / 60 + 1, MAX_MINUTES))


def _is_working(consumer: Consumer) -> bool:
    """A message that only waits does not count. Its handler will ask before it begins."""
    held = consumer.statistics()
    return bool(held.active_jobs or held.unsent_verdicts)
