"""One request or WebSocket: the call of the ASGI app, what it receives, and its outcome."""

import abc
import math
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import trio

from .. import Outcome, Stage
from .._core.errors import add_bridge_hint
from .._core.reporting import Reporter, Work, reporting
from ..lowlevel import flatten_group, get_logger, split_failure
from ._access_log import AccessRecord
from ._asgi import (
    ABANDONED_KEY,
    CLIENT_CLOSED,
    AsgiApp,
    Event,
    Progress,
    Receive,
    ReceiveBuffer,
    Scope,
    Send,
    add_root_path,
    refuse,
)
from ._commit_gate import CommitGate
from ._disconnect import DisconnectScope
from ._server_state import ServerState
from ._task_scope import TaskScope

logger = get_logger("trioruntime")

# How many events an app may send after its client has gone, before a send raises `ClientGone`.
# This lets a short response end normally, and still stops an endless one.
MAX_SENDS_AFTER_DISCONNECT = 100

# How many seconds an app has to receive its disconnect, once the drain has ended its event stream.
DISCONNECT_TIMEOUT = 1

# The exceptions which mean only that the client has gone: ours, and Starlette's two. They are
# matched by name because Starlette need not be installed.
DISCONNECT_ERROR_NAMES = ("ClientGone", "ClientDisconnect", "WebSocketDisconnect")

# Every request uses these, and on Python 3.11 a global is much faster to read than a member.
_REQUEST = Stage.REQUEST
_SUCCESS = Outcome.SUCCESS
_CANCELLED = Outcome.CANCELLED


class ClientGone(OSError):
    """Raised by a send, as ASGI allows, to stop an app that goes on after its client has gone."""


class Changes(Protocol):
    """A `Notifier`, or its like on asyncio."""

    def notify(self) -> None: ...

    async def wait_until(self, holds: Callable[[], object]) -> None: ...


class Requests(Protocol):
    """The part of `OpenRequests` that a request uses."""

    may_be_read: bool

    def began(self, request: Any) -> None: ...

    def answered(self) -> None: ...

    def ended(self, request: Any, has_unread_body: bool) -> None: ...


