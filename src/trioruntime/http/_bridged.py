"""Runs an ASGI app on a bridge's asyncio loop, for a request that Trio reads and writes."""

import asyncio

from ..bridge import AsyncioBridge
from ..lowlevel import Validator
from ._asgi import AsgiApp, Event, Receive, Scope, Send


def on_bridge(validator: Validator, bridge: AsyncioBridge, app: AsgiApp | None) -> AsgiApp:
    """Return a Trio app that calls *app* in an asyncio task, and cancels that when cancelled."""
    validator.instance("bridge", bridge, AsyncioBridge)
    if app is None:
        validator.refuse("bridge", "None for a server that has no ASGI app", bridge)

    async def call_app(scope: Scope, receive: Receive, send: Send) -> None:
        receiver = AsyncioReceiver(bridge, receive)
        try:
            await app(scope, receiver.receive, lambda event: bridge.call_trio(send, event))
        finally:
            receiver.close()

    return bridge.wrap(call_app)


class AsyncioReceiver:
    """Gives asyncio code the events of a Trio `receive`.

    The call into Trio is a task that outlives a cancelled caller. So no event is lost, and a caller
    that does not wait, such as Starlette's `is_disconnected`, finds the event on a later call.
    """

    def __init__(self, bridge: AsyncioBridge, receive: Receive) -> None:
        self._bridge = bridge
        self._receive = receive
        self._next: asyncio.Task[Event] | None = None
        self._disconnect: Event | None = None

    async def receive(self) -> Event:
        while self._disconnect is None:
            if self._next is None:
                self._next = asyncio.create_task(self._bridge.call_trio(self._receive))
            if self._next.done():
                done, self._next = self._next, None
                event = done.result()
                if not event["type"].endswith(".disconnect"):
                    return event
                self._disconnect = event
            else:
                # Unlike a plain `await`, this does not cancel the task when it is cancelled.
                await asyncio.wait([self._next])
        return dict(self._disconnect)

    def close(self) -> None:
        if self._next is not None and not self._next.cancel():
            self._next.exception()  # asyncio would otherwise log an error that nobody asked for.
