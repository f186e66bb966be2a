"""An ASGI app's lifespan, as a context manager."""

import logging
import traceback
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from .. import ConfigError
from .._core.errors import needs_bridge
from ..lowlevel import describe_error, flatten_group, get_logger
from ._asgi import AsgiApp, Event

logger = get_logger("trioruntime")


@asynccontextmanager
async def lifespan(app: AsgiApp) -> AsyncIterator[dict[str, Any]]:
    """Start *app*, yield its state, and shut it down. Whatever fails in it is raised."""
    protocol = LifespanProtocol(app)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(protocol.run_app, name="lifespan")
        await protocol.run_phase("startup")
        yield protocol.state
        await protocol.run_phase("shutdown")
        # The app has confirmed its shutdown, but it need not have returned.
        nursery.cancel_scope.cancel()


class LifespanProtocol:
    """The server's side of ASGI's lifespan protocol. `run_app` needs a task of its own."""

    def __init__(self, app: AsgiApp) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        # There is room for both events, startup and shutdown, so sending never has to wait.
        self._send_channel, self._receive_channel = trio.open_memory_channel[Event](2)
        self._phase_done = trio.Event()
        self._has_received = False
        self._last_reply: Event | None = None
        self._app_ended = False
        self._app_scope = trio.CancelScope()

    async def run_app(self) -> None:
        """Call the app with a lifespan scope. Raise if its lifespan fails, or it cannot work."""
        versions = {"version": "3.0", "spec_version": "2.0"}
        scope = {"type": "lifespan", "asgi": versions, "state": self.state}
        try:
            with self._app_scope:
                await self._app(scope, self._receive, self._send)
        except Exception as error:
            if self._has_received or self._last_reply is not None:
                raise
            reason = describe_error(error)
            if any(map(_fails_every_call, flatten_group(error))):
                raise ConfigError(
                    f"asgi_app cannot be called ({reason}); give an ASGI app, not its factory or "
                    "a WSGI app, and check the options of its middleware"
                ) from error
            # By ASGI's rules, an app that refuses the scope is saying that it has no lifespan.
            # An app that called asyncio did mean to start something, so that deserves a warning.
            level = logging.WARNING if needs_bridge(flatten_group(error)[0]) else logging.INFO
            logger.log(
                level, "The ASGI app is served without a lifespan, since it raised %s", reason
            )
        reply = self._last_reply
        if reply is not None and reply["type"].endswith(".failed"):
            # The message may be a whole traceback, whose last line names the error.
            reason = reply.get("message", "").strip().rpartition("\n")[2]
            as_error = RuntimeError(reason.removeprefix("RuntimeError: "))
            if needs_bridge(as_error):
                reason = describe_error(as_error)
            raise RuntimeError(f"the ASGI app sent {reply['type']}: {reason}")
        # No reply can come now, so neither this phase nor a later one may wait for one.
        self._app_ended = True
        self._phase_done.set()

    async def run_phase(self, phase: str) -> None:
        """Send the app "startup" or "shutdown", and wait until it confirms that or ends.

        If the phase fails, this does not return: `run_app` raises, and their nursery cancels it.
        """
        if not self._app_ended:
            self._phase_done = trio.Event()
            self._send_channel.send_nowait({"type": f"lifespan.{phase}"})
            await self._phase_done.wait()

    async def _receive(self) -> Event:
        event = await self._receive_channel.receive()
        self._has_received = True
        return event

    async def _send(self, event: Event) -> None:
        self._last_reply = event
        if event["type"].endswith(".failed"):
            # The app is cancelled at its next checkpoint. An app that raises before then, as
            # Starlette does, gets its own exception reported, which says more than the message.
            self._app_scope.cancel()
        else:
            self._phase_done.set()


def _fails_every_call(error: BaseException) -> bool:
    """Say whether *error* shows a broken app, as opposed to one that refuses a lifespan scope."""
    # Starlette and FastAPI make their middleware in the first call, before they look at the scope.
    frames = traceback.walk_tb(error.__traceback__)
    if any(frame.f_code.co_name == "build_middleware_stack" for frame, _ in frames):
        return True
    # Python raises this for a call with the wrong arguments, or whose result cannot be awaited.
    return isinstance(error, TypeError) and "lifespan" not in str(error).lower()
