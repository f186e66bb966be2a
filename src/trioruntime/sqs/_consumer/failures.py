"""What becomes of a message whose handler failed, gave a verdict or was interrupted.

Failures are logged here too. An error's text is withheld if it may quote the message's body.
"""

import traceback
from collections.abc import Iterator, Sequence
from typing import Any

from ... import Backoff, Outcome, Stage
from ..._core.errors import add_bridge_hint
from ...lowlevel import Validator, describe_error, get_logger
from .._handlers.decoders import DecodeError
from .._handlers.envelopes import NothingToHandle, Sns
from .._message import DELETE, EXPIRE, RELEASE, Action, Message, Verdict, retry_after
from .context import ConsumerContext
from .intake import Intake
from .lease_states import HandlerState
from .leases import Lease, LeaseTable
from .options import OnInterrupt

logger = get_logger("trioruntime")

# An error is searched for the first MAX_QUOTE_LENGTH characters of each of a body's first
# MAX_QUOTED_LINES lines. The bounds keep the search quick for a large body.
MAX_QUOTE_LENGTH = 32
MAX_QUOTED_LINES = 33

# A shorter line is not searched for, because it would turn up in an error by chance.
MIN_QUOTE_LENGTH = 8


class Rejected(Exception):
    """The failure of a message that was rejected, with no queue to move it to."""


class FailurePolicy:
    """Chooses verdicts as the `retry`, `dead_letter` and `on_interrupt` options say.

    *can_forward* says whether there is a dead-letter queue for rejected messages.
    """

    def __init__(
        self, context: ConsumerContext, leases: LeaseTable, intake: Intake, *, can_forward: bool
    ) -> None:
        self._context = context
        self._leases = leases
        self._intake = intake
        self._can_forward = can_forward

    def accept(self, lease: Lease, verdict: Verdict) -> None:
        """Apply a verdict that the handler gave through its `Message`."""
        if lease.verdict is not None:
            return
        if verdict.action is Action.REJECT and not self._can_forward:
            self.fail([lease], Rejected(f"it was rejected ({verdict.reason!r:.200})"))
            return
        if verdict.action is Action.DEFER and self._context.queue.address.fifo:
            problem = "defer() needs a standard queue, as a copy would lose its place; use retry()"
            self.fail([lease], ValueError(problem))
            return
        if verdict.action is Action.REJECT:
            self._context.observe(Stage.FAILURE, Outcome.FAILURE)
        elif verdict == EXPIRE:
            # The handler asked for a retry without a delay, so the `retry` option chooses one.
            verdict = self.retry_verdict(lease, None)
        self._leases.decide(lease, verdict)

    def fail_to_decode(self, lease: Lease, error: Exception) -> None:
        """Decide on a message that could not be converted. AWS's test events are just deleted."""
        if isinstance(error, NothingToHandle):
            self._leases.decide(lease, DELETE)
        else:
            self.fail([lease], error)

    def fail(
        self, batch: Sequence[Lease], error: BaseException, outcome: Outcome = Outcome.FAILURE
    ) -> None:
        """Report *error*, and retry or reject each message of *batch* that has no verdict."""
        undecided = [lease for lease in batch if lease.verdict is None]
        # A handler that gave all its verdicts and then raised still counts as one failure.
        self._context.observe(Stage.FAILURE, outcome, count=max(len(undecided), 1))
        self._intake.recheck()
        add_bridge_hint(error)
        redact = any(_may_reveal_body(lease, error) for lease in batch)
        self._log(undecided or batch, "failed", error, redact=redact)
        dead_letter = self._context.options.dead_letter
        for lease in undecided:
            if dead_letter and lease.received.attributes.receive_count >= dead_letter.max_receives:
                reason = type(error).__name__ if redact else describe_error(error)
                self._leases.decide(lease, Verdict(action=Action.REJECT, reason=reason))
            else:
                self._leases.decide(lease, self.retry_verdict(lease, error))

    def interrupt(self, batch: Sequence[Lease]) -> None:
        """Record that a cancellation ended the handler of *batch*.

        If a lost lease caused it, the whole batch is released. Otherwise `work` is ending, and
        `decide_remaining` gives the verdicts.
        """
        lease_lost = any(lease.handler_state is HandlerState.LEASE_LOST for lease in batch)
        for lease in batch:
            lease.interrupt()
            if lease_lost:
                self._leases.decide(lease, RELEASE)

    def decide_remaining(self) -> None:
        """Give a verdict to every message that has none, once `work` has ended or is stuck."""
        on_interrupt = self._context.options.on_interrupt
        for lease in self._leases:
            if lease.verdict is not None:
                continue
            if lease.handler_state in (HandlerState.WAITING, HandlerState.CLAIMED):
                self._leases.decide(lease, RELEASE)
            elif lease.handler_state is not HandlerState.INTERRUPTED:
                # The handler is still running. A release would let another consumer handle the
                # message at the same time.
                self._leases.decide(lease, EXPIRE)
            elif on_interrupt == OnInterrupt.EXPIRE:
                self._leases.decide(lease, EXPIRE)
            elif on_interrupt == OnInterrupt.FAIL:
                self.fail([lease], InterruptedError("the stop cancelled it"), Outcome.CANCELLED)
            else:
                self._leases.decide(lease, RELEASE)

    def retry_verdict(self, lease: Lease, error: BaseException | None) -> Verdict:
        """Return the verdict that the `retry` option gives."""
        retry = self._context.options.retry
        message = Message[Any](lease)
        if isinstance(retry, Backoff):
            return retry_after(retry.delay(message.receive_count), message.id)
        if not callable(retry):
            return Verdict(action=Action.RETRY, delay=retry)
        try:
            delay = retry(message, error)
            if delay is not None:
                Validator("retry").between("its result", delay, 0)
        except Exception as retry_error:
            what = "is left to expire, because the retry function failed"
            self._log([lease], what, retry_error, redact=_quotes_message(lease, retry_error))
            return EXPIRE
        return retry_after(delay, message.id)

    def _log(
        self, batch: Sequence[Lease], what: str, error: BaseException, *, redact: bool
    ) -> None:
        name = self._context.name
        messages = [Message[Any](lease) for lease in batch]
        which = ", ".join(f"{each.id} (receive {each.receive_count})" for each in messages)
        if redact:
            logger.error("%s: message %s %s\n%s", name, which, what, _redacted_traceback(error))
        elif isinstance(error, DecodeError) or error.__traceback__ is None:
            # The error did not come from the user's code, so a traceback would not help.
            logger.error("%s: message %s %s: %s", name, which, what, error)
        else:
            logger.error("%s: message %s %s", name, which, what, exc_info=error)


