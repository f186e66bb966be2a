"""Cancelling a request whose client has gone. It needs only anyio, so it runs under any server."""

from contextvars import ContextVar
from typing import Protocol

import anyio

from ..lowlevel import Validator
from ._asgi import (
    ABANDONED_KEY,
    CLIENT_CLOSED,
    AsgiApp,
    Event,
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


class Watcher(Protocol):
    """Whatever cancels a request: a `DisconnectWatcher`, or the server itself."""

    abandoned: bool


current_watcher: ContextVar[Watcher | None] = ContextVar("current_watcher", default=None)


def client_disconnected() -> bool:
    """Say whether a disconnect has cancelled this request. It works in its tasks and threads.

    In cleanup code, false means that something else did, such as the shutdown.
    """
    watcher = current_watcher.get()
    return watcher is not None and watcher.abandoned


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
            return
        watcher = DisconnectWatcher(scope, receive, send)
        scope[WATCHER_KEY] = watcher
        token = current_watcher.set(watcher)
        try:
            await watcher.run(self.app)
        finally:
            current_watcher.reset(token)
            scope.pop(WATCHER_KEY, None)
        if watcher.abandoned and not watcher.progress.status:
            # No client will read this, but outer middleware treats a missing response as an error.
            await reply(send, CLIENT_CLOSED)


class DisconnectWatcher:
    """Runs the app for one request, and cancels it if the client leaves before the response ends.

    One task is the only reader of the server's `receive`, since polling it can miss a disconnect.
    The app receives what that task has buffered.

    Attributes:
        abandoned: Whether the client left early, so that the app was cancelled.
    """

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.abandoned = False
        self.progress = ResponseProgress(scope)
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
            tasks.start_soon(self._watch, tasks.cancel_scope)
            try:
                await app(self._scope, self._receive, self._send)
            except Exception as error:
                # This is raised outside the task group, which would wrap it in an exception group.
                failure = error
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def _receive(self) -> Event:
        """Act as the app's `receive`. Buffered events come before the disconnect."""
        while not (self._buffer or self._disconnected):
            await self._wait_for_change()
        if self.abandoned:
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
        if self.abandoned:
            # An app that has caught its cancellation meets it again here, unless it is shielded.
            await anyio.lowlevel.checkpoint()
        event = self.progress.record(event)
        if self.progress.finished:
            # `_watch` may be waiting for room in the buffer, and must now read on regardless.
            self._notify()
        await self._server_send(event)

    async def _watch(self, app_scope: anyio.CancelScope) -> None:
        """Buffer the request's events until the disconnect, and cancel the app if that is early."""
        discarding = False
        while True:
            event = await self._server_receive()
            if event["type"] == "http.disconnect":
                break
            while self._buffer.full and not self.progress.finished:
                await self._wait_for_change()
            if self._buffer.full:
                # The app has responded without reading the upload. A server can hang in the last
                # send unless the rest is read. All of it is dropped, so that the body has no gap.
                discarding = True
            if not discarding:
                self._buffer.put(event)
                self._notify()
        self._disconnected = True
        # Servers also report a disconnect after a complete response, which must cancel nothing.
        self.abandoned = not self.progress.finished
        if self.abandoned:
            self._scope[ABANDONED_KEY] = True
            app_scope.cancel()
        self._notify()

    async def _wait_for_change(self) -> None:
        if self._changed is None:
            self._changed = anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
