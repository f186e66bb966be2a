"""One transaction on an async driver, seen from Trio.

Each step is an asyncio task, and the steps take turns. A step that Trio has given up on goes on
until it ends, and the close waits its turn behind it, so the connection always gets back.
"""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import trio
from sqlalchemy import Engine
from sqlalchemy.util import greenlet_spawn

from .._core.errors import LifecycleError
from ..bridge._call import Call, Loop
from ._errors import TransactionError, unanswered_commit
from ._interrupts import INTERRUPT_EVERY, interrupt_async
from ._ticket import Ticket
from ._unit import Unit

T = TypeVar("T")


class Lane:
    """Steps are plain functions, which SQLAlchemy's greenlets let wait for the driver.

    Attributes:
        suspect: Whether a statement may have failed and been caught by the caller.
    """

    unit: Unit

    def __init__(
        self, name: str, engine: Engine, loop: Loop, ticket: Ticket, patience: float
    ) -> None:
        self.suspect = False
        self._name = name
        self._engine = engine
        self._loop = loop
        self._ticket = ticket
        self._patience = patience
        self._turn = asyncio.Lock()
        self._interrupting = asyncio.Lock()  # So that no late interrupt hits the next user.
        self._connected = False
        self._steps: set[Call[Any]] = set()
        self._refusal: tuple[type[Exception], str] | None = None
        self._last: Call[None] | None = None
        ticket.revoke = self._revoke

    async def connect(self) -> None:
        await self.step(self._connect)

    async def step(self, fn: Callable[[], T]) -> T:
        """Run *fn* in its turn. Cancelling it stops its statement, and dooms the transaction."""
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_usable()
        self._steps.add(call := Call(self._loop, lambda: self._perform(fn)))
        try:
            await call.ended.wait()
        except BaseException:
            self._refuse(TransactionError, "was rolled back, because a statement was cancelled")
            self._stop(call)
            raise
        finally:
            self._steps.remove(call)
        self._check_usable()
        return call.result()

    async def commit(self) -> None:
        """Commit and close. Once that has begun, a cancellation only limits the wait."""
        if self.unit.session is not None:
            await self.step(self.unit.session.flush)
        if self.suspect:
            await self.step(lambda: self.unit.verify(suspect=True))
        await trio.lowlevel.checkpoint_if_cancelled()
        self._check_usable()
        call = self._finish(commit=True)
        try:
            await call.ended.wait()
        except trio.Cancelled:  # noqa: ASYNC103 - a commit outranks a cancellation
            with trio.move_on_after(self._patience, shield=True):
                await call.ended.wait()
        if not call.ended.is_set() or call.was_cancelled:
            raise unanswered_commit(self._name)
        call.result()

    async def roll_back(self) -> None:
        """Roll back and close, unless that has begun. This is shielded."""
        if self._last is None:
            call = self._finish(commit=False)
            with trio.move_on_after(self._patience, shield=True):
                await call.ended.wait()

    def _revoke(self) -> None:
        if self._last is None:
            self._refuse(LifecycleError, "was rolled back, because the database closed")
            for call in self._steps:
                self._stop(call)
            self._finish(commit=False)

    def _refuse(self, kind: type[Exception], why: str) -> None:
        self._refusal = self._refusal or (kind, f"this transaction on {self._name} {why}")

    def _check_usable(self) -> None:
        if self._refusal:
            kind, text = self._refusal
            raise kind(text)

    def _finish(self, *, commit: bool) -> Call[None]:
        self._refuse(TransactionError, "has ended")
        call = self._last = Call(self._loop, lambda: self._end(commit))
        call.on_end = self._ticket.give_back
        return call

    def _stop(self, call: Call[T]) -> None:
        # Cancelled, an aiosqlite call would run on, and cost what may be the only connection.
        cancels = self._engine.dialect.driver != "aiosqlite"
        if cancels:
            call.cancel()  # The driver then interrupts the statement itself, but only once.
        Call(self._loop, lambda: self._interrupt(call, after=INTERRUPT_EVERY if cancels else 0))

    # The rest runs on the asyncio loop.

    def _connect(self) -> None:
        self.unit, self._connected = Unit(self._name, self._engine), True

    async def _perform(self, fn: Callable[[], T]) -> T:
        async with self._turn:
            try:
                return await greenlet_spawn(fn)
            except Exception as error:
                self.suspect = True
                if self._connected:
                    self.unit.fail(error)
                raise

    async def _interrupt(self, call: Call[T], after: float) -> None:
        await asyncio.sleep(after)
        while not call.ended.is_set():
            async with self._interrupting:
                if self._connected:
                    await interrupt_async(self._engine.dialect.driver, self.unit.driver)
            await asyncio.sleep(INTERRUPT_EVERY)

    async def _end(self, commit: bool) -> None:
        def end() -> None:
            with contextlib.closing(self.unit):
                if commit:
                    self.unit.commit()

        async with self._turn, self._interrupting:
            if self._connected:
                self._connected = False
                await greenlet_spawn(end)
