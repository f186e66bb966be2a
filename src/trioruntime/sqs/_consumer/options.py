"""A consumer's options, and the checks on them."""

import enum
import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import trio

from ... import Backoff, Capacity, Component
from ...lowlevel import Validator
from ...s3 import S3Payloads
from .._dead_letters import DeadLetter
from .._handlers.routes import Middleware
from .._message import Message
from .._wire import MAX_VISIBILITY, MAX_WAIT

# The seconds of the drain that are left for the reply to a poll that began just before the stop.
POLL_REPLY_MARGIN = 0.25

RetryFunction = Callable[[Message[Any], BaseException | None], float | None]
Retry = float | Backoff | RetryFunction | None


class Default(int):
    """A default value, which can be told from the same number that a caller gave."""


DEFAULT_CONCURRENCY = Default(10)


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
    payloads: S3Payloads | None
    rate_limit: float | None
    warn_after: float | None
    capacity: Capacity | None
    priority: int
    weight: float
    stop_when_idle: float | None
    batch_size: int = 1
    batch_wait: float = 0

    @property
    def slots(self) -> int:
        """How many messages may be running or ready to run. With a `capacity`, only the ready."""
        return self.concurrency * self.batch_size + self.prefetch

    @property
    def max_held(self) -> int:
        """The most messages that may be running or ready to run."""
        return self.slots + (self.concurrency * self.batch_size if self.capacity else 0)

    def check(self, validator: Validator) -> None:
        """Raise `ConfigError` for the first invalid option, and normalise the valid ones."""
        limit = "seconds (SQS's limit)"
        self._check_sharing(validator)
        self.concurrency = validator.whole("concurrency", self.concurrency, 1)
        self.prefetch = validator.whole("prefetch", self.prefetch, 0)
        self.wait_time = validator.whole("wait_time", self.wait_time, 0, MAX_WAIT, limit)
        validator.instance("finish_polls", self.finish_polls, bool)
        validator.instance("heartbeat", self.heartbeat, bool)
        validator.choice("on_lease_lost", self.on_lease_lost, OnLeaseLost)
        validator.choice("on_interrupt", self.on_interrupt, OnInterrupt)
        self.middleware = validator.functions("middleware", self.middleware)
        if not isinstance(self.requires, list | tuple):
            validator.refuse("requires", "a list of components", self.requires)
        self.requires = [
            validator.instance("each of requires", each, Component) for each in self.requires
        ]
        if self.visibility_timeout is not None:
            self.visibility_timeout = validator.whole(
                "visibility_timeout", self.visibility_timeout, 1, MAX_VISIBILITY, limit
            )
        if self.handler_timeout is not None:
            validator.positive("handler_timeout", self.handler_timeout)
        if self.warn_after is not None:
            validator.positive("warn_after", self.warn_after)
        if self.stop_when_idle is not None:
            validator.positive("stop_when_idle", self.stop_when_idle)
            if not self.wait_time:
                allowed = "1 or more with stop_when_idle, because a short poll can miss messages"
                validator.refuse("wait_time", allowed, self.wait_time)
        if self.rate_limit is not None:
            validator.positive("rate_limit", self.rate_limit, "messages a second")
        if self.dead_letter is not None:
            validator.instance("dead_letter", self.dead_letter, DeadLetter)
        if self.payloads is not None:
            validator.instance("payloads", self.payloads, S3Payloads)
        if self.limiter is not None:
            validator.instance("limiter", self.limiter, trio.CapacityLimiter)
        if inspect.iscoroutinefunction(self.retry):
            validator.refuse("retry", "seconds, a Backoff or a plain function", self.retry)
        if not (self.retry is None or isinstance(self.retry, Backoff) or callable(self.retry)):
            validator.between("retry", self.retry, 0, MAX_VISIBILITY, limit)

    def _check_sharing(self, validator: Validator) -> None:
        if isinstance(self.priority, bool) or not isinstance(self.priority, int):
            validator.refuse("priority", "a whole number", self.priority)
        validator.positive("weight", self.weight, "shares")
        if self.capacity is not None:
            validator.instance("capacity", self.capacity, Capacity)
        elif (self.priority, self.weight) != (0, 1):
            validator.refuse("capacity", "a Capacity, for priority or weight to apply to", None)

    def fit_polls_into(self, drain: float) -> bool:
        """Shorten `wait_time` so that a poll ends within *drain* seconds. Say whether it changed.

        It stays at least 1, because a wait of 0 is a short poll, which can miss messages.
        """
        if not self.finish_polls or self.wait_time <= max(1, drain - POLL_REPLY_MARGIN):
            return False
        self.wait_time = max(1, math.floor(drain - POLL_REPLY_MARGIN))
        return True

    def set_batching(self, validator: Validator, batch_size: int, batch_wait: float) -> None:
        """Check and record the two options that only a `BatchConsumer` has."""
        self.batch_size = validator.whole("batch_size", batch_size, 1)
        self.batch_wait = validator.between("batch_wait", batch_wait, 0)


def choose_concurrency(concurrency: int, capacity: object) -> int:
    if concurrency is not DEFAULT_CONCURRENCY:
        return concurrency
    return capacity.size if isinstance(capacity, Capacity) else int(concurrency)
