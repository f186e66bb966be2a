"""Takes bodies, and the secrets of URLs, out of an event for Sentry."""

import sys
from collections.abc import Iterator
from typing import Any

from sentry_sdk.types import Event, Hint
from sentry_sdk.utils import safe_repr, safe_str

from .._core.reporting import MAX_QUOTE_LENGTH, MIN_QUOTE_LENGTH, WITHHELD, Work
from ..lowlevel import blank_secrets

# A task's argument is searched for if it has this many characters, as it is for the log.
MIN_ARGUMENT_LENGTH = 6


def redact(work: Work, event: Event, hint: Hint) -> Event:
    """Act as an event processor for the scope of *work*."""
    Redactor(work).redact(event, hint.get("exc_info", (None, None))[1])
    return event


class Redactor:
    """Changes one event. What the event shares with a scope or with the program is copied first."""

    def __init__(self, work: Work) -> None:
        self._work = work
        # The log's rule finds a body as it was sent. These find it as Python prints it.
        printed = [show(body) for body in work.bodies() for show in (safe_str, safe_repr)]
        self._quotes = {
            text[:MAX_QUOTE_LENGTH] for text in printed if len(text) >= MIN_QUOTE_LENGTH
        }
        self._quotes.update(_quotes_of_celery_arguments())

    def redact(self, event: Any, error: BaseException | None) -> None:
        exceptions = event.get("exception", {}).get("values", [])
        self._redact_texts(exceptions, error)
        for each in (event, *exceptions, *event.get("threads", {}).get("values", [])):
            _redact_frames(each.get("stacktrace"))
        # Sentry adds a stack, with its variables, to an event that has none of these three keys.
        if not event.keys() & {"exception", "stacktrace", "threads"}:
            event["threads"] = {"values": []}
        if "request" in event:
            event["request"] = _without(event["request"], "data")
        if "message" in event:
            event["message"] = self._checked(event["message"])
        if "celery-job" in (extra := event.get("extra", {})):
            extra["celery-job"] = _without(extra["celery-job"], "args", "kwargs")
        if "logentry" in event:
            # The formatted text shows as much of the parameters as the program chose to.
            event["logentry"] = _without(event["logentry"], "params")
        for key in event.keys() & {"extra", "logentry"}:
            event[key] = self._each_checked(event[key])
        if crumbs := event.get("breadcrumbs", {}).get("values"):
            event["breadcrumbs"] = {"values": [self._breadcrumb(crumb) for crumb in crumbs]}

    def _redact_texts(self, exceptions: list[dict[str, Any]], error: BaseException | None) -> None:
        """Withhold the text of every error in a chain if any may quote a body, as the log does."""
        is_withheld = (error is not None and self._work.may_reveal_body(error)) or any(
            self._quotes_body(each.get("value")) for each in exceptions
        )
        for each in exceptions:
            each["value"] = WITHHELD if is_withheld else _blanked(each.get("value"))

    def _breadcrumb(self, crumb: dict[str, Any]) -> dict[str, Any]:
        crumb = dict(crumb)
        if "message" in crumb:
            crumb["message"] = self._checked(crumb["message"])
        if isinstance(data := crumb.get("data"), dict):
            data = _without(data, "db.params")
            crumb["data"] = self._each_checked(data)
        return crumb

    def _each_checked(self, values: dict[str, Any]) -> dict[str, Any]:
        checked = {key: self._checked(value) for key, value in values.items()}
        # The mapping may itself be the body.
        return {"withheld": WITHHELD} if self._quotes_body(checked) else checked

    def _checked(self, value: object) -> object:
        return WITHHELD if self._quotes_body(value) else _blanked(value)

    def _quotes_body(self, value: object) -> bool:
        text = value if isinstance(value, str) else safe_repr(value)
        is_printed = any(quote in text for quote in self._quotes)
        return is_printed or self._work.may_reveal_body(Exception(text))


def _quotes_of_celery_arguments() -> Iterator[str]:
    """Yield the start of each argument of this thread's task, which the body has only in base64."""
    celery = sys.modules.get("celery")
    if celery is None or not celery.current_task:
        return
    request = celery.current_task.request
    # A task may have changed its arguments, and so they may contain themselves.
    pending, seen = [request.args or (), request.kwargs or ()], set()
    while pending:
        value = pending.pop()
        if not isinstance(value, dict | list | tuple):
            text = repr(value)[2:-1] if isinstance(value, bytes) else safe_str(value)
            if len(start := text[:MAX_QUOTE_LENGTH]) >= MIN_ARGUMENT_LENGTH:
                yield from (start, repr(start)[1:-1])
        elif id(value) not in seen:
            seen.add(id(value))
            pending.extend(value.values() if isinstance(value, dict) else value)


def _redact_frames(stacktrace: object) -> None:
    # Sentry puts a marker in the place of a stack that is too deep.
    for frame in stacktrace.get("frames", ()) if isinstance(stacktrace, dict) else ():
        frame.pop("vars", None)
        if frame.get("context_line"):
            frame["context_line"] = _blanked(frame["context_line"])
        for key in frame.keys() & {"pre_context", "post_context"}:
            frame[key] = [_blanked(line) for line in frame[key]]


def _blanked(value: object) -> object:
    return blank_secrets(value) if isinstance(value, str) else value


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}
