"""Gives each piece of work a scope of Sentry's, and sends each failure once."""

import atexit
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from types import TracebackType

import sentry_sdk
from sentry_sdk.scope import add_global_event_processor
from sentry_sdk.types import Event, Hint
from sentry_sdk.utils import capture_internal_exceptions, event_from_exception

from .. import ComponentError
from .._core.reporting import REPORTED_ATTRIBUTE, Work, reporting
from ..lowlevel import current_component, flatten_group
from ._sentry_redaction import redact

# A wait for Sentry ends this many seconds before the process must have ended.
EXIT_TIME = 0.5
# A process that lives this many seconds past that deadline was not ended by the stop.
OUTLIVED_AFTER = 1.0

# The last traceback entry of each error that the current work has reported. An error whose text
# must stay out of the log may be replaced by another, which has the same entries.
_reported_origins: ContextVar[list[TracebackType] | None] = ContextVar("origins", default=None)
MAX_ORIGINS = 10


def install(identifier: str) -> None:
    reporter = SentryReporter(identifier)
    add_global_event_processor(reporter.drop_duplicate)
    reporting.install(reporter)


class SentryReporter:
    """A `Reporter` that acts only while the current client has the integration *identifier*."""

    def __init__(self, identifier: str) -> None:
        self._identifier = identifier
        self._exit_deadline = 0.0

    @contextmanager
    def isolating(self, work: Work) -> Iterator[None]:
        if not self._is_enabled():
            yield
            return
        with sentry_sdk.isolation_scope() as scope:
            scope.clear_breadcrumbs()
            sentry_sdk.new_trace()
            _describe(scope, work)
            origins: list[TracebackType] = []
            token = _reported_origins.set(origins)
            try:
                yield
            finally:
                _reported_origins.reset(token)
                # Their frames hold the body, and a copy of this context may outlive the work.
                origins.clear()

    def report(self, error: BaseException, work: Work, log_line: str | None = None) -> None:
        with capture_internal_exceptions():
            if not self._is_enabled() or _was_reported(error):
                return
            with sentry_sdk.new_scope() as scope:
                if isinstance(error, ComponentError):
                    scope.set_tag("component", error.component)
                elif component := current_component():
                    scope.set_tag("component", component.name)
                _describe(scope, work)
                mechanism = {"type": self._identifier, "handled": False}
                event, hint = event_from_exception(error, mechanism=mechanism)
                if log_line is not None:
                    event["extra"] = {"log": log_line}
                sentry_sdk.capture_event(event, hint)

    def needs_flush(self) -> bool:
        return self._is_enabled() and sentry_sdk.get_client().transport is not None

    def flush(self, exit_deadline: float) -> None:
        self._exit_deadline = exit_deadline
        # The last function to be registered runs first, so this one runs before Sentry's own.
        atexit.unregister(self._shorten_flush_at_exit)
        atexit.register(self._shorten_flush_at_exit)
        with capture_internal_exceptions():
            timeout = self._time_to_flush()
            # A transport may take longer than it is told to.
            flush = partial(sentry_sdk.get_client().flush, timeout)
            thread = threading.Thread(target=flush, name="trioruntime Sentry flush", daemon=True)
            thread.start()
            thread.join(timeout)

    def drop_duplicate(self, event: Event, hint: Hint) -> Event | None:
        """Let only the first event of a failure through, whichever integration has made it."""
        if not self._is_enabled():
            return event
        if hasattr(hint.get("log_record"), REPORTED_ATTRIBUTE):
            return None
        if (error := hint.get("exc_info", (None, None))[1]) is not None:
            if _was_reported(error) or _is_refusal_of_lifespan(error):
                return None
            for each in _root_errors(error):
                _mark_reported(each)
        return event

    def _is_enabled(self) -> bool:
        return sentry_sdk.get_client().get_integration(self._identifier) is not None

    def _time_to_flush(self) -> float:
        left = self._exit_deadline - EXIT_TIME - time.monotonic()
        return float(max(0, min(left, sentry_sdk.get_client().options["shutdown_timeout"])))

    def _shorten_flush_at_exit(self) -> None:
        """Sentry waits for its server again when the process exits, which is part of the stop."""
        if self._is_enabled() and time.monotonic() < self._exit_deadline + OUTLIVED_AFTER:
            sentry_sdk.get_client().options["shutdown_timeout"] = self._time_to_flush()


def _describe(scope: sentry_sdk.Scope, work: Work) -> None:
    scope.set_tags(work.tags)
    if work.details:
        scope.set_context("trioruntime", dict(work.details))
    if work.name is not None:
        scope.set_transaction_name(work.name, source="task")
    # The current scope's processors run after the isolation scope's, by which the integrations for
    # Celery and Starlette add a task's arguments and a request's body.
    sentry_sdk.get_current_scope().add_event_processor(partial(redact, work))


def _mark_reported(error: BaseException) -> None:
    vars(error)[REPORTED_ATTRIBUTE] = True
    origins = _reported_origins.get()
    if origins is not None and (origin := _origin_of(error)):
        origins[:] = [*origins[1 - MAX_ORIGINS :], origin]


def _was_reported(error: BaseException) -> bool:
    origins = _reported_origins.get() or ()
    return all(
        REPORTED_ATTRIBUTE in vars(each) or _origin_of(each) in origins
        for each in _root_errors(error)
    )


def _is_refusal_of_lifespan(error: BaseException) -> bool:
    """Say whether *error* is how Django says that it has no lifespan, which is no failure."""
    origin = _origin_of(error)
    if origin is None or origin.tb_frame.f_globals.get("__name__") != "django.core.handlers.asgi":
        return False
    return bool(origin.tb_frame.f_locals.get("scope", {}).get("type") == "lifespan")


def _origin_of(error: BaseException) -> TracebackType | None:
    entry = error.__traceback__
    while entry is not None and entry.tb_next is not None:
        entry = entry.tb_next
    return entry


def _root_errors(error: BaseException) -> Iterator[BaseException]:
    """Yield what *error* stands for. The runtime regroups errors, and wraps those of components."""
    for leaf in flatten_group(error):
        if isinstance(leaf, ComponentError) and leaf.__cause__ is not None:
            yield from _root_errors(leaf.__cause__)
        else:
            yield leaf
