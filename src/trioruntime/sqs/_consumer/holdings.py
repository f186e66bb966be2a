"""What a consumer holds in the database of its limits: permits, and the rows of parked messages.

The database forgets both unless they are renewed. The consumer gives them up a little earlier than
that, so a handler is cancelled before another replica can begin in its place.
"""

import math
import threading
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress

import trio

from ... import Outcome, Stage
from ..._messaging.ledger import Key
from ..._messaging.limits import PERMIT_LIFE, Reply, Round, Settlement, Store, Unparked
from ..._messaging.message import DELETE, Action
from ...lowlevel import get_logger
from .context import ConsumerContext
from .lease import Lease
from .leases import LeaseTable
from .options import OnLeaseLost
from .standby import has_real_clock
from .tries import Tries

logger = get_logger("trioruntime")

# The seconds between renewals, and for how long after it was sent a renewal is relied on.
RENEWAL_INTERVAL = 2
TRUSTED_TIME = PERMIT_LIFE - 2

# A thread renews if Trio's thread has not run for this many seconds.
BLOCKED_AFTER = 4


class Holdings(trio.abc.Instrument):
    """Only Trio's thread changes this, apart from `_renew_while_blocked`.

    Attributes:
        safe_until: Until when everything that is held is sure to be this consumer's.
        rows: The lease of each parked message that is held, by its token.
        settled: Those whose verdict is still to be saved.
    """

    def __init__(self, context: ConsumerContext, leases: LeaseTable, tries: Tries) -> None:
        self.safe_until = context.now() + TRUSTED_TIME
        self.rows: dict[str, Lease] = {}
        self.settled: dict[Lease, Settlement] = {}
        self._context = context
        self._leases = leases
        self._tries = tries
        self._permits: dict[Lease, list[Key]] = {}
        self._revoked: set[Lease] = set()
        self._counts: Counter[Key] = Counter()
        # The keys whose count in the database may be too high.
        self._changed: set[Key] = set()
        self._renew_at = -math.inf
        self._trio_ran_at = context.now()

    def add(self, lease: Lease, keys: list[Key]) -> None:
        if keys:
            self._permits[lease] = keys
            self._counts.update(keys)

    def remove(self, lease: Lease) -> bool:
        """Give back the permits of *lease*, and say whether it had any."""
        self._revoked.discard(lease)
        keys = self._permits.pop(lease, [])
        self._changed.update(keys)
        for key in keys:
            self._counts[key] -= 1
            if not self._counts[key]:
                del self._counts[key]
        return bool(keys)

    def is_safe(self, lease: Lease) -> bool:
        """Say whether *lease* still has every permit that it was given."""
        self._give_up_if_expired()
        return lease not in self._revoked

    def admit(self, messages: list[Unparked]) -> list[Lease]:
        # A parked message has waited already, so it does not wait for its batch to fill.
        received_at = self._context.now() - self._context.options.batching.wait
        leases = self._leases.admit_unparked(messages, received_at, self.safe_until)
        self.rows.update((lease.received.receipt_handle, lease) for lease in leases)
        return leases

    def settle(self, lease: Lease) -> bool:
        """Take over a verdict that is for the table and not for SQS, and say whether it is one."""
        message, verdict = lease.received, lease.verdict
        assert verdict is not None
        if not isinstance(message, Unparked):
            return False
        if verdict is DELETE:
            self.settled[lease] = Settlement(message, None)
        elif verdict.action is Action.RETRY:
            delay = self._context.visibility if verdict.delay is None else verdict.delay
            self.settled[lease] = Settlement(message, delay, self._tries.own_tries(lease))
        return lease in self.settled

    def begin_round(self, asked: Iterable[Key]) -> Round:
        """Return a round with what must be saved or renewed. It may take permits of *asked*."""
        keys, self._changed = self._changed | set(asked), set()
        is_upkeep = self._renew_at <= self._context.now()
        return Round(
            held={key: self._counts[key] for key in keys.union(self._counts if is_upkeep else ())},
            settled=list(self.settled.values()),
            renewed=self._rows_to_renew() if is_upkeep else [],
            is_upkeep=is_upkeep,
        )

    def round_failed(self, work: Round) -> None:
        # It may have been committed, so the next one writes the true counts and checks the rows.
        self._changed.update(work.held)
        self._renew_at = -math.inf

    def round_ended(self, work: Round, reply: Reply, sent_at: float) -> None:
        self._give_up_if_expired()
        if reply.lapsed:
            lapsed = [each for each, keys in self._permits.items() if reply.lapsed & set(keys)]
            self._revoke(lapsed, "the database no longer had them")
        for message in reply.lost:
            self._lose(self.rows[message.receipt_handle])
        if work.is_upkeep:
            self._renew_at = sent_at + RENEWAL_INTERVAL
            self._renewed(sent_at)
        saved = [self.rows.pop(each.message.receipt_handle) for each in work.settled]
        for lease in saved:
            del self.settled[lease]
        if saved:
            self._leases.remove(saved)

    def after_io_wait(self, timeout: float) -> None:
        """Trio calls this before it runs tasks. A frozen process's handlers must not go first."""
        self._give_up_if_expired()

    async def watch(self, store: Store) -> None:
        """Cancel the handlers whose permits run out, and renew while Trio's thread is blocked."""
        closed = threading.Event()
        if has_real_clock():
            name = f"trioruntime {self._context.name} permits"
            arguments = (store, closed)
            target = self._renew_while_blocked
            threading.Thread(target=target, args=arguments, name=name, daemon=True).start()
        trio.lowlevel.add_instrument(self)
        try:
            while True:
                self._trio_ran_at = now = self._context.now()
                self._give_up_if_expired()
                await trio.sleep(min(1, self.safe_until - now) if now < self.safe_until else 1)
        finally:
            closed.set()
            trio.lowlevel.remove_instrument(self)

    def _renew_while_blocked(self, store: Store, closed: threading.Event) -> None:
        """Run in a thread. It logs nothing, as Trio's thread may be blocked in a log handler."""
        while not closed.wait(RENEWAL_INTERVAL):
            now = self._context.now()
            if self._trio_ran_at + BLOCKED_AFTER < now < self.safe_until:
                # A failure is tried again. If none succeeds, the loss is logged by Trio's thread.
                with suppress(Exception):
                    keys, rows = list(self._counts), self._rows_to_renew()
                    if (keys or rows) and store.renew_without_trio(keys, rows):
                        self._renewed(now)

    def _rows_to_renew(self) -> list[Unparked]:
        held = (lease.received for lease in list(self.rows.values()) if not lease.lost)
        return [each for each in held if isinstance(each, Unparked)]

    def _renewed(self, sent_at: float) -> None:
        self.safe_until = max(self.safe_until, sent_at + TRUSTED_TIME)
        for lease in list(self.rows.values()):
            if not lease.lost:
                lease.extended(self.safe_until)

    def _give_up_if_expired(self) -> None:
        if self.safe_until <= self._context.now():
            self._revoke(self._permits, f"they were not renewed for {TRUSTED_TIME} s")
            for lease in self.rows.values():
                self._lose(lease)

    def _revoke(self, leases: Iterable[Lease], why: str) -> None:
        """Cancel the handlers of *leases*. Each keeps its count until it has really ended."""
        if new := [lease for lease in leases if lease not in self._revoked]:
            self._revoked.update(new)
            for lease in new:
                lease.cancel_handler()
            self._context.observe(Stage.HEARTBEAT, Outcome.FAILURE, count=len(new))
            text = "%s lost the permits of %d messages, and cancels their handlers: %s"
            logger.warning(text, self._context.name, len(new), why)

    def _lose(self, lease: Lease) -> None:
        lease.extension_refused(self._context.now())
        if lease.lose(cancel=self._context.options.on_lease_lost == OnLeaseLost.CANCEL):
            text = "%s lost its lease on the parked message %s, which may now run elsewhere"
            logger.warning(text, self._context.name, lease.received.first_id)
