"""Keeps a successful response from its client until the request's transactions have committed.

FastAPI ends a `yield` dependency after the response, and so does a middleware that wraps the app in
a transaction. The response is therefore held until the transaction's block has ended. Of a stream
only the end is held, so a failed commit leaves the client with a response that is cut short.

Starlette runs background tasks between the response and the end of the block. The client must not
wait for those, so their request's transaction is committed and closed early.
"""

import inspect
from collections.abc import Iterator
from types import FrameType

import trio
from trio.lowlevel import Task, current_task

from .. import ServiceError
from .._core.transactions import OpenTransaction, transaction_watcher
from ._asgi import AsgiApp, Event, Receive, ResponseProgress, Scope, Send, reply


class CommitGate:
    """Calls *app* for one HTTP request. It is the `TransactionWatcher` of that request."""

    _scope: Scope
    _send_to_client: Send

    # Only a request with a transaction reads these, so the others need not set them.
    _start: Event | None = None
    _has_released_start = False
    _is_releasing = False
    # After a rollback, only the app's return shows that it has handled the failure.
    _waits_for_return = False
    _commit_error: Exception | None = None
    _is_refused = False

    def __init__(self, app: AsgiApp) -> None:
        self._app = app
        self._task = current_task()
        # The transactions that the response depends on, each with the task that opened it.
        self._open: dict[OpenTransaction, Task] = {}
        self._held: list[Event] = []
        self._has_begun = False
        # This is None unless the response waits for a commit.
        self._progress: ResponseProgress | None = None
        # The task in which a commit failed before the response began.
        self._failed_task: Task | None = None

    async def call(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send_to_client = scope, send
        transaction_watcher.set(self)
        try:
            await self._app(scope, receive, self._send)
        except Exception:
            if self._held:
                await self._refuse()  # noqa: ASYNC120 - a cancelled request needs no reply
            raise
        finally:
            # The task's context refers to this object, which refers to the task.
            transaction_watcher.set(None)
        if self._held:
            await (self._refuse() if self._is_refused else self._release())

    def transaction_began(self, transaction: OpenTransaction) -> None:
        # A task that the app starts in a nursery of its own has the request's context too.
        if not self._has_begun and _is_within(current_task(), self._task):
            self._open[transaction] = current_task()

    def transaction_failed(self, transaction: OpenTransaction, in_commit: Exception | None) -> None:
        if (task := self._open.pop(transaction, None)) is None:
            return
        if in_commit is not None:
            self._commit_error, self._failed_task = in_commit, task
        if self._progress is not None:
            self._waits_for_return = True
            # Once the response is complete, the app has no way left to tell the client.
            self._is_refused |= in_commit is not None and self._progress.finished

    async def transaction_committed(self, transaction: OpenTransaction) -> None:
        if self._open.pop(transaction, None) is not None and self._is_settled:
            await self._release()

    @property
    def _is_settled(self) -> bool:
        return not (self._open or self._waits_for_return)

    async def _send(self, event: Event) -> None:
        if not self._has_begun and event["type"] == "http.response.start":
            self._has_begun = True
            if (self._open or self._failed_task) and event["status"] < 400:
                self._progress = ResponseProgress(self._scope)
                self._waits_for_return = self._may_have_missed_failure()
        if self._progress is None:
            await self._send_to_client(event)
        elif not self._is_refused:
            await self._send_gated(event, self._progress)

    async def _send_gated(self, event: Event, progress: ResponseProgress) -> None:
        if progress.finished and event.get("more_body"):
            # The client expects no more of the body, and holding this would have no bound.
            await trio.lowlevel.checkpoint()
            return
        self._held.append(event := progress.record(event))
        is_start = event["type"] == "http.response.start"
        is_sized = is_start and any(key.lower() == b"content-length" for key, _ in event["headers"])
        if is_start:
            self._start = event
        try:
            is_last = progress.finished and not (is_start or event.get("more_body"))
            if is_start or is_last:
                await self._commit_ahead_of_background(is_last=is_last)
            if not (is_sized or progress.finished or self._has_released_start):
                for transaction in self._paused_transactions(at_start=is_start):
                    await transaction.check_constraints()
        except Exception as error:
            self._commit_error = error
            self._is_refused = self._waits_for_return = True
            raise
        if self._is_settled or not (is_sized or progress.finished):
            await self._release()

    async def _commit_ahead_of_background(self, *, is_last: bool) -> None:
        """Commit each transaction whose block has a response that is made, and tasks after it."""
        for transaction, task in list(self._open.items()):
            # Each `BaseHTTPMiddleware` has a response of its own, and runs the rest in a child.
            if transaction in self._open and any(
                _has_background(response) and (is_last or _has_whole_body(response))
                for response in map(_response_sent_by, _tasks_within(task))
            ):
                await transaction.commit_early()
                self._open.pop(transaction, None)

    def _paused_transactions(self, *, at_start: bool) -> Iterator[OpenTransaction]:
        """Yield each transaction whose block waits for this send."""
        for transaction, task in list(self._open.items()):
            # `BaseHTTPMiddleware` runs the route in another task, which waits to send the body.
            waits = at_start and _has_whole_body(_response_sent_by(task))
            if transaction in self._open and (waits or _is_within(current_task(), task)):
                yield transaction

    def _may_have_missed_failure(self) -> bool:
        """Say whether a middleware may be sending a response that was made before a failure."""
        task = self._failed_task
        if task is None or _is_within(current_task(), task) or _response_sent_by(task):
            return False
        return not _has_background(_response_sent_by(current_task()))

    async def _release(self) -> None:
        # The route's task and a middleware's task may both get here, and one sends for both.
        if self._is_releasing:
            return
        self._is_releasing = True
        try:
            while self._held:
                self._has_released_start = True
                await self._send_to_client(self._held.pop(0))
        finally:
            self._is_releasing = False

    async def _refuse(self) -> None:
        """Send an error in place of the held response, unless the client has its status already."""
        self._held.clear()
        if self._has_released_start or self._start is None:
            return
        # Without these, a browser would hide the error from the page.
        headers = self._start["headers"]
        cors = [each for each in headers if each[0].lower().startswith(b"access-control-")]

        async def send(event: Event) -> None:
            if "headers" in event:
                event["headers"] += cors
            await self._send_to_client(event)

        error = self._commit_error
        if isinstance(error, ServiceError):
            content = {"error": error.code, "message": error.public_message, "status": error.status}
            await reply(send, error.status, content)
        else:
            await reply(send, 500)


def _is_within(task: Task | None, ancestor: Task) -> bool:
    while task is not None and task is not ancestor:
        task = task.parent_nursery.parent_task if task.parent_nursery else None
    return task is ancestor


def _tasks_within(task: Task) -> Iterator[Task]:
    yield task
    for nursery in task.child_nurseries:
        for child in nursery.child_tasks:
            yield from _tasks_within(child)


def _response_sent_by(task: Task) -> object:
    """Return the Starlette response that *task* is sending, or `None`.

    ASGI does not say whether background tasks will follow a response, so this reads the stack.
    """
    response = None
    for frame in _frames_of(task):
        if frame.f_globals.get("__name__") == "starlette.background":
            return None
        if frame.f_code.co_name == "__call__":
            owner = frame.f_locals.get("self")
            if hasattr(owner, "background") and hasattr(owner, "status_code"):
                response = owner
    return response


def _frames_of(task: Task) -> list[FrameType]:
    """Return the frames of *task*, outermost first."""
    if task is not current_task():
        return [frame for frame, _ in task.iter_await_frames()]
    frames, frame = [], inspect.currentframe()
    while frame := frame and frame.f_back:
        frames.append(frame)
    return frames[::-1]


def _has_whole_body(response: object) -> bool:
    return hasattr(response, "body") and not hasattr(response, "body_iterator")


def _has_background(response: object) -> bool:
    background = getattr(response, "background", None)
    return bool(getattr(background, "tasks", background))
