"""A consumer's settings, checked."""

import enum
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from .._core.component import Component
from .._core.settings import Settings
from .._core.supervision import Backoff
from ._dead_letters import DeadLetter
from ._message import Message
from ._middleware import Middleware
from ._wire import MAX_VISIBILITY, MAX_WAIT

RetryFunction = Callable[[Message[Any], BaseException | None], float | None]
Retry = float | Backoff | RetryFunction | None


class OnLeaseLost(enum.StrEnum):
    """What happens to a running handler once its message could go to another consumer."""

    CANCEL = "cancel"
    CONTINUE = "continue"


class OnInterrupt(enum.StrEnum):
    """What happens to a message whose handler was cancelled by the stop."""

    RELEASE = "release"
    EXPIRE = "expire"
    FAIL = "fail"


@dataclass(kw_only=True)
class Options:
    """The arguments of `Consumer` and `BatchConsumer`, which say what each means."""

    concurrency: int
    prefetch: int
    wait_time: int
    finish_polls: bool
    visibility_timeout: int | None
    heartbeat: bool
    on_lease_lost: str
    handler_timeout: float | None
    limiter: trio.CapacityLimiter | None
    retry: Retry
    on_interrupt: str
    middleware: Sequence[Middleware]
    requires: Sequence[Component]
    dead_letter: DeadLetter | None
    rate_limit: float | None
    warn_after: float | None
    batch_size: int = 1
    batch_wait: float = 0

    @property
    def capacity(self) -> int:
        """How many messages may be running or ready to run."""
        return self.concurrency * self.batch_size + self.prefetch

    def check(self, settings: Settings) -> None:
        limit = "seconds (SQS's limit)"
        self.concurrency = settings.whole("concurrency", self.concurrency, 1)
        self.prefetch = settings.whole("prefetch", self.prefetch, 0)
        self.wait_time = settings.whole("wait_time", self.wait_time, 0, MAX_WAIT, limit)
        settings.instance("finish_polls", self.finish_polls, bool)
        settings.instance("heartbeat", self.heartbeat, bool)
        settings.choice("on_lease_lost", self.on_lease_lost, OnLeaseLost)
        settings.choice("on_interrupt", self.on_interrupt, OnInterrupt)
        self.middleware = settings.functions("middleware", self.middleware)
        if not isinstance(self.requires, list | tuple):
            settings.refuse("requires", "a list of components", self.requires)
        self.requires = [settings.instance("each of requires", c, Component) for c in self.requires]
        if self.visibility_timeout is not None:
            self.visibility_timeout = settings.whole(
                "visibility_timeout", self.visibility_timeout, 1, MAX_VISIBILITY, limit
            )
        if self.handler_timeout is not None:
            settings.positive("handler_timeout", self.handler_timeout)
        if self.warn_after is not None:
            settings.positive("warn_after", self.warn_after)
        if self.rate_limit is not None:
            settings.positive("rate_limit", self.rate_limit, "messages a second")
        if self.dead_letter is not None:
            settings.instance("dead_letter", self.dead_letter, DeadLetter)
        if self.limiter is not None:
            settings.instance("limiter", self.limiter, trio.CapacityLimiter)
        if inspect.iscoroutinefunction(self.retry):
            settings.refuse("retry", "seconds, a Backoff or a plain function", self.retry)
        if not (self.retry is None or isinstance(self.retry, Backoff) or callable(self.retry)):
            settings.between("retry", self.retry, 0, MAX_VISIBILITY, limit)