def reason_for_log(lease: Lease, reason: str) -> str:
    """Return the *reason* for a rejection as one short line, unless it may quote the body."""
    if _may_reveal_body(lease, Rejected(reason)):
        return "<withheld, as it may quote the body>"
    return f"{reason!r:.300}"


def _may_reveal_body(lease: Lease, error: BaseException) -> bool:
    if isinstance(error, DecodeError):
        # The built-in decoders word their errors without the body's content.
        return False
    if error is lease.error:
        # Unless a fetch failed, the error came from the user's own `decode`, whose only input was
        # the body.
        return lease.payload is None or lease.payload.excerpt is not None
    if _quotes_message(lease, error):
        return True
    # An SNS envelope holds the inner message in escaped form, so that is searched for separately.
    inner = lease.body.message if isinstance(lease.body, Sns) else None
    return isinstance(inner, str) and _quotes(inner, error)


def _quotes_message(lease: Lease, error: BaseException) -> bool:
    excerpt = lease.payload and lease.payload.excerpt
    return _quotes(lease.received.body, error) or bool(excerpt and _quotes(excerpt, error))


def excerpt_of(body: str) -> str:
    """Return the parts of *body* that an error is searched for, each on a line of its own."""
    return "\n".join(_line_starts(body))


def _line_starts(body: str) -> list[str]:
    return [line.strip()[:MAX_QUOTE_LENGTH] for line in body.split("\n", MAX_QUOTED_LINES - 1)]


def _quotes(body: str, error: BaseException) -> bool:
    """Say whether the text of *error*, or of a related one, holds the start of a line of *body*."""
    quotes: set[str] = set()
    for start in _line_starts(body):
        # An error may show the text as it is, or within the repr of a `str` or of `bytes`.
        quotes.add(start)
        quotes.add(repr(start)[1:-1])
        quotes.add(repr(start.encode(errors="replace"))[2:-1])
    text = "".join(
        line
        for each in _related_errors(error, set())
        for line in traceback.format_exception_only(each)
    )
    return any(quote in text for quote in quotes if len(quote) >= MIN_QUOTE_LENGTH)


def _redacted_traceback(error: BaseException) -> str:
    """Return the frames of *error* and of its related errors, without any error's text."""
    stacks = (traceback.format_tb(each.__traceback__) for each in _related_errors(error, set()))
    frames = "".join(line for stack in stacks for line in stack)
    last_line = f"{type(error).__name__}: <withheld, as it may quote the body>"
    return f"Traceback (most recent call last):\n{frames}{last_line}"


def _related_errors(error: BaseException | None, seen: set[int]) -> Iterator[BaseException]:
    """Yield each error that a traceback of *error* would show, with *error* itself last."""
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    context = None if error.__suppress_context__ else error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__cause__ or context, *members):
        yield from _related_errors(earlier, seen)
    yield error
