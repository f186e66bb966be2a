"""What becomes of a message whose handler failed, asked for a retry or was interrupted."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .._core.logs import logger
from .._core.observations import Outcome, Stage
from .._core.settings import Settings
from .._core.supervision import Backoff
from ._bodies import DecodeError
from ._leases import Lease, Phase
from ._message import EXPIRE, RELEASE, Action, Message, Verdict
from ._options import OnInterrupt
from ._redaction import traceback_without

if TYPE_CHECKING:
    from ._pipeline import Pipeline


class Failures:
    """Applies `retry` and `on_interrupt`."""

    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def accept(self, lease: Lease, verdict: Verdict) -> None:
        """Take a verdict that the handler gave."""
        if lease.verdict is None:
            wanted = self._retry(lease, None) if verdict == EXPIRE else verdict
            self._pipeline.leases.decide(lease, wanted)

    def fail(self, lease: Lease, error: BaseException, outcome: Outcome = Outcome.FAILURE) -> None:
        self._pipeline.observe(Stage.FAILURE, outcome)
        self._pipeline.gate.doubt()
        self._log(lease, "failed", error)
        if lease.verdict is None:
            self._pipeline.leases.decide(lease, self._retry(lease, error))

    def hand_back(self) -> None:
        """Give a verdict to every message that is left once the work has ended, or is stuck."""
        policy, leases = self._pipeline.options.on_interrupt, self._pipeline.leases
        for lease in leases:
            if lease.verdict is not None:
                continue
            if lease.phase is Phase.WAITING:
                leases.decide(lease, RELEASE)
            elif lease.phase is not Phase.INTERRUPTED or policy == OnInterrupt.EXPIRE:
                leases.decide(lease, EXPIRE)
            elif policy == OnInterrupt.FAIL:
                self.fail(lease, InterruptedError("the stop cancelled it"), Outcome.CANCELLED)
            else:
                leases.decide(lease, RELEASE)

    def _retry(self, lease: Lease, error: BaseException | None) -> Verdict:
        retry, message = self._pipeline.options.retry, Message[Any](lease)
        if isinstance(retry, Backoff):
            return Verdict(action=Action.RETRY, delay=retry.delay(message.receive_count))
        if not callable(retry):
            return Verdict(action=Action.RETRY, delay=retry)
        try:
            if (delay := retry(message, error)) is not None:
                Settings("retry").between("its result", delay, 0)
        except Exception as fault:
            self._log(lease, "is left to expire, because the retry function failed", fault)
            return EXPIRE
        return Verdict(action=Action.RETRY, delay=delay)

    def _log(self, lease: Lease, what: str, error: BaseException) -> None:
        message = Message[Any](lease)
        head = "%s: message %s (receive %d) %s"
        about = (self._pipeline.name, message.id, message.receive_count, what)
        if isinstance(error, DecodeError) or error.__traceback__ is None:
            logger.error(f"{head}: %s", *about, error)
        elif redacted := traceback_without(message.raw, error):
            logger.error(f"{head}\n%s", *about, redacted)
        else:
            logger.error(head, *about, exc_info=error)