class AsgiRequest(abc.ABC):
    """Runs the app for one request or WebSocket. The protocol passes it input with `put`.

    A request ends when its response is over or its client has gone. The app may run for longer
    than that, as it does for a background task. A subclass sends the response.

    Args:
        changed: It is notified whenever the buffer changes, and when the request ends.

    Attributes:
        more_body: Whether the client has more of its request to send.
    """

    def __init__(
        self,
        state: ServerState,
        requests: Requests,
        scope: Scope,
        changed: Changes,
        progress: Progress,
    ) -> None:
        is_http = scope["type"] == "http"
        self.more_body = is_http
        # The status with which the server refuses the request, or 0.
        self._refusal = 0
        self._state = state
        self._requests = requests
        self._scope = scope
        self._changed = changed
        self._progress = progress
        # This is None until the request ends. It is set once, and only by `_end`.
        self._disconnect: Event | None = None
        # Whether the client left in the middle of its upload, before it had its response.
        self._upload_abandoned = False
        # Whether the server has taken the response over, so that what the app sends is dropped.
        self._is_cut_off = False
        # This becomes true only once the head of such a response has been sent.
        self._has_events = False
        # This is None until `run` is called.
        self._task_scope: TaskScope | None = None
        self._is_answered = False
        self._sends_after_disconnect = 0
        # A subclass sets this if its protocol must know when the request ends.
        self._on_end: Callable[[], None] | None = None
        self._buffer = ReceiveBuffer()
        settings = state.settings
        self._disconnect_scope: DisconnectScope | None = None
        if settings.cancel_on_disconnect and is_http:
            self._disconnect_scope = DisconnectScope(scope, progress)
        if settings.trusted_proxies is not None:
            settings.trusted_proxies.apply(scope)
        # This is None if there is no access log, and once the record has been logged.
        self._access = AccessRecord(scope, state.now) if settings.access_log else None
        if settings.root_path:
            add_root_path(scope, settings.root_path)
        requests.began(self)

    async def run(self, app: AsgiApp, task_scope: TaskScope) -> None:
        """Run *app* and observe the outcome. The app's failure is logged, and is not raised."""
        state = self._state
        self._task_scope = task_scope
        state.active_requests.add(self)
        began = state.now()
        if self._scope["type"] == "http":
            app = self._guard(app)
        if reporting.reporter is not None:
            app = partial(_call_isolated, reporting.reporter, app)
        # This becomes None if the app returns, and is then worked out only if it is needed.
        outcome: Outcome | None = _CANCELLED
        try:
            if self._refusal:
                await refuse(self._scope, self._send, self._refusal)
            elif (disconnect_scope := self._disconnect_scope) is None:
                await app(self._scope, self._receive, self._send_from_app)
            else:
                with disconnect_scope.cancelling(task_scope.cancel), task_scope:
                    await app(self._scope, self._receive, self._send_from_app)
                if disconnect_scope.abandoned:
                    await disconnect_scope.answer(self._send)
            outcome = None
        except BaseException as raised:  # noqa: ASYNC103 - a cancellation is raised again below
            # An exception group can hold both a cancellation and a failure of the app.
            to_reraise, failure = split_failure(raised)
            if failure and not _is_only_disconnect(failure):
                outcome = Outcome.FAILURE
                self._log_failure(failure)
            if to_reraise is not None:
                raise to_reraise from to_reraise.__cause__  # noqa: ASYNC104
        finally:
            state.active_requests.remove(self)
            if state.server.is_observed:
                outcome = outcome or self._outcome_on_return()
                self._observe(outcome, state.now() - began, state.routes.of(self._scope))
            if self._access is not None:
                outcome = outcome or self._outcome_on_return()
                self.log_access(CLIENT_CLOSED if outcome is _CANCELLED else 500)
        if self._disconnect is None or not self._progress.finished:
            await self._end_response()
            self.disconnect()
        self._note_answered()

    async def put(self, event: Event) -> None:
        """Queue *event* for the app, waiting while the buffer is full.

        A disconnect never waits. It also ends the wait of any other event, which is then dropped.
        """
        if event["type"].endswith(".disconnect"):
            self._end(event)
            return
        if self._refusal:
            return
        self.more_body = event.get("more_body", False)
        await self._changed.wait_until(lambda: self._disconnect or not self._buffer.full)
        if self._disconnect is None:
            self._buffer.put(event)
            self._changed.notify()

    async def wait_until_read(self) -> None:
        """Wait until the app has received all that was queued, or the request has ended."""
        await self._changed.wait_until(lambda: self._disconnect or not self._buffer)

    @property
    def is_event_stream(self) -> bool:
        """Whether it is sending server-sent events to a client that can ask for them again.

        The events that answer any method but GET are the result of work, which would be lost.
        """
        return self._has_events and self._scope["method"] == "GET"

    async def end_event_stream(self) -> None:
        """End the response, and give the app a disconnect. Cancel one that does not receive it."""
        if self._disconnect or self._is_cut_off or self._progress.finished:
            return
        assert self._task_scope is not None
        self._is_cut_off = True
        self._task_scope.relative_deadline = DISCONNECT_TIMEOUT
        await self._send({"type": "http.response.body"})
        self.disconnect()

    def disconnect(self) -> None:
        """End the request, because its response is over or its client has gone."""
        self._end({"type": self._scope["type"] + ".disconnect"})

    @abc.abstractmethod
    async def _send(self, event: Event) -> None:
        """Send a part of the response."""

    @abc.abstractmethod
    async def _end_response(self) -> None:
        """Clean up after an app that has returned. If it began no response, send a 500."""

    # A request on an asyncio loop overrides the next four methods, which alone use Trio.

    def _guard(self, app: AsgiApp) -> AsgiApp:
        return CommitGate(app).call

    async def _checkpoint(self) -> None:
        await trio.lowlevel.checkpoint()

    def _outcome_on_return(self) -> Outcome:
        if self._state.is_stopping() and trio.current_effective_deadline() == -math.inf:
            # The stop has cancelled the request, and the app has returned in spite of that.
            return Outcome.CANCELLED
        return self._outcome_of_response()

    def _observe(self, outcome: Outcome, seconds: float, route: str) -> None:
        self._state.server.observe(_REQUEST, outcome, seconds=seconds, route=route)

    async def _send_from_app(self, event: Event) -> None:
        """Act as the app's `send`."""
        if self._is_cut_off:
            # The app must not return while the server is still ending the response.
            await self._changed.wait_until(lambda: self._disconnect)
            await self._checkpoint()
            await self._check_send_after_end()
            return
        await self._send(event)
        self._has_events = self._progress.has_events

    def _refuse(self, status: int, reason: str) -> None:
        """Have `run` answer with *status*, and not call the app."""
        self._refusal = status
        self._state.log_refusal(status, reason)

    def _refuse_body(self) -> None:
        limit = self._state.settings.max_body_bytes
        self._refuse(413, f"its body is over max_body_bytes, which is {limit:,}")

    async def cut_off_upload(self) -> None:
        """Send a 413, unless the app has begun its response, and give the app a disconnect."""
        self._refuse_body()
        if self._task_scope is None:
            return  # `run` will send the refusal.
        self._is_cut_off = True
        if not self._progress.status:
            await refuse(self._scope, self._send, self._refusal)
        self.disconnect()

    def _log_failure(self, failure: BaseException) -> None:
        name = self._state.server.name
        add_bridge_hint(failure)
        logger.error("%s: a request failed", name, exc_info=failure)
        # An error status is left out, because Starlette sends one for an error and then raises it.
        if self._progress.finished and self._progress.status < 400:
            logger.warning(
                "%s: the app raised after its response was complete, so the client got status %d "
                "and does not know of the failure",
                name,
                self._progress.status,
            )

    def _note_answered(self) -> None:
        if not self._is_answered:
            self._is_answered = True
            if self._access is not None:
                self.log_access()
            self._requests.answered()

    def log_access(self, status: int = 0) -> None:
        """Log the request, once. *status* applies if the app has begun no response."""
        if self._access is not None:
            self._access.log(self._progress.status or status)
            self._access = None

    def _outcome_of_response(self) -> Outcome:
        if self._scope["type"] != "http":
            return Outcome.SUCCESS
        progress = self._progress
        abandoned = self._upload_abandoned or ABANDONED_KEY in self._scope
        if abandoned or self._is_cut_off or progress.status == CLIENT_CLOSED:
            return Outcome.CANCELLED
        if not progress.finished:
            return Outcome.CANCELLED if self._disconnect else Outcome.FAILURE
        return _SUCCESS if progress.status < 500 else Outcome.FAILURE

    def _end(self, disconnect: Event) -> None:
        """End the request. The protocol, the drain and `run` may all try, and the first counts."""
        if self._disconnect is not None:
            return
        self._disconnect = disconnect
        if not self._progress.finished:
            self._upload_abandoned = self.more_body
            if self._disconnect_scope is not None:
                self._disconnect_scope.client_left()
        elif self._access is not None:
            # The record does not wait for a background task.
            self.log_access()
        self._changed.notify()
        self._requests.ended(self, self.more_body)
        if self._on_end is not None:
            self._on_end()

    async def _receive(self) -> Event:
        """Act as the app's `receive`. Queued events come before the disconnect."""
        # Starlette's `is_disconnected` calls this inside a scope that is already cancelled. So
        # there must be no checkpoint when an event is ready, or it would never see the disconnect.
        await self._changed.wait_until(lambda: self._buffer or self._disconnect)
        if self._disconnect_scope is not None and self._disconnect_scope.abandoned:
            # The app has been cancelled. It must see that here, and not a disconnect event, which
            # it might turn into an error of its own.
            await self._checkpoint()
        # The tasks that this wakes run only after the event has been taken, below.
        self._changed.notify()
        if self._buffer:
            return self._buffer.take()
        if self._is_cut_off and self._task_scope is not None:
            # The app knows that the response is over, and may still have a background task to run.
            self._task_scope.relative_deadline = math.inf
        return dict(self._disconnect or {})

    async def _check_send_after_end(self) -> None:
        """Stop an app that has been cancelled, or that goes on sending to nobody."""
        if self._disconnect_scope is not None and self._disconnect_scope.abandoned:
            # An app that has caught its cancellation meets it again here, unless it is shielded.
            await self._checkpoint()
        if not self._requests.may_be_read:
            self._sends_after_disconnect += 1
            if self._sends_after_disconnect > MAX_SENDS_AFTER_DISCONNECT:
                raise ClientGone


async def _call_isolated(
    reporter: Reporter, app: AsgiApp, scope: Scope, receive: Receive, send: Send
) -> None:
    """Call *app* in an error tracker's scope of its own, and report its failure from within."""
    work = Work(details={"method": scope.get("method"), "path": scope["path"]})
    with reporter.isolating(work):
        try:
            await app(scope, receive, send)
        except BaseException as raised:
            failure = split_failure(raised)[1]
            if failure and not _is_only_disconnect(failure):
                add_bridge_hint(failure)
                reporter.report(failure, Work())
            raise


def _is_only_disconnect(failure: BaseException) -> bool:
    """Say whether every exception in *failure* means no more than that the client has gone."""
    return all(type(error).__name__ in DISCONNECT_ERROR_NAMES for error in flatten_group(failure))
