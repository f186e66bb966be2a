"""A consumer's options: what each means, its default, and the check on it."""

# Each field of `Options` is declared by `_option`, which returns a `dataclasses.field`.
# ruff: noqa: RUF009

import enum
import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import partial
from typing import Any, Self

import trio

from ... import Backoff, Capacity, Component, ComponentOptions
from ..._messaging.decoders import Decoder
from ..._messaging.ledger import Quota
from ..._messaging.limits import Limit
from ..._messaging.message import Message
from ..._messaging.payloads import S3Payloads
from ..._messaging.routes import Middleware
from ..._messaging.wire import MAX_VISIBILITY, MAX_WAIT
from ...aws import AwsClient
from ...lowlevel import Validator
from .._dead_letters import DeadLetter

# The seconds of the drain that are left for the reply to a poll that began just before the stop.
POLL_REPLY_MARGIN = 0.25

SQS_SECONDS = "seconds (SQS's limit)"

RetryFunction = Callable[[Message[Any], BaseException | None], float | None]
Retry = float | Backoff | RetryFunction | None


class OnLeaseLost(enum.StrEnum):
    """What happens to a running handler once its message could go to another consumer."""

    CANCEL = "cancel"
    CONTINUE = "continue"


class OnInterrupt(enum.StrEnum):
    """What happens to a message whose handler was interrupted by the stop."""

    RELEASE = "release"
    EXPIRE = "expire"
    FAIL = "fail"


class ConsumerOptions(ComponentOptions, total=False):
    """The options of `Consumer` and `BatchConsumer`, besides those of every component.

    Attributes:
        aws: A client to borrow. Without one, the consumer makes and closes its own.
        concurrency: How many handlers may run at once. The default is 10, or all of *capacity*.
        prefetch: How many more messages may be received, to wait for a free handler.
        wait_time: The seconds of a long poll, 0 to 20, and so the most that one delays a stop.
            It is 5 seconds by default, and it is shortened to fit the drain.
        finish_polls: Whether a graceful stop lets open polls end, as it does by default. SQS can
            give a message to an aborted poll, which hides it for a whole visibility timeout.
        visibility_timeout: The seconds for which a receive or a heartbeat hides a message; by
            default the queue's own.
        heartbeat: Whether held messages are kept hidden for as long as they need, as by default.
        on_lease_lost: Whether to `"cancel"` a handler whose heartbeats failed, as by default, or
            to let it `"continue"`.
        handler_timeout: Seconds after which a handler is cancelled and its message fails.
        limiter: The threads for a `def` handler; by default *concurrency* of its own.
        retry: When a failed message returns: seconds, a `Backoff` over its attempts, or
            `fn(message, error)` giving seconds. With `None`, when its visibility runs out.
        on_interrupt: For a message whose handler the stop interrupted: `"release"` it at once, as
            by default, let it `"expire"`, or `"fail"` it.
        dead_letter: Where a message goes once it has failed too often, or is rejected.
        decode: Turns a body into the handler's argument, in place of the annotation.
        payloads: Where a body that is a pointer to S3 may be fetched from.
        middleware: Each an `async fn(message, call_next)` around the handler; the first outermost.
        limits: Each a `Concurrency` or a `Rate` of `trioruntime.limits`. A message begins when
            all of them let it.
        rate_limit: Short for one more limit, `Rate(rate_limit)`, whose burst is one batch.
        warn_after: The seconds after which a handler that still runs is logged; 900 by default.
        requires: Components without which it must not poll, such as a database.
        capacity: A limit on running handlers that it shares with other consumers.
        priority: A free slot of *capacity* goes to the highest priority that has a message.
        weight: Its share of the handlers that start, among the consumers of its priority.
        stop_when_idle: Seconds of empty polls after which it is idle. The App stops once every
            consumer that has this option is idle.
    """

    aws: AwsClient | None
    concurrency: int
    prefetch: int
    wait_time: int
    finish_polls: bool
    visibility_timeout: int | None
    heartbeat: bool
    on_lease_lost: OnLeaseLost | str
    handler_timeout: float | None
    limiter: trio.CapacityLimiter | None
    retry: Retry
    on_interrupt: OnInterrupt | str
    dead_letter: DeadLetter | None
    decode: Callable[[str], Any] | None
    payloads: S3Payloads | None
    middleware: Sequence[Middleware] | None
    limits: Sequence[Limit] | None
    rate_limit: float | None
    warn_after: float | None
    requires: Sequence[Component] | None
    capacity: Capacity | None
    priority: int
    weight: float
    stop_when_idle: float | None


