"""Puts a verdict into effect: gives it its delay or its reason, and reports its failure."""

from collections.abc import Sequence
from typing import Any

from ... import Backoff, Outcome, Stage
from ..._core.errors import add_bridge_hint
from ..._core.reporting import reporting
from ..._messaging.message import (
    AS_CONFIGURED,
    DELETE,
    EXPIRE,
    Action,
    GiveUp,
    Message,
    Verdict,
    retry_after,
)
from ...lowlevel import Validator, describe_error, get_logger
from .context import ConsumerContext
from .failure_log import FailureLog
from .lease import Lease
from .lease_states import HandlerState
from .leases import LeaseTable
from .redaction import may_reveal_body, reason_for_log
from .reports import report_failure
from .tries import Tries
from .verdicts import (
    DEAD_LETTER,
    NOT_BEGUN,
    SUCCESS,
    Cause,
    Ending,
    Excused,
    Policy,
    Rerun,
    is_possible,
    verdict_for,
)

logger = get_logger("trioruntime")

KILLED_REASON = (
    "it probably kills the process: it was run alone, and the process died before its handler ended"
)

DEFER_ON_FIFO = "defer() needs a standard queue, as a copy would lose its place; use retry()"


class Rejected(Exception):
    """The failure of a message that raised nothing, but was rejected or made a dead letter."""


