"""An ASGI app's lifespan, as a context manager."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import trio

from .._core.errors import describe
from .._core.logs import logger
from ._asgi import AsgiApp, Event


@asynccontextmanager
async def lifespan(app: AsgiApp) -> AsyncIterator[dict[str, Any]]:
    """Start *app*, yield its state, and shut it down. Whatever fails in it is raised."""
    run = Lifespan(app)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(run.host, name="lifespan")
        await run.ask("startup")
        yield run.state
        await run.ask("shutdown")
        nursery.cancel_scope.cancel()


class Lifespan:
    def __init__(self, app: AsgiApp) -> None:
        self.state: dict[str, Any] = {}
        self._app = app
        self._to_app, self._from_server = trio.open_memory_channel[Event](2)
        self._answered = trio.Event()
        self._answer: Event | None = None
        self._ended = False
        self._scope = trio.CancelScope()

    async def host(self) -> None:
        scope = {"type": "lifespan", "asgi": {"version": "3.0"}, "state": self.state}
        try:
            with self._scope:
                await self._app(scope, self._from_server.receive, self._send)
        except Exception as error:
            if self._answer is not None:
                raise
            # By ASGI's rules, this is how an app says that it has no lifespan.
            why = describe(error)
            logger.info("The ASGI app is served without a lifespan, since it raised %s", why)
        if self._answer is not None and self._answer["type"].endswith(".failed"):
            why = self._answer.get("message", "").strip().rpartition("\n")[2]
            raise RuntimeError(f"the ASGI app sent {self._answer['type']}: {why}")
        self._ended = True
        self._answered.set()

    async def ask(self, phase: str) -> None:
        if not self._ended:
            self._answered = trio.Event()
            self._to_app.send_nowait({"type": f"lifespan.{phase}"})
            await self._answered.wait()

    async def _send(self, event: Event) -> None:
        self._answer = event
        if event["type"].endswith(".failed"):
            self._scope.cancel()  # An app that raises next, as Starlette does, gives the cause.
        else:
            self._answered.set()