def _option(
    default: Any, check: Callable[..., Any], /, *, optional: bool = False, **limits: Any
) -> Any:
    """Declare an option, which `check(validator, name, value, **limits)` checks and normalises.

    `None` is allowed if it is the *default*, or if the option is *optional*.
    """
    metadata = {"check": partial(check, **limits), "optional": optional or default is None}
    return field(default=default, metadata=metadata)


def _check_retry(validator: Validator, name: str, retry: Any) -> Any:
    if inspect.iscoroutinefunction(retry):
        validator.refuse(name, "seconds, a Backoff or a plain function", retry)
    if isinstance(retry, Backoff) or callable(retry):
        return retry
    return validator.between(name, retry, 0, MAX_VISIBILITY, SQS_SECONDS)


def _check_decode(validator: Validator, name: str, decode: Any) -> Any:
    if not callable(decode) or inspect.iscoroutinefunction(decode):
        validator.refuse(name, "a plain function", decode)
    return decode


def _check_requires(validator: Validator, name: str, requires: Any) -> Any:
    if not isinstance(requires, list | tuple):
        validator.refuse(name, "a list of components", requires)
    return tuple(validator.instance(f"each of {name}", each, Component) for each in requires)


def _check_limits(validator: Validator, name: str, limits: Any) -> Any:
    if not (isinstance(limits, list | tuple) and all(isinstance(each, Limit) for each in limits)):
        validator.refuse(name, "a list of Concurrency and Rate, from trioruntime.limits", limits)
    if len({each._name for each in limits}) < len(limits):
        validator.refuse(name, "different limits, each with a name of its own", limits)
    if len({each._database for each in limits} - {None}) > 1:
        validator.refuse(name, "in one database, so that one transaction takes them all", limits)
    return tuple(limits)


