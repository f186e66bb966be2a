"""The facts about one consumer that are fixed from its open until its close."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import trio

from ... import Component
from ...aws import AwsClient
from ...lowlevel import Observe, RepeatedFault, get_logger
from .._queue import Queue
from .options import Options

logger = get_logger("trioruntime")

# The most receives that are begun, and the most that are converted, in one turn of Trio's
# scheduler. With one, a busy consumer pays for many turns. With no limit, all its messages move
# through the stages as one wave, and the CPU is idle between the waves.
RECEIVES_PER_TURN = 5


@dataclass(frozen=True, kw_only=True, slots=True)
class ConsumerContext:
    """What every stage may read. State that changes belongs to an owner, and never goes here.

    Attributes:
        name: The consumer's name, for log lines and task names.
        visibility: The seconds for which a receive or a heartbeat hides a message.
        max_bytes: The size of the largest message that the queue accepts.
        observe: Reports the outcome of a stage to the consumer's observers. It never raises.
        now: Reads Trio's clock. It is cheaper than `trio.current_time`, and works in any thread.
        token: Lets another thread make a call on Trio's thread.
    """

    name: str
    options: Options
    aws: AwsClient
    queue: Queue
    visibility: int
    max_bytes: int
    observe: Observe
    now: Callable[[], float]
    token: trio.lowlevel.TrioToken


def guard_observe(consumer: Component) -> Observe:
    """Return the consumer's `observe`, in a form that never raises.

    The stages report in the middle of their bookkeeping, where an error would strand a message.
    """
    if getattr(consumer.observe, "__func__", None) is Component.observe:
        # It has not been overridden, and catches the errors of observers by itself.
        return consumer.observe
    fault = RepeatedFault(logger)

    def observe(*args: Any, **kwargs: Any) -> None:
        try:
            consumer.observe(*args, **kwargs)
        except Exception:
            fault.error("%s: its observe method failed", consumer.name, exc_info=True)

    return observe