class FailurePolicy:
    """Applies `verdict_for` with the consumer's `retry`, `dead_letter` and `on_interrupt` options.

    *can_reject* says whether there is a dead-letter queue for rejected messages.
    """

    def __init__(
        self, context: ConsumerContext, leases: LeaseTable, tries: Tries, *, can_reject: bool
    ) -> None:
        self.log = FailureLog(context.name, context.now)
        self._context = context
        self._leases = leases
        self._tries = tries
        self._can_reject = can_reject

    def verdict(self, lease: Lease, ending: Ending) -> Verdict:
        """Return the complete verdict for the try of *lease* that has had *ending*."""
        given = lease.given
        if ending is SUCCESS and given is None:
            # No option bears on a plain success, so this saves working out the policy.
            return DELETE
        if lease.verdict is not None:
            # It called `ack(now=True)`, or the stop has given up waiting for it.
            return lease.verdict
        policy = self._policy(lease)
        verdict = verdict_for(ending, given, policy)
        error = ending.error
        if given is not None and not is_possible(given, policy):
            error = _impossible(given)
            self.report([lease], error)
        elif ending.cause is Cause.STOP and given in (None, DELETE) and _is_failure(verdict):
            error = InterruptedError("the stop interrupted it")
            self.report([lease], error, Outcome.CANCELLED)
        elif verdict.action is Action.REJECT and error is None:
            self._context.observe(Stage.FAILURE, Outcome.FAILURE)
            # With no error, `GiveUp` stands for a failure that the task has declared as expected.
            if not isinstance(given, GiveUp):
                self._report_dead_letter(lease, verdict, ending.cause)
        if isinstance(given, GiveUp) and verdict is DELETE:
            text = "%s deletes message %s, as it has no dead-letter queue: %s"
            reason = reason_for_log(lease, given.reason or "")
            logger.warning(text, self._context.name, lease.received.first_id, reason)
        if verdict is DEAD_LETTER:
            return Verdict(action=Action.REJECT, reason=_reason(lease, ending.cause, error))
        if verdict is AS_CONFIGURED:
            verdict = self.retry_verdict(lease, error)
        return self._in_place(lease, verdict) if type(verdict) is Verdict else verdict

    def decide(self, lease: Lease, verdict: Verdict) -> None:
        """Give *lease* its final verdict. If it has one already, that one stands."""
        if verdict is not DELETE and lease.verdict is None:
            if verdict.action is Action.RETRY:
                verdict = self._tries.going_back(lease, verdict, self._context.now())
            else:
                # If the copy fails, the message comes again.
                self._tries.remember(lease, lease.attempt - (verdict.action is Action.DEFER))
        self._leases.decide(lease, verdict)
        lease.drop_body()

    def decide_remaining(self) -> None:
        """Give a verdict to every message that has none, once `work` has ended or is stuck."""
        for lease in self._leases:
            if lease.verdict is not None:
                continue
            if lease.handler_state is HandlerState.WAITING:
                verdict = verdict_for(NOT_BEGUN, None, self._policy(lease))
            elif lease.handler_state is HandlerState.INTERRUPTED:
                verdict = self.verdict(lease, Ending(Cause.STOP))
            else:
                verdict = self.verdict(lease, Ending(Cause.STILL_RUNNING))
            self.decide(lease, _without_rerun(verdict))

    def report(
        self, batch: Sequence[Lease], error: BaseException, outcome: Outcome = Outcome.FAILURE
    ) -> None:
        """Log and count that *batch* has failed with *error*."""
        self._context.observe(Stage.FAILURE, outcome, count=len(batch))
        add_bridge_hint(error)
        redact = any(may_reveal_body(lease, error) for lease in batch)
        self.log.log(batch, "failed", error, redact=redact)
        if outcome is not Outcome.CANCELLED:
            report_failure(self._context, batch, error)

    def choose_delay(self, lease: Lease) -> None:
        """Give the `retry()` of a running handler its delay, so that `message.verdict` shows it."""
        if lease.given is AS_CONFIGURED:
            lease.replace_given(self.retry_verdict(lease, None))

    def retry_verdict(self, lease: Lease, error: BaseException | None) -> Verdict:
        """Return the verdict that the `retry` option gives."""
        retry = self._context.options.retry
        message = Message[Any](lease)
        if isinstance(retry, Backoff):
            return retry_after(retry.delay(lease.attempt), message.id)
        if not callable(retry):
            return Verdict(action=Action.RETRY, delay=retry)
        try:
            delay = retry(message, error)
            if delay is not None:
                Validator("retry").between("its result", delay, 0)
        except Exception as retry_error:
            what = "is left to expire, because the retry function failed"
            self.log.log([lease], what, retry_error, redact=may_reveal_body(lease, retry_error))
            report_failure(self._context, [lease], retry_error)
            return EXPIRE
        return retry_after(delay, message.id)

    def _report_dead_letter(self, lease: Lease, verdict: Verdict, cause: Cause) -> None:
        """Tell the error tracker of a dead letter that no error has announced."""
        if reporting.reporter:
            reason = _reason(lease, cause, None) if verdict.reason is None else verdict.reason
            error = Rejected(f"it is a dead letter ({reason_for_log(lease, reason)})")
            report_failure(self._context, [lease], error)

    def _policy(self, lease: Lease) -> Policy:
        return Policy(
            on_interrupt=self._context.options.on_interrupt,
            can_reject=self._can_reject,
            can_defer=not self._context.queue.address.fifo,
            is_last_try=self._tries.is_last_try(lease),
            moves_last_try=self._tries.moves_last_try(lease),
            is_split=bool(lease.max_batch),
        )

    def _in_place(self, lease: Lease, verdict: Verdict) -> Verdict:
        """Turn a retry into a `Rerun`, if the consumer is to keep the message and can."""
        if not (self._tries.retries_in_place and verdict.action is Action.RETRY):
            return verdict
        now = self._context.now()
        delay = max(0, lease.expires_at - now) if verdict.delay is None else verdict.delay
        needed = delay + self._context.visibility
        if lease.lost or lease.allowed_visibility(needed, now) < needed:
            return verdict
        return Rerun(delay=delay, is_own_try=True)


def _is_failure(verdict: Verdict) -> bool:
    return verdict is AS_CONFIGURED or verdict is DEAD_LETTER


def _without_rerun(verdict: Verdict) -> Verdict:
    if not isinstance(verdict, Rerun):
        return verdict
    kind = Verdict if verdict.is_own_try else Excused
    return kind(action=Action.RETRY, delay=verdict.delay)


def _impossible(given: Verdict) -> Exception:
    if given.action is Action.REJECT:
        return Rejected(f"it was rejected ({given.reason!r:.200})")
    return ValueError(DEFER_ON_FIFO)


def _reason(lease: Lease, cause: Cause, error: BaseException | None) -> str:
    if cause is Cause.KILLED:
        return KILLED_REASON
    if error is None:
        return f"the handler asked for a retry on try {lease.attempt}, which was the last allowed"
    return type(error).__name__ if may_reveal_body(lease, error) else describe_error(error)
