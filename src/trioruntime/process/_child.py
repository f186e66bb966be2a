"""The code that runs inside a worker process."""

import contextlib
import faulthandler
import fcntl
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from typing import Any

from .._core.reporting import Work, reporting
from .._core.unawaited import raise_if_await_forgotten, unstarted_calls
from ._programs import MARK_VARIABLE
from ._replies import raised, returned
from ._wire import HEADER, Chunks

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def serve(connection: socket.socket, mark: str) -> None:
    """Make this process a worker, say so, and run jobs until the parent hangs up."""
    _set_up(mark)
    # The main script may have set a default timeout for sockets.
    connection.settimeout(None)
    with connection, contextlib.suppress(ConnectionError):
        _send(connection, returned(None))
        while header := _Incoming(connection, HEADER.size).readall():
            reply = _call(_Incoming(connection, HEADER.unpack(header)[1]))
            _send(connection, reply)
            # An idle worker must not keep its last result in memory.
            del reply


def import_functions(functions: list[object]) -> None:
    """Do nothing. Unpickling this call has already imported the modules of *functions*."""


def call_init(init: Callable[[], object]) -> None:
    """Call *init* and drop its result, which need not be picklable."""
    init()


class _Incoming(io.RawIOBase):
    """The next *size* bytes of a socket. A job is unpickled from this, and so is not held twice."""

    def __init__(self, connection: socket.socket, size: int) -> None:
        self._connection = connection
        self._unread = size

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if not self._unread:
            return 0
        count = self._connection.recv_into(memoryview(buffer)[: self._unread])
        self._unread -= count
        return count


def _set_up(mark: str) -> None:
    # In a session of its own, the worker gets no Ctrl-C from the terminal. The session and the mark
    # also identify the programs that it starts, so that they can be killed with it.
    os.setsid()
    os.environ[MARK_VARIABLE] = mark
    _ignore_stop_signals()
    _keep_descriptors_from_programs()
    _end_with_parent()
    # After a segfault, this prints the Python stack to standard error.
    faulthandler.enable(2)


def _send(connection: socket.socket, chunks: Chunks) -> None:
    for chunk in chunks:
        connection.sendall(chunk)


def _load(job: _Incoming) -> Any:
    with io.BufferedReader(job) as file:
        try:
            return pickle.load(file)
        finally:
            # After a failure, the rest of this job must not be taken for the next one.
            while file.read(io.DEFAULT_BUFFER_SIZE):
                pass


def _call(job: _Incoming) -> Chunks:
    """Run the function and the arguments in *job*, and return the reply."""
    # If the function forks, its child may come back here too. That one must exit, and not reply.
    pid = os.getpid()
    try:
        fn, args = _load(job)
        unstarted_calls.set(set())
        if reporting.reporter is None:
            result = fn(*args)
        else:
            with reporting.reporter.isolating(Work(bodies=lambda: args)):
                result = fn(*args)
        if os.getpid() != pid:
            sys.exit()
        _refuse_forgotten_call()
        return returned(result)
    except BaseException as error:  # noqa: ASYNC103 - the parent raises it
        if os.getpid() != pid:
            raise
        return raised(error)  # noqa: ASYNC104
    finally:
        # A later call may get this process killed, which would lose what this one printed.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()


def _refuse_forgotten_call() -> None:
    try:
        raise_if_await_forgotten()
    except RuntimeError as error:
        error.add_note("A worker cannot publish or await. Use pool.run from a Trio handler.")
        raise


def _ignore_stop_signals() -> None:
    """Ignore SIGINT and SIGTERM in this process, but not in those that it starts."""

    def ignore(number: int, frame: object) -> None:
        pass

    # systemd sends SIGTERM to every process of a service. A handler is used because the programs
    # that the worker starts would inherit `SIG_IGN`.
    earlier = {number: signal.signal(number, ignore) for number in STOP_SIGNALS}
    masks: dict[int, set[int | signal.Signals]] = {}

    def block() -> None:
        masks[threading.get_ident()] = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, masks.pop(threading.get_ident()))

    def restore() -> None:
        for number, handler in earlier.items():
            if signal.getsignal(number) is ignore:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        unblock()

    # A forked child inherits the handler. The signals are blocked until the child has replaced it,
    # or one that is sent straight after the fork would be lost.
    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _keep_descriptors_from_programs() -> None:
    """A program has no use for the worker's socket and pipes, and must not write to them."""
    for descriptor in map(int, os.listdir("/dev/fd")):
        if descriptor > 2:
            # One of these belonged to the listing, and is closed by now.
            with contextlib.suppress(OSError):
                os.set_inheritable(descriptor, False)


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    if sys.platform == "linux":
        # The sentinel is a pipe that closes when the parent dies. The kernel then kills this
        # process group, which needs no GIL. `PR_SET_PDEATHSIG` would not do: it fires when the
        # thread that started the worker ends, and Trio ends its idle threads.
        fcntl.fcntl(parent.sentinel, fcntl.F_SETOWN, -os.getpid())
        fcntl.fcntl(parent.sentinel, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(parent.sentinel, fcntl.F_SETFL, os.O_ASYNC)
    # This thread covers the other systems, and a parent that died before the lines above.
    threading.Thread(target=_kill_group_after, args=(parent,), daemon=True).start()


def _kill_group_after(parent: BaseProcess) -> None:
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
