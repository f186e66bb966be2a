"""The convert stage, which chooses each message's handler and decodes the body for it."""

import trio

from ... import Outcome, Stage
from ..._messaging.routes import Route, Router
from .content import Content, Decoded, Deferred, Undecodable, decode
from .context import RECEIVES_PER_TURN, ConsumerContext
from .lease import Lease
from .payloads import PayloadStore

# Other tasks get a turn whenever decoding has kept Trio's thread for this many seconds.
MAX_TURN = 0.02


class Converter:
    """Gives each lease its `content`.

    A message that cannot be decoded is passed on with its error. The invoke stage fails it when it
    would have run, which keeps the order of a FIFO group.
    """

    def __init__(self, context: ConsumerContext, routing: Route | Router) -> None:
        self._context = context
        self._routing = routing
        payloads = context.options.payloads
        self._store = PayloadStore(context.aws, payloads, routing) if payloads else None

    async def run(
        self,
        received: trio.MemoryReceiveChannel[list[Lease]],
        converted: trio.MemorySendChannel[list[Lease]],
    ) -> None:
        """Pass on every lease, and close *converted* when *received* ends."""
        # No stage closes the channel that it reads. A cancellation reaches the stages in any order,
        # and one that has not noticed it yet must still be able to send.
        with converted:
            async for leases in received:
                # `async for` takes only one item in each turn of the scheduler.
                buffered = received.statistics().current_buffer_used
                for _ in range(min(buffered, RECEIVES_PER_TURN - 1)):
                    leases.extend(received.receive_nowait())
                done = self._convert_for_a_turn(leases)
                while done < len(leases):
                    await trio.lowlevel.checkpoint()
                    done += self._convert_for_a_turn(leases[done:])
                converted.send_nowait(leases)
                # An idle consumer must not keep its last receive in memory.
                del leases

    def convert_now(self, leases: list[Lease]) -> None:
        """Convert the few *leases* that come from the limits' table."""
        while leases:
            leases = leases[self._convert_for_a_turn(leases) :]

    def _convert_for_a_turn(self, leases: list[Lease]) -> int:
        """Convert *leases* until `MAX_TURN` is over, and return how many that was."""
        # This is Trio's clock, so that a run on a virtual one does not depend on the CPU's speed.
        now = self._context.now
        began = now()
        ends_at = began + MAX_TURN
        done = failures = deferred = 0
        routing, store = self._routing, self._store
        for lease in leases:
            if store is None and lease.strikes is None:
                content: Content = decode(routing, lease.received)
            else:
                content = self._content_of(lease)
            lease.converted(content)
            done += 1
            if type(content) is not Decoded:
                deferred += isinstance(content, Deferred)
                failures += isinstance(content, Undecodable) and content.is_failure
            if now() > ends_at:
                break
        if done > deferred:
            self._report(done - deferred, failures, now() - began)
        return done

    def _content_of(self, lease: Lease) -> Content:
        if self._store is not None and (payload := self._store.find(lease.received)):
            return payload
        if lease.strikes is not None:
            # It may be the decoding that kills the process, so that too must happen alone.
            return Deferred(self._routing)
        return decode(self._routing, lease.received)

    def _report(self, total: int, failures: int, seconds: float) -> None:
        """Report messages that were timed as a whole, and share the time equally."""
        seconds_each = seconds / total
        for outcome, count in ((Outcome.SUCCESS, total - failures), (Outcome.FAILURE, failures)):
            if count:
                seconds = seconds_each * count
                self._context.observe(Stage.CONVERT, outcome, seconds=seconds, count=count)
