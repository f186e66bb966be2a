"""One transaction on an async driver, as Trio code sees it.

Each use of the connection is a step of one `StepQueue`. A step goes on until it ends even if its
Trio caller was cancelled. The close queues behind it, so the connection always returns to the pool,
and never while it is in use.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import trio
from sqlalchemy import Engine, orm

from .. import LifecycleError
from .._core.unawaited import raise_if_await_forgotten
from ..bridge._task import AsyncioTask, LoopHandle
from ._deadlines import cleanup_shield
from ._drivers import (
    INTERRUPT_INTERVAL,
    can_cancel_task,
    interrupt_async,
    is_inside_greenlet,
    wait_in_greenlet,
)
from ._errors import TransactionError, unanswered_commit_error
from ._permit import ConnectionPermit
from ._steps import Step, StepQueue
from ._transaction import TransactionCore

T = TypeVar("T")

ENDED_EARLY = (
    "committed with the response, ahead of the background tasks; open a new one in the task, and "
    "make the route's own writes before it returns"
)


class AsyncTransaction:
    """Runs the steps of one transaction on *loop*, and releases *permit* when it has closed.

    Args:
        cancel_timeout: How long a cancelled caller waits for the rollback, or for the commit.

    Attributes:
        core: The connection and its transaction. It exists once `connect` has returned.
    """

    core: TransactionCore

    def __init__(
        self,
        database_name: str,
        engine: Engine,
        loop: LoopHandle,
        permit: ConnectionPermit,
        cancel_timeout: float,
    ) -> None:
        self._database_name = database_name
        self._engine = engine
        self._loop = loop
        self._permit = permit
        self._cancel_timeout = cancel_timeout
        self._steps = StepQueue(loop, self._close, self._on_closed)
        # This says that a statement may have failed, and that the caller may have caught the
        # error. Both Trio's thread and the asyncio loop set it, and nothing clears it.
        self._needs_verify = False

        # This counts the calls of `run_user_step` that have not returned. Trio's thread sets it.
        self._user_steps = 0

        # Only Trio's thread uses the next five fields.
        # These are the steps for which a caller is still waiting.
        self._awaited_steps: set[Step[Any]] = set()
        # Once this is set, every further step raises an error of this type and text.
        self._unusable_error: tuple[type[Exception], str] | None = None
        # The commit, the rollback and the database's close race to end the transaction. The first
        # sets this with no checkpoint after its test, so there is exactly one last step.
        self._is_ending = False

        # `commit_early` makes this, and sets it as it returns or raises.
        self._early_commit_ended: trio.Event | None = None
        # Once that has committed, these are the objects that its session held.
        self._committed_objects: list[object] | None = None

        # Only the asyncio loop uses the next three fields.
        self._connected = False
        self._may_interrupt = False
        # Each interrupt holds this, and the ending waits for it. Otherwise an interrupt that is on
        # its way could stop the commit, or a statement of the connection's next user.
        self._interrupt_lock = asyncio.Lock()

        permit.on_revoke(self._revoke)

    async def connect(self, begin: Callable[[], TransactionCore]) -> None:
        def begin_on_loop() -> None:
            self.core = begin()
            self._connected = self._may_interrupt = True

        # A connection from the pool needs no wait, and the rest of the transaction yields to Trio.
        await self.run_step(begin_on_loop, always_yield=False)

    async def run_step(self, fn: Callable[[], T], *, always_yield: bool = True) -> T:
        """Call *fn*, which uses SQLAlchemy's blocking API, once the earlier steps have ended.

        Cancelling this stops the statement, and the transaction can then only roll back.
        """
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_usable()
        step = self._steps.add(partial(self._call_translating, fn))
        self._awaited_steps.add(step)
        try:
            if always_yield or not step.ended.is_set():
                await step.ended.wait()
        except BaseException:
            # Nobody will know whether the statement took effect, so nothing may be committed.
            self._mark_unusable(
                TransactionError, "was rolled back, because a statement was cancelled"
            )
            self._stop_step(step)
            raise
        finally:
            self._awaited_steps.remove(step)
        # The database may have closed during the step, or another task's step may have been
        # cancelled. That is then the error to raise, whatever this step's own result is.
        self.check_usable()
        return step.result()

    async def run_user_step(self, fn: Callable[[], T]) -> T:
        """Like `run_step`, for the user's own code, which may catch failures and use savepoints."""
        self._needs_verify = True
        self._user_steps += 1
        try:
            return await self.run_step(fn)
        finally:
            self._user_steps -= 1

    def core_for_staging(self) -> TransactionCore:
        """Return `core`, for a caller that stages something without waiting for its turn."""
        self.check_usable()
        # The other task's function may be inside a savepoint, whose rollback would drop the item.
        if self._user_steps and not is_inside_greenlet():
            raise TransactionError(
                f"another task is in run_sync of this transaction on {self._database_name}; "
                "wait for it to return"
            )
        return self.core

    async def commit(self) -> None:
        """Commit and close. Once the commit has begun, a cancellation only limits the wait."""
        if (ended := self._early_commit_ended) is not None and not ended.is_set():
            await ended.wait()
        if self._committed_objects is None:
            await self._commit("has ended")
        elif any(orm.attributes.instance_state(each).modified for each in self._committed_objects):
            raise TransactionError(
                f"a change to an object was not saved: its transaction on {self._database_name} "
                f"{ENDED_EARLY}"
            )

    async def commit_early(self) -> None:
        """Commit and close, perhaps in another task, while the user's block has yet to end.

        The block gets no second transaction. That would lack the first one's locks and local
        settings, and PostgreSQL cannot say whether there were any.
        """
        self._early_commit_ended = trio.Event()
        try:
            raise_if_await_forgotten()
            objects = list(self.core.session or ())
            await self._commit(ENDED_EARLY)
            self._committed_objects = objects
        except Exception:
            self._mark_unusable(TransactionError, "has ended, because its commit failed")
            raise
        finally:
            self._early_commit_ended.set()

    async def _commit(self, reason_to_refuse_steps: str) -> None:
        await self._prepare_commit()
        # This is the last point at which a cancellation causes a rollback.
        await trio.lowlevel.checkpoint_if_cancelled()
        self.check_usable()
        self._mark_unusable(TransactionError, reason_to_refuse_steps)
        ending = self._start_ending(commit=True)
        try:
            await ending.ended.wait()
        except trio.Cancelled:  # noqa: ASYNC103 - the next checkpoint raises it again
            # Raising `Cancelled` would tell the caller that nothing was saved, which may be false.
            # The commit's own outcome is reported instead. That is worth the wait even after the
            # deadline of the caller's hook, since it decides whether a message is handled twice.
            with trio.move_on_after(self._cancel_timeout, shield=True):
                await ending.ended.wait()
        if not (ending.ended.is_set() and ending.has_outcome):
            raise unanswered_commit_error(self._database_name)
        ending.result()
        self.core.after_commit()

    async def check_constraints(self) -> None:
        await self.run_step(self.core.check_constraints)

    async def roll_back(self) -> None:
        """Roll back and close, unless the transaction is already ending. This is shielded."""
        if not self._is_ending:
            ending = self._start_ending(commit=False)
            with cleanup_shield(self._cancel_timeout):
                await ending.ended.wait()

    async def _prepare_commit(self) -> None:
        if (session := self.core.session) is not None:
            # A listener is the user's code, and may catch the failure of a statement.
            run = self.run_user_step if session.dispatch.before_commit else self.run_step
            await run(self.core.prepare_session)
        if self._needs_verify:
            await self.run_step(lambda: self.core.verify(always_query=True))
        self.core.end_staging()
        if self.core.hooks:
            await self.run_step(self.core.before_commit)

    def _revoke(self) -> None:
        """Start the rollback, because the database is closing."""
        if not self._is_ending:
            self._mark_unusable(LifecycleError, "was rolled back, because the database closed")
            for step in self._awaited_steps:
                self._stop_step(step)
            self._start_ending(commit=False)

    def _mark_unusable(self, error_type: type[Exception], reason: str) -> None:
        # The first reason is kept, because the later ones follow from it.
        if self._unusable_error is None:
            text = f"this transaction on {self._database_name} {reason}"
            self._unusable_error = (error_type, text)

    def check_usable(self) -> None:
        if self._unusable_error is not None:
            error_type, text = self._unusable_error
            raise error_type(text)

    def _start_ending(self, *, commit: bool) -> Step[None]:
        """Queue the commit, if there is one, and then the close, which rolls back the rest."""
        self._mark_unusable(TransactionError, "has ended")
        self._is_ending = True
        return self._steps.add(partial(self._end_on_loop, commit), is_last=True)

    def _on_closed(self) -> None:
        if not self._is_ending:
            self._mark_unusable(LifecycleError, "was rolled back, because its loop cancelled it")
            self._is_ending = True
        self._permit.release()

    def _stop_step(self, step: Step[T]) -> None:
        """Start to stop the statement that *step* is running. This does not wait."""
        if can_cancel_task(self._engine):
            # The driver now interrupts the statement itself, but only once, which may be too
            # early. Further interrupts follow if the step has not ended after a short time.
            self._steps.cancel(step)
            delay = INTERRUPT_INTERVAL
        else:
            delay = 0
        AsyncioTask(self._loop, lambda: self._interrupt_until_ended(step, delay))

    # The methods below run on the asyncio loop.

    def _call_translating(self, fn: Callable[[], T]) -> T:
        try:
            return fn()
        except Exception as error:
            self._needs_verify = True
            # A failure to connect has been translated already, and there is no `core` yet.
            # Translating may use the connection, so it is done inside the step.
            if self._connected:
                self.core.raise_translated(error)
            raise

    async def _interrupt_until_ended(self, step: Step[T], delay: float) -> None:
        await asyncio.sleep(delay)
        while not step.ended.is_set():
            async with self._interrupt_lock:
                # `ended` is set on Trio's thread, a little after the step ends. By then the close
                # may have run, and the connection may belong to another transaction.
                if self._may_interrupt:
                    await interrupt_async(self._engine.dialect.driver, self.core.driver_connection)
            await asyncio.sleep(INTERRUPT_INTERVAL)

    def _end_on_loop(self, commit: bool) -> None:
        self._end_interrupts()
        if commit:
            self.core.commit()

    def _close(self) -> None:
        if self._connected:
            try:
                self._end_interrupts()
            finally:
                self.core.close()

    def _end_interrupts(self) -> None:
        self._may_interrupt = False
        if self._interrupt_lock.locked():
            wait_in_greenlet(self._interrupt_lock.acquire())
            self._interrupt_lock.release()
