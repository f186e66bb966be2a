"""Cancelling a request whose client has gone. It needs only anyio, so it runs under any server."""

from contextvars import ContextVar

import anyio

from .._core.settings import Settings
from ._asgi import CLIENT_CLOSED, AsgiApp, Event, Progress, Receive, Scope, Send, Unread, reply

WATCHED = "trioruntime.cancel_on_disconnect"

_current_watch: "ContextVar[Watch | None]" = ContextVar("current_watch", default=None)


def client_disconnected() -> bool:
    """Say whether `CancelOnDisconnect` has cancelled this request, also in its tasks and threads.

    In cleanup code, false means that something else did, such as the shutdown.
    """
    watch = _current_watch.get()
    return watch is not None and watch.abandoned


class CancelOnDisconnect:
    """ASGI middleware that cancels a request, and its tasks, if the client leaves before the end.

    It goes around a whole app or a single route. Once the response is complete nothing is
    cancelled, so background tasks survive.
    """

    def __init__(self, asgi_app: AsgiApp) -> None:
        self.app = Settings("CancelOnDisconnect").function("asgi_app", asgi_app)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or WATCHED in scope:
            await self.app(scope, receive, send)
            return
        watch = scope[WATCHED] = Watch(scope, receive, send)
        token = _current_watch.set(watch)
        try:
            await watch.run(self.app, scope)
        finally:
            _current_watch.reset(token)
            scope.pop(WATCHED, None)
        if watch.abandoned and not watch.progress.status:
            await reply(send, CLIENT_CLOSED)  # Outer middleware takes no response for an error.


class Watch:
    """The only reader of one request's `receive`, since polling it can miss a disconnect."""

    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.abandoned = False
        self.progress = Progress(scope)
        self._receive = receive
        self._send = send
        self._unread = Unread()
        self._ended = False
        self._changed: anyio.Event | None = None

    async def run(self, app: AsgiApp, scope: Scope) -> None:
        failure = None
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._listen, tasks.cancel_scope)
            try:
                await app(scope, self.receive, self.send)
            except Exception as error:  # Raised below, so that it is not put in a group.
                failure = error
            tasks.cancel_scope.cancel()
        if failure is not None:
            raise failure

    async def receive(self) -> Event:
        while not (self._unread or self._ended):
            await self._wait()
        if self.abandoned:
            await anyio.lowlevel.checkpoint()
        self._notify()
        return self._unread.take() if self._unread else {"type": "http.disconnect"}

    async def send(self, event: Event) -> None:
        self.progress.note(event)
        if self.progress.finished:
            self._notify()
        await self._send(event)

    async def _listen(self, request: anyio.CancelScope) -> None:
        discarding = False
        while (event := await self._receive())["type"] != "http.disconnect":
            while self._unread.full and not self.progress.finished:
                await self._wait()
            # A server can hang in the last send unless the rest of an unwanted upload is read.
            discarding |= self._unread.full
            if not discarding:
                self._unread.put(event)
                self._notify()
        self._ended, self.abandoned = True, not self.progress.finished
        if self.abandoned:
            request.cancel()
        self._notify()

    async def _wait(self) -> None:
        self._changed = self._changed or anyio.Event()
        await self._changed.wait()

    def _notify(self) -> None:
        if self._changed is not None:
            self._changed.set()
            self._changed = None