def _check_priority(validator: Validator, name: str, priority: Any) -> Any:
    if isinstance(priority, bool) or not isinstance(priority, int):
        validator.refuse(name, "a whole number", priority)
    return priority


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How messages are grouped into calls of the handler. A single message is a batch of one.

    Attributes:
        wait: The seconds that a message may wait for its batch to fill.
        takes_list: Whether the handler takes a list, even of one message.
        starts_at_stop: Whether the stop starts the batches that are waiting to fill.
    """

    size: int = 1
    wait: float = 0
    takes_list: bool = False
    starts_at_stop: bool = False


@dataclass(frozen=True, kw_only=True)
class Options:
    """The checked `ConsumerOptions`, without `aws` and those of every component."""

    concurrency: int = _option(10, Validator.whole, low=1)
    prefetch: int = _option(0, Validator.whole, low=0)
    wait_time: int = _option(5, Validator.whole, low=0, high=MAX_WAIT, unit=SQS_SECONDS)
    finish_polls: bool = _option(True, Validator.instance, kind=bool)
    visibility_timeout: int | None = _option(
        None, Validator.whole, low=1, high=MAX_VISIBILITY, unit=SQS_SECONDS
    )
    heartbeat: bool = _option(True, Validator.instance, kind=bool)
    on_lease_lost: OnLeaseLost = _option(OnLeaseLost.CANCEL, Validator.choice, choices=OnLeaseLost)
    handler_timeout: float | None = _option(None, Validator.positive)
    limiter: trio.CapacityLimiter | None = _option(
        None, Validator.instance, kind=trio.CapacityLimiter
    )
    retry: Retry = _option(None, _check_retry)
    on_interrupt: OnInterrupt = _option(OnInterrupt.RELEASE, Validator.choice, choices=OnInterrupt)
    dead_letter: DeadLetter | None = _option(None, Validator.instance, kind=DeadLetter)
    decode: Decoder | None = _option(None, _check_decode)
    payloads: S3Payloads | None = _option(None, Validator.instance, kind=S3Payloads)
    middleware: Sequence[Middleware] | None = _option(None, Validator.functions)
    limits: Sequence[Limit] | None = _option(None, _check_limits)
    rate_limit: float | None = _option(None, Validator.positive, unit="messages a second")
    warn_after: float | None = _option(900, Validator.positive, optional=True)
    requires: Sequence[Component] | None = _option(None, _check_requires)
    capacity: Capacity | None = _option(None, Validator.instance, kind=Capacity)
    priority: int = _option(0, _check_priority)
    weight: float = _option(1, Validator.positive, unit="shares")
    stop_when_idle: float | None = _option(None, Validator.positive)
    batching: Batching = field(default_factory=Batching)

    @classmethod
    def checked(cls, validator: Validator, given: Mapping[str, Any]) -> Self:
        """Return the *given* options with the defaults, or raise `ConfigError` for a bad one."""
        values = dict(given)
        for option in fields(cls):
            rules = option.metadata
            if option.name in given and not (given[option.name] is None and rules["optional"]):
                values[option.name] = rules["check"](validator, option.name, given[option.name])
        if capacity := values.get("capacity"):
            values.setdefault("concurrency", capacity.size)
        options = cls(**values)
        if options.capacity is None and (options.priority, options.weight) != (0, 1):
            validator.refuse("capacity", "a Capacity, for priority or weight to apply to", None)
        if options.stop_when_idle and not options.wait_time:
            allowed = "1 or more with stop_when_idle, because a short poll can miss messages"
            validator.refuse("wait_time", allowed, options.wait_time)
        return options

    @property
    def slots(self) -> int:
        """How many messages may be running or ready to run. With a `capacity`, only the ready."""
        return self.concurrency * self.batching.size + self.prefetch

    @property
    def max_held(self) -> int:
        """The most messages that may be running or ready to run."""
        return self.slots + (self.concurrency * self.batching.size if self.capacity else 0)

    def all_limits(self) -> list[Limit]:
        """Return the limits with that of `rate_limit`, in the order in which they are asked.

        A refusal by a key lets other messages go on, so those come first. Rates come last.
        """
        limits = list(self.limits or ())
        if self.rate_limit:
            limits.append(Limit(Quota(self.rate_limit, per=1, burst=self.batching.size)))
        return sorted(limits, key=lambda each: (each._key is None, each._quota.per is not None))

    @property
    def receive_rate(self) -> float | None:
        """The messages a second to receive, if a rate of this process shows that no more can run.

        With a key, the consumer must be free to read past the messages of a busy one.
        """
        limits = self.all_limits()
        quotas = [each._quota for each in limits if each._database is None]
        rates = [e.number / e.per for e in quotas if e.per and e.burst <= self.batching.size]
        return None if any(each._key for each in limits) else min(rates, default=None)

    def with_polls_within(self, drain: float) -> Self:
        """Return these options with a `wait_time` that lets a poll end within *drain* seconds.

        It stays at least 1, because a wait of 0 is a short poll, which can miss messages.
        """
        if not self.finish_polls or self.wait_time <= max(1, drain - POLL_REPLY_MARGIN):
            return self
        return replace(self, wait_time=max(1, math.floor(drain - POLL_REPLY_MARGIN)))


# The keywords that a consumer keeps for itself. It passes the others on to its base class.
OPTION_NAMES = frozenset(option.name for option in fields(Options) if option.metadata)
