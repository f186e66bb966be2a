"""Cancelling a request whose client has gone. The middleware runs under any server."""

from collections.abc import Callable
from contextvars import ContextVar

import anyio

from ..lowlevel import Validator
from ._asgi import (
    ABANDONED_KEY,
    CLIENT_CLOSED,
    AsgiApp,
    Event,
    Progress,
    Receive,
    ReceiveBuffer,
    ResponseProgress,
    Scope,
    Send,
    reply,
)

# This key is in the scope of a request that is being watched. If the middleware is applied twice,
# the inner one sees the key and does nothing.
WATCHER_KEY = "trioruntime.cancel_on_disconnect"


_current: "ContextVar[DisconnectScope | None]" = ContextVar("disconnect_scope", default=None)


class DisconnectScope:
    """Cancels a request if its client leaves before the response is complete.

    The server or the middleware calls the app inside `cancelling`, and notices the disconnect.

    Attributes:
        abandoned: Whether the client left early, so that the app was cancelled.
    """

    def __init__(self, scope: Scope, progress: Progress) -> None:
        self.abandoned = False
        self._cancel: Callable[[], object] | None = None
        self._scope = scope
        self._progress = progress
        self._has_exited = False

    def cancelling(self, cancel: Callable[[], object]) -> "DisconnectScope":
        """Return a context manager in which a disconnect, even an earlier one, calls *cancel*."""
        self._cancel = cancel
        if self.abandoned:
            cancel()
        return self

    def __enter__(self) -> None:
        self._scope[WATCHER_KEY] = True
        self._token = _current.set(self)

    def __exit__(self, *error: object) -> None:
        self._has_exited = True
        _current.reset(self._token)
        self._scope.pop(WATCHER_KEY, None)

    def client_left(self) -> None:
        # Servers also report a disconnect after a complete response, which must cancel nothing.
        if not (self._progress.finished or self._has_exited):
            self.abandoned = self._scope[ABANDONED_KEY] = True
            if self._cancel is not None:
                self._cancel()

    async def answer(self, send: Send) -> None:
        """Send a 499 for an app that was cancelled before it began its response.

        A half-closed client can read it, and outer middleware takes a missing one for an error.
        """
        if self.abandoned and not self._progress.status:
            await reply(send, CLIENT_CLOSED)


def client_disconnected() -> bool:
    """Say whether a disconnect has cancelled this request. It works in its tasks and threads.

    In cleanup code, false means that something else did, such as the shutdown.
    """
    current = _current.get()
    return current is not None and current.abandoned


class CancelOnDisconnect:
    """ASGI middleware that cancels a request, and its tasks, if the client leaves before the end.

    It goes around a whole app or a single route. Once the response is complete nothing is
    cancelled, so background tasks survive.
    """

    def __init__(self, asgi_app: AsgiApp) -> None:
        self.app = Validator("CancelOnDisconnect").function("asgi_app", asgi_app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or WATCHER_KEY in scope:
            await self.app(scope, receive, send)
        else:
            await DisconnectWatcher(scope, receive, send).run(self.app)


class DisconnectWatcher:
    """Runs the app for one request, and cancels it if the client leaves before the response ends.

    One task is the only reader of the server's `receive`, since polling it can miss a disconnect.
    The app receives what that task has buffered.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._progress = ResponseProgress(scope)
        self._disconnect_scope = DisconnectScope(scope, self._progress)
        self._scope = scope
        self._server_receive = receive
        self._server_send = send
        self._buffer = ReceiveBuffer()
        self._disconnected = False
        # This exists only once a task waits. `Notifier` is not used because it needs Trio.
        self._changed: anyio.Event | None = None

    async def run(self, app: AsgiApp) -> None:
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._watch)
            try:
                with self._disconnect_scope.cancelling(tasks.cancel_scope.cancel):
                    await app(self._scope, self._receive, self._send)
            except Exception as error:
                # This is raised outside the task group, which would wrap it in an exception group.
                failure = error
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure
        await self._disconnect_scope.answer(self._server_send)

    async def _receive(self) -> Event:
        """Act as the app's `receive`. Buffered events come before the disconnect."""
        while not (self._buffer or self._disconnected):
            await self._wait_for_change()
        if self._disconnect_scope.abandoned:
            # The app has been cancelled. It must see that here, and not a disconnect event, which
            # it might turn into an error of its own.
            await anyio.lowlevel.checkpoint()
        # The task that this wakes runs only after the event has been taken, below.
        self._notify()
        if self._buffer:
            return self._buffer.take()
        return {"type": "http.disconnect"}

    async def _send(self, event: Event) -> None:
        """Act as the app's `send`."""
        if self._disconnect_scope.abandoned:
            # An app that has caught its cancellation meets it again here, unless it is shielded.
            await anyio.lowlevel.checkpoint()
        event = self._progress.record(event)
        if self._progress.finished:
            # `_watch` may be waiting for room in the buffer, and must now read on regardless.
            self._notify()
        await self._server_send(event)

    async def _watch(self) -> None:
        """Buffer the request's events until the disconnect, and cancel the app if that is early."""
        discarding = False
        while True:
            event = await self._server_receive()
            if event["type"] == "http.disconnect":
                break
            while self._buffer.full and not self._progress.finished:
                await self._wait_for_change()
            # The app may have responded without reading the upload. A server can hang in the last
            # send unless the rest is read. All of it is dropped, so that the body has no gap.
            discarding = discarding or self._buffer.full
            if not discarding:
                self._buffer.put(event)
                self._notify()
        self._disconnected = True
        self._disconnect_scope.client_left()
        self._notify()

    async def _wait_for_change(self) -> None:
        if self._changed is None:
            self._changed = anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
