"""Keeps publishers open in a daemon thread's run of Trio, for a program that has no App."""

import copy
import os
import threading
import time
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

import trio
from trio.lowlevel import TrioToken

from .._core.portal import PortalCall
from .._core.threads import call_in_trio
from ..aws import AwsError
from ..aws._errors import Code
from ..aws._override import EndpointOverride, current_override, override_for_thread
from .outgoing import Outgoing
from .publisher import BasePublisher
from .send_results import Results

T = TypeVar("T")
MakePublisher = Callable[[], BasePublisher]

# The most seconds for which a fork waits for publishers that are opening.
FORK_WAIT = 5


class OpenPublisher:
    """Holds *publisher* open in the Trio run of *token*, from now until `close`.

    Attributes:
        opening_ended: Is set once it has opened or failed to.
        error: Why it is not open, if it has failed.
        ended: Is done once it has closed or failed.
    """

    def __init__(
        self, publisher: BasePublisher, token: TrioToken, override: EndpointOverride | None
    ) -> None:
        self.opening_ended = threading.Event()
        self.error: Exception | None = None
        self._publisher = publisher
        self._token = token
        self._scope = trio.CancelScope()
        self._opening_ended = trio.Event()
        self.ended = self._call(partial(self._hold_open, override)).start()

    def publish(self, messages: list[Outgoing], event_ids: list[str], deadline: float) -> Results:
        """Encode *messages* in this thread, and send them by *deadline*, by `time.monotonic`."""
        if not self.opening_ended.is_set():
            self._call(partial(self._wait_for_opening, deadline)).wait_in_thread()
        if self.error is not None:
            # Several threads may have waited for one opening, and each needs its own traceback.
            raise copy.copy(self.error)
        destination = self._publisher._destination
        checked = list(destination.encode_each(messages, event_ids))
        seconds = max(0, deadline - time.monotonic())
        return self._call(partial(destination.publish_within, seconds, checked)).wait_in_thread()

    def close(self) -> None:
        """Begin to close, and give up any message whose send has timed out. This never blocks."""
        call_in_trio(self._token, self._scope.cancel)

    def _call(self, fn: Callable[[], Awaitable[T]]) -> PortalCall[T]:
        return PortalCall(self._token, fn, f"{self._publisher.name} cannot send, as Trio has ended")

    async def _hold_open(self, override: EndpointOverride | None) -> None:
        current_override.set(override)
        try:
            with self._scope:
                async with self._publisher.open():
                    self._end_opening()
                    await trio.sleep_forever()
        except Exception as error:
            self.error = error
        finally:
            self._end_opening()

    def _end_opening(self) -> None:
        self.opening_ended.set()
        self._opening_ended.set()

    async def _wait_for_opening(self, deadline: float) -> None:
        with trio.move_on_after(max(0, deadline - time.monotonic())):
            await self._opening_ended.wait()
            return
        text = f"{self._publisher.name}: AWS did not answer within the timeout; nothing was sent"
        raise AwsError(text, code=Code.TIMEOUT, retryable=True)


class Background:
    """The thread of one process, and the publishers that are open in it. A fork starts afresh."""

    def __init__(self) -> None:
        # A child must never finalize its parent's tasks, whose sockets and poller the two share.
        self._keep_alive: list[trio.lowlevel.Task | None] = []
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._before_fork,
                after_in_parent=lambda: self._lock.release(),
                after_in_child=self._reset,
            )

    @contextmanager
    def using(self, make: MakePublisher) -> Iterator[OpenPublisher]:
        """Yield the publisher that *make* stands for. One that has failed to open is replaced."""
        override = override_for_thread()
        if override is None or override.transport is None:
            with self._lock:
                by_override = self._open.setdefault(make, {})
                publisher = by_override.get(override)
                if publisher is None or publisher.error is not None:
                    publisher = OpenPublisher(make(), self._own_token(), override)
                    by_override[override] = publisher
            yield publisher
            return
        # A `LocalAws` in this process is not thread-safe, so the send joins the run that uses it,
        # if there is one. That run is a test's, and must be left with no task of ours.
        token = _token_of_caller() or override.trio_token()
        with self._lock:
            publisher = OpenPublisher(make(), token or self._own_token(), override)
        try:
            yield publisher
        finally:
            publisher.close()
            publisher.ended.exception()

    def forget(self, make: MakePublisher) -> None:
        """Close what *make* stands for. The garbage collector calls this, so it takes no lock."""
        for publisher in self._open.pop(make, {}).values():
            publisher.close()

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._token: TrioToken | None = None
        self._open: dict[MakePublisher, dict[EndpointOverride | None, OpenPublisher]] = {}

    def _before_fork(self) -> None:
        """Let the openings end. They import modules, whose locks a child could never take."""
        self._lock.acquire()
        deadline = time.monotonic() + FORK_WAIT
        for by_override in list(self._open.values()):
            for publisher in by_override.values():
                publisher.opening_ended.wait(max(0, deadline - time.monotonic()))

    def _own_token(self) -> TrioToken:
        if self._token is None:
            started = Future[TrioToken]()
            name = "trioruntime publishers"
            threading.Thread(target=self._run, args=[started], name=name, daemon=True).start()
            self._token = started.result()
        return self._token

    def _run(self, started: Future[TrioToken]) -> None:
        async def idle() -> None:
            self._keep_alive.append(trio.lowlevel.current_root_task())
            started.set_result(trio.lowlevel.current_trio_token())
            await trio.sleep_forever()

        try:
            trio.run(idle)
        except Exception as error:
            # Trio cannot start if the process has run out of file descriptors.
            started.set_exception(error)


def _token_of_caller() -> TrioToken | None:
    """Return the token of the Trio run that has started this thread, if one has."""
    with suppress(RuntimeError):
        return trio.from_thread.run_sync(trio.lowlevel.current_trio_token)
    return None


background = Background()
