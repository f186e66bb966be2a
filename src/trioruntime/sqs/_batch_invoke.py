"""The invoke stage of a `BatchConsumer`, in which a turn is many messages."""

import math
from functools import partial
from typing import Any

import trio

from ._invoke import Invoker, Turn
from ._leases import Lease, Phase
from ._message import DELETE, RELEASE, Message
from ._middleware import call_through


class BatchInvoker(Invoker):
    """On a FIFO queue a batch holds runs of messages, and a group is in one batch at a time."""

    _timer: trio.CancelScope

    async def _line_up(self, converted: trio.MemoryReceiveChannel[list[Lease]]) -> None:
        self._timer = trio.CancelScope()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._keep_time)
            await super()._line_up(converted)

    async def _keep_time(self) -> None:
        """Start a part-filled batch when it has waited long enough, and at the stop."""
        stopping = self._pipeline.stopping
        while not stopping.is_set():
            with self._timer:
                await stopping.wait()
            self._timer = trio.CancelScope()
            self._context.run(self._start_handlers, last_call=stopping.is_set())

    def _start_handlers(self, *, last_call: bool = False) -> None:
        pipeline, line, options = self._pipeline, self._line, self._pipeline.options
        if not pipeline.gate.is_open or (pipeline.stopping.is_set() and not last_call):
            return
        due = math.inf
        while line.ready and pipeline.active < options.concurrency:
            due = line.ready[0].received_at + options.batch_wait
            if not (last_call or due <= pipeline.now() or line.can_fill(options.batch_size)):
                break
            turn, due = line.take(options.batch_size), math.inf
            for lease in turn:
                lease.phase = Phase.CLAIMED
            pipeline.active += 1
            self._slots.start(turn)
        self._timer.deadline = due

    def _admit(self, turn: Turn, now: float) -> Turn:
        admitted, broken = list[Lease](), set[str | None]()
        for lease in turn:
            if lease.group in broken:
                self._pipeline.leases.decide(lease, RELEASE)
            elif self._may_begin(lease, now):
                admitted.append(lease)
            elif self._pipeline.fifo and lease.verdict is not DELETE:
                broken.add(lease.group)
        return admitted

    def _call(self, turn: Turn) -> Any:
        messages: list[Message[Any]] = [Message(lease) for lease in turn]
        return call_through(self._middleware, partial(self._handle, turn[0].route), messages)

    def _acknowledge(self, turn: Turn) -> None:
        broken = set[str | None]()  # A message that is to come again must not be overtaken.
        for lease in turn:
            self._pipeline.leases.decide(lease, RELEASE if lease.group in broken else DELETE)
            if self._pipeline.fifo and lease.verdict is not DELETE:
                broken.add(lease.group)

    def _pass_on(self, turn: Turn) -> None:
        if any(lease.verdict is None for lease in turn):  # The work is ending.
            return
        if not self._pipeline.fifo:
            self._carry_on(len(turn))
            return
        failed = {lease.group for lease in turn if lease.verdict is not DELETE}
        lasts = {lease.group: lease for lease in turn}.values()
        freed = 0
        for last in lasts:
            freed += self._let_group_go_on(last, succeeded=last.group not in failed)
        self._carry_on(freed)
