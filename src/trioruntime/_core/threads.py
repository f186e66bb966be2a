"""The way into Trio for plain methods that any thread may call."""

import contextlib
from collections.abc import Callable
from typing import TypeVarTuple

import trio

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
