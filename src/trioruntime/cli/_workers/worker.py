"""The code that runs in a worker process."""

import itertools
import os
import pickle
import socket
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

import anyio

from ... import Component, State
from ..._core.component import lifecycle_of
from ..._core.workers import Answer, Milestone, this_process
from ...lowlevel import RepeatedFault, get_logger
from .._exit import SetupError
from .._logs import logging_around_import
from .._serve import serve
from .._target import load
from . import wire
from .launch import Launch

logger = get_logger("trioruntime")

T = TypeVar("T")

# The seconds that the parent may add to the workers' own time for an answer.
PARENT_TIMEOUT = 1


def main(launch: dict[str, Any], slot: int, lifeline: int, door: int) -> NoReturn:
    """Do what `trioruntime run` does without workers, as the worker in *slot*."""
    settings = Launch(**launch)
    worker = WorkerProcess(slot, settings.count, wire.adopt(lifeline), wire.adopt(door))
    this_process.become(worker)
    threading.Thread(target=worker.obey_parent, name="trioruntime lifeline", daemon=True).start()
    with ExitStack() as stack:
        try:
            with logging_around_import(settings.log_format, settings.log_level):
                if settings.local_url:
                    from ...aws._override import EndpointOverride

                    local = EndpointOverride(
                        region=os.environ["AWS_REGION"], endpoint_url=settings.local_url
                    )
                    stack.enter_context(local.installed())
                root = load(settings.target)
            if settings.local_url:
                from .._provision import provision

                provision(root, settings.local_url)
        except SetupError as error:
            error.show()
            raise SystemExit(error.exit_code) from None
        status = worker.serve(root)
    raise SystemExit(status)


class WorkerProcess:
    """The `Worker` of this process. That protocol describes the methods for components."""

    def __init__(self, slot: int, count: int, lifeline: socket.socket, door: socket.socket) -> None:
        self.slot = slot
        self.count = count
        self._lifeline = lifeline
        self._lifeline.setblocking(True)
        self._door = door
        # The root and all that is in it. Every worker knows a component by its position here.
        self._components: list[Any] = []
        self._root: Component | None = None
        self._addresses: set[tuple[str, int, int]] = set()
        self._failed_answers = RepeatedFault(logger)

    def serve(self, root: Component) -> int:
        self._root = root
        self._components = [each.component for each in lifecycle_of(root).downward()]
        return serve(root, self._attend)

    def obey_parent(self) -> None:
        """Stop when the parent says so or is gone. This has a thread, as Trio's may be blocked.

        The parent sends no signal. If the platform signalled every process, the parent's would be
        the second, and would end the drain.
        """
        while True:
            order = b""
            with suppress(OSError):
                order = self._lifeline.recv(1)
            if self._root is None or self._root.state is State.NEW:
                os._exit(0)  # Nothing has opened yet.
            self._root.request_stop(timeout=0 if order == wire.END_DRAIN else None)
            if not order:
                return

    def note(self, milestone: Milestone, component: object) -> None:
        root = self._root
        if root is not None and component is root and root.state in (State.STARTING, State.RUNNING):
            self._report(milestone)

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[list[socket.socket]]:
        # Several servers may ask for port 0. They open in the same order in every worker.
        addresses = ((host, port, number) for number in itertools.count())
        address = next(each for each in addresses if each not in self._addresses)
        self._addresses.add(address)
        try:
            with wire.open_call(self._door) as call:
                await wire.send(call, ("listen", address))
                if error := await wire.receive(call):
                    raise error
                sockets = await wire.receive_sockets(call)
            yield sockets
        finally:
            self._addresses.remove(address)

    async def ask_all(
        self, fn: Callable[..., Awaitable[T]], components: Sequence[Any], timeout: float
    ) -> list[Answer[T]]:
        if not all(each in self._components for each in components):
            return []
        # The parent passes pickles on unopened, so that it imports nothing that they name.
        question = pickle.dumps((fn, [self._components.index(each) for each in components]))
        replies = []
        with (
            suppress(OSError),
            anyio.move_on_after(timeout + PARENT_TIMEOUT),
            wire.open_call(self._door) as call,
        ):
            await wire.send(call, ("ask", question, timeout))
            replies = await wire.receive(call)
        return [
            Answer(**{**vars(reply), "value": reply.value and pickle.loads(reply.value)})
            for reply in replies
        ]

    @asynccontextmanager
    async def sharing(self, key: str, initial: T) -> AsyncIterator[T]:
        with wire.open_call(self._door) as call:
            await wire.send(call, ("share", key))
            stored = await wire.receive(call)
            value: T = pickle.loads(stored) if stored else initial
            failure = None
            try:
                yield value
            except Exception as error:
                failure = error
            await wire.send(call, pickle.dumps(value))
        if failure:
            raise failure

    def _report(self, report: object) -> None:
        # The few reports of a process fit into the socket's buffer, so this does not block.
        with suppress(OSError):
            self._lifeline.sendall(wire.encode(report))

    async def _attend(self, root: Component) -> None:
        """Report the App's settings, and answer the parent's calls for as long as Trio runs."""
        lifecycle = lifecycle_of(root)
        with self._door:
            if lifecycle.has_started:
                grace_period, supervision = lifecycle.grace_period, root.supervision
                self._report(wire.AppSettings(grace_period=grace_period, supervision=supervision))
                await wire.answer_calls(self._door, self._answer)

    async def _answer(self, call: socket.socket) -> None:
        question = await wire.receive(call)
        if self._root is None or self._root.state is State.STOPPED:
            return
        try:
            fn, positions = pickle.loads(question)
            answer = pickle.dumps(await fn(*(self._components[each] for each in positions)))
        except Exception:
            self._failed_answers.error("Could not answer a probe or a scrape", exc_info=True)
            return
        await wire.send(call, answer)
