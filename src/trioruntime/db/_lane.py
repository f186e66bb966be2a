"""One transaction on an async driver, seen from Trio.

Each step is an asyncio task, and the steps take turns. A step that Trio has given up on goes on
until it ends, and the close waits its turn behind it, so the connection always gets back.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import trio
from sqlalchemy import Connection, Engine
from sqlalchemy.util import greenlet_spawn

from ..bridge._call import Call, Loop
from ._errors import CommitUnknown, TransactionError, translate, unavailable
from ._job import SELECT_ONE, close_quietly
from ._ticket import Ticket

T = TypeVar("T")

INTERRUPT_EVERY = 0.05


class Lane:
    """Steps are plain functions, which SQLAlchemy's greenlets let wait for the driver.

    Attributes:
        session: If there is an ORM session, the transaction ends through it.
        suspect: Whether a statement may have failed and been caught by the caller.
    """

    connection: Connection

    def __init__(
        self, name: str, engine: Engine, loop: Loop, ticket: Ticket, patience: float
    ) -> None:
        self.session: Any = None
        self.suspect = False
        self._name = name
        self._engine = engine
        self._loop = loop
        self._ticket = ticket
        self._patience = patience
        self._turn = asyncio.Lock()
        self._driver: Any = None
        self._unusable: str | None = None
        self._last: Call[None] | None = None

    async def connect(self) -> None:
        await self.step(self._connect)

    async def step(self, fn: Callable[[], T]) -> T:
        """Run *fn* in its turn. Cancelling it stops its statement, and dooms the transaction."""
        await self._check_usable()
        call = Call(self._loop, lambda: self._perform(fn))
        try:
            await call.ended.wait()
        except BaseException:
            self._unusable = "was rolled back, because one of its statements was cancelled"
            self._stop(call)
            raise
        return call.result()

    async def commit(self) -> None:
        """Commit and close. Once that has begun, a cancellation only limits the wait."""
        if self.session is not None:
            await self.step(self.session.flush)
        if self.suspect:  # This raises, where a COMMIT would silently roll back.
            await self.step(lambda: self.connection.execute(SELECT_ONE))
        await self._check_usable()
        call = self._finish(commit=True)
        try:
            await call.ended.wait()
        except trio.Cancelled:  # noqa: ASYNC103 - a commit outranks a cancellation
            with trio.move_on_after(self._patience, shield=True):
                await call.ended.wait()
        if not call.ended.is_set():
            raise CommitUnknown(f"{self._name} was cancelled in a commit that gave no answer")
        try:
            call.result()
        except asyncio.CancelledError:  # noqa: ASYNC103 - the loop's, and not the caller's
            raise CommitUnknown(f"{self._name} closed during a commit") from None  # noqa: ASYNC104

    async def roll_back(self) -> None:
        """Roll back and close, unless `commit` has closed. This is shielded."""
        if self._last is None:
            call = self._finish(commit=False)
            with trio.move_on_after(self._patience, shield=True):
                await call.ended.wait()

    async def _check_usable(self) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        if self._unusable:
            raise TransactionError(f"this transaction on {self._name} {self._unusable}")

    def _finish(self, *, commit: bool) -> Call[None]:
        self._unusable = "has ended"
        call = self._last = Call(self._loop, lambda: self._perform(lambda: self._end(commit)))
        call.on_end = self._ticket.give_back
        return call

    def _stop(self, call: Call[T]) -> None:
        # Cancelled, an aiosqlite call would run on, and cost what may be the only connection.
        if self._engine.dialect.driver == "aiosqlite":
            Call(self._loop, lambda: self._interrupt(call))
        else:
            call.cancel()

    # The rest runs on the asyncio loop.

    async def _perform(self, fn: Callable[[], T]) -> T:
        async with self._turn:
            try:
                return await greenlet_spawn(fn)
            except Exception as error:
                self.suspect = True
                if not hasattr(self, "connection") or self.connection.closed:
                    raise
                failure = translate(
                    self._name, error, lost=self.connection.invalidated, committing=False
                )
                raise failure from failure.__cause__

    async def _interrupt(self, call: Call[T]) -> None:
        while not call.ended.is_set():
            if self._driver is not None:
                with contextlib.suppress(Exception):
                    await self._driver.interrupt()
            await asyncio.sleep(INTERRUPT_EVERY)

    def _connect(self) -> None:
        try:
            self.connection = self._engine.connect()
        except Exception as error:
            raise unavailable(self._name, error) from error
        self._driver = self.connection.connection.driver_connection

    def _end(self, commit: bool) -> None:
        self._driver = None
        if not hasattr(self, "connection"):
            return
        try:
            if commit:
                (self.connection if self.session is None else self.session).commit()
        except Exception as error:
            failure = translate(
                self._name, error, lost=self.connection.invalidated, committing=True
            )
            raise failure from failure.__cause__
        finally:
            if self.session is not None:
                close_quietly(self._name, self.session.close)
            close_quietly(self._name, self.connection.close)
