"""The way into Trio for plain methods that any thread may call."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar, TypeVarTuple

import trio

T = TypeVar("T")
ArgsT = TypeVarTuple("ArgsT")


def call_in_trio(
    token: trio.lowlevel.TrioToken, fn: Callable[[*ArgsT], object], *args: *ArgsT
) -> None:
    """Call *fn* on the thread of *token*: now if that is this one, or else soon.

    It never blocks, and does nothing if that run of Trio is over.
    """
    if trio.lowlevel.in_trio_task() and trio.lowlevel.current_trio_token() is token:
        fn(*args)
    else:
        with contextlib.suppress(trio.RunFinishedError):
            token.run_sync_soon(fn, *args)


def fulfil(call: Future[T], fn: Callable[[*ArgsT], T], *args: *ArgsT) -> None:
    """Put the outcome of `fn(*args)` in *call*, unless that has been cancelled."""
    if call.set_running_or_notify_cancel():
        try:
            call.set_result(fn(*args))
        except BaseException as error:  # noqa: ASYNC103 - raised again by `call.result()`
            call.set_exception(error)
