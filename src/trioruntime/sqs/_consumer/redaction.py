"""Finds out whether an error may quote a message's body, which must stay out of the log."""

import traceback
from collections.abc import Iterator

from ..._core.reporting import MAX_QUOTE_LENGTH, MIN_QUOTE_LENGTH, WITHHELD
from ..._messaging.decoders import DecodeError
from ..._messaging.envelopes import Sns
from ...lowlevel import blank_secrets
from .content import Undecodable
from .lease import Lease

# An error is searched for the starts of only this many lines, as a body may be large.
MAX_QUOTED_LINES = 33


def reason_for_log(lease: Lease, reason: str) -> str:
    """Return the *reason* for a rejection as one short line, unless it may quote the body."""
    if may_reveal_body(lease, Exception(reason)):
        return WITHHELD
    # The logger would not recognise a URL that is cut in the middle of its password.
    return f"{blank_secrets(reason)!r:.300}"


def may_reveal_body(lease: Lease, error: BaseException) -> bool:
    if isinstance(error, DecodeError):
        # The built-in decoders word their errors without the body's content.
        return False
    if isinstance(lease.content, Undecodable) and error is lease.content.error:
        # It came from a fetch, or else from the user's own `decode`, whose only input was the body.
        return lease.content.saw_body
    excerpt = lease.deferred.excerpt if lease.deferred else None
    # An SNS envelope holds the inner message in escaped form, so that is searched for separately.
    inner = lease.body.message if isinstance(lease.body, Sns) else None
    texts = (lease.received.body, excerpt, inner)
    return any(_quotes(text, error) for text in texts if isinstance(text, str))


def excerpt_of(body: str) -> str:
    """Return the parts of *body* that an error is searched for, each on a line of its own."""
    return "\n".join(_line_starts(body))


def redacted_traceback(error: BaseException) -> str:
    """Return the frames of *error* and of its related errors, without any error's text."""
    stacks = (traceback.format_tb(each.__traceback__) for each in related_errors(error))
    frames = "".join(line for stack in stacks for line in stack)
    return f"Traceback (most recent call last):\n{frames}{type(error).__name__}: {WITHHELD}"


def related_errors(
    error: BaseException | None, seen: set[int] | None = None
) -> Iterator[BaseException]:
    """Yield each error that a traceback of *error* would show, with *error* itself last."""
    seen = set() if seen is None else seen
    if error is None or id(error) in seen:
        return
    seen.add(id(error))
    context = None if error.__suppress_context__ else error.__context__
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for earlier in (error.__cause__ or context, *members):
        yield from related_errors(earlier, seen)
    yield error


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
        line for each in related_errors(error) for line in traceback.format_exception_only(each)
    )
    return any(quote in text for quote in quotes if len(quote) >= MIN_QUOTE_LENGTH)
