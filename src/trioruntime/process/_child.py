"""The code that runs inside a worker process."""

import contextlib
import faulthandler
import fcntl
import multiprocessing
import os
import pickle
import signal
import sys
import threading
from multiprocessing.process import BaseProcess

from .._core.unawaited import raise_if_await_forgotten, unstarted_calls
from ._replies import Reply, raised, returned

# Whether the pool has set this process up. If an idle worker dies, trio-parallel starts another by
# itself, in which this is false.
_is_set_up = False


def set_up() -> int:
    """Make this process a worker of the pool, and return its ID."""
    global _is_set_up
    # In a session of its own, the worker gets no Ctrl-C from the terminal. It also leads a process
    # group, so the programs that it starts can be killed with it.
    os.setsid()
    # systemd sends SIGTERM to every process of a service. A handler is used because the programs
    # that the worker starts would inherit `SIG_IGN`.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda number, frame: None)
    _keep_pipes_from_programs()
    _end_with_parent()
    # After a segfault, this prints the Python stack to standard error.
    faulthandler.enable(2)
    _is_set_up = True
    return os.getpid()


def call(job: bytes) -> Reply | None:
    """Run the pickled function and arguments in *job*, or return `None` if this is no worker."""
    if not _is_set_up:
        return None
    try:
        fn, args = pickle.loads(job)
        unstarted_calls.set(set())
        result = fn(*args)
        _refuse_forgotten_call()
        return returned(result)
    except BaseException as error:  # noqa: ASYNC103 - the parent raises it
        return raised(error)  # noqa: ASYNC104
    finally:
        # A later call may get this process killed, which would lose what this one printed.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stdout.flush()


def prepare(functions: list[object], init: object) -> None:
    """Call *init*. Unpickling this call has already imported the modules of *functions*."""
    if callable(init):
        init()


def _refuse_forgotten_call() -> None:
    try:
        raise_if_await_forgotten()
    except RuntimeError as error:
        error.add_note("A worker cannot publish or await. Use pool.run from a Trio handler.")
        raise


def _keep_pipes_from_programs() -> None:
    """The parent learns of this process's death when its pipes close, so no other may hold them."""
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
