"""What becomes of a message whose handler failed, gave a verdict or was interrupted."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._core.errors import describe
from .._core.logs import logger
from .._core.observations import Outcome, Stage
from .._core.settings import Settings
from .._core.supervision import Backoff
from ._bodies import DecodeError
from ._envelopes import Sns
from ._leases import Lease, Phase
from ._message import DELETE, EXPIRE, RELEASE, Action, Message, Verdict
from ._options import OnInterrupt
from ._redaction import quotes, traceback_without_texts
from ._unwrap import NothingToHandle

if TYPE_CHECKING:
    from ._pipeline import Pipeline


class Rejected(Exception):
    """The failure of a message that was rejected, with no queue to move it to."""


class Failures:
    """Applies `retry`, `dead_letter` and `on_interrupt`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def accept(self, lease: Lease, verdict: Verdict) -> None:
        """Take a verdict that the handler gave."""
        if lease.verdict is not None:
            return
        if verdict.action is Action.REJECT and self._pipeline.forwarder is None:
            self.fail([lease], Rejected(f"it was rejected ({verdict.reason!r:.200})"))
            return
        if verdict.action is Action.REJECT:
            self._pipeline.observe(Stage.FAILURE, Outcome.FAILURE)
        elif verdict == EXPIRE:  # No delay was given, so the `retry` option chooses it.
            verdict = self.retry(lease, None)
        self._pipeline.leases.decide(lease, verdict)

    def fail_to_decode(self, lease: Lease, error: Exception) -> None:
        if isinstance(error, NothingToHandle):
            self._pipeline.leases.decide(lease, DELETE)
        else:
            self.fail([lease], error)

    def fail(
        self, turn: Sequence[Lease], error: BaseException, outcome: Outcome = Outcome.FAILURE
    ) -> None:
        pipeline, dead_letter = self._pipeline, self._pipeline.options.dead_letter
        undecided = [lease for lease in turn if lease.verdict is None]
        pipeline.observe(Stage.FAILURE, outcome, count=len(undecided) or 1)
        pipeline.gate.doubt()
        secret = any(_gives_away(lease, error) for lease in turn)
        self._log(undecided or turn, "failed", error, secret)
        for lease in undecided:
            if dead_letter and Message(lease).receive_count >= dead_letter.max_receives:
                reason = type(error).__name__ if secret else describe(error)
                pipeline.leases.decide(lease, Verdict(action=Action.REJECT, reason=reason))
            else:
                pipeline.leases.decide(lease, self.retry(lease, error))

    def interrupt(self, turn: Sequence[Lease]) -> None:
        """Note that the handler was cancelled: by the loss of a lease, or else by the stop."""
        ousted = any(lease.phase is Phase.OUSTED for lease in turn)
        for lease in turn:
            lease.phase = Phase.INTERRUPTED
            if ousted:
                self._pipeline.leases.decide(lease, RELEASE)

    def hand_back(self) -> None:
        """Give a verdict to every message that is left once the work has ended, or is stuck."""
        policy, leases = self._pipeline.options.on_interrupt, self._pipeline.leases
        for lease in leases:
            if lease.verdict is not None:
                continue
            if lease.phase in (Phase.WAITING, Phase.CLAIMED):
                leases.decide(lease, RELEASE)
            elif lease.phase is not Phase.INTERRUPTED or policy == OnInterrupt.EXPIRE:
                leases.decide(lease, EXPIRE)
            elif policy == OnInterrupt.FAIL:
                self.fail([lease], InterruptedError("the stop cancelled it"), Outcome.CANCELLED)
            else:
                leases.decide(lease, RELEASE)

    def retry(self, lease: Lease, error: BaseException | None) -> Verdict:
        """Return the verdict that the `retry` option gives."""
        retry, message = self._pipeline.options.retry, Message[Any](lease)
        if isinstance(retry, Backoff):
            return Verdict(action=Action.RETRY, delay=retry.delay(message.receive_count))
        if not callable(retry):
            return Verdict(action=Action.RETRY, delay=retry)
        try:
            if (delay := retry(message, error)) is not None:
                Settings("retry").between("its result", delay, 0)
        except Exception as fault:
            what = "is left to expire, because the retry function failed"
            self._log([lease], what, fault, quotes(message.raw, fault))
            return EXPIRE
        return Verdict(action=Action.RETRY, delay=delay)

    def _log(self, turn: Sequence[Lease], what: str, error: BaseException, secret: bool) -> None:
        messages = map(Message[Any], turn)
        which = ", ".join(f"{each.id} (receive {each.receive_count})" for each in messages)
        about = (self._pipeline.name, which, what)
        if secret:
            logger.error("%s: message %s %s\n%s", *about, traceback_without_texts(error))
        elif isinstance(error, DecodeError) or error.__traceback__ is None:
            logger.error("%s: message %s %s: %s", *about, error)
        else:
            logger.error("%s: message %s %s", *about, exc_info=error)


def _gives_away(lease: Lease, error: BaseException) -> bool:
    if isinstance(error, DecodeError):
        return False
    if error is lease.error:  # It came from the user's own `decode`, which had only the body.
        return True
    inner = lease.body.message if isinstance(lease.body, Sns) else None
    return quotes(lease.received.body, error) or (isinstance(inner, str) and quotes(inner, error))
