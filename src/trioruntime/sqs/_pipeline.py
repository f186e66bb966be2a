"""What the stages of one consumer share, from its open until its close."""

import math
from typing import TypeVar

import trio

from .._core.observations import Observe
from ._dead_letters import Forwarder
from ._failures import Failures
from ._gate import Gate
from ._leases import Leases
from ._options import Options
from ._queue import Queue
from ._wire import MAX_BATCH

T = TypeVar("T")


class Pipeline:
    """The state that outlasts a cancelled or restarted `work`.

    Attributes:
        visibility: The seconds for which a receive or a heartbeat hides a message.
        active: The number of handlers that are running.
        open_polls: The number of receive calls that have not ended.
        poll_error: Why the latest poll failed, if it did.
        aborted_polls_end: Until this time, SQS may still give messages to a poll that was aborted.
    """

    def __init__(
        self,
        name: str,
        options: Options,
        queue: Queue,
        visibility: int,
        observe: Observe,
        gate: Gate,
        forwarder: Forwarder | None,
    ) -> None:
        self.name = name
        self.options = options
        self.queue = queue
        self.fifo = queue.address.fifo
        self.visibility = visibility
        self.observe = observe
        self.token = trio.lowlevel.current_trio_token()
        self.now = trio.lowlevel.current_clock().current_time
        self.stopping = trio.Event()
        self.active = self.open_polls = 0
        self.poll_error: str | None = None
        self.aborted_polls_end = -math.inf
        self.gate = gate
        self.forwarder = forwarder
        self.leases = Leases(self)
        self.failures = Failures(self)

    def release_if_paused(self) -> None:
        """Let other consumers have what hasn't begun, once none of our polls can take it back."""
        if self.gate.paused and not self.open_polls:
            self.leases.release_waiting()


def in_batches(items: list[T]) -> list[list[T]]:
    return [items[start : start + MAX_BATCH] for start in range(0, len(items), MAX_BATCH)]
