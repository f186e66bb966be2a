"""Finds and kills the programs that a worker has started.

A program may leave its worker's process group and session, and may outlive its own parent. So each
worker also puts a mark into its environment, which the programs inherit.

This file is also run as a script, which kills the programs of a pool whose process has died. So it
imports only the standard library.
"""

import contextlib
import os
import signal
import sys
from collections.abc import Iterator
from typing import NamedTuple

MARK_VARIABLE = "TRIORUNTIME_WORKER"

# A program may fork during a search, so the search is repeated, up to this many times.
MAX_SEARCHES = 20


class _Process(NamedTuple):
    pid: int
    parent: int
    session: int
    started: int


def kill_programs(mark: str, session: int | None = None) -> None:
    """Kill each process that is in *session* or whose mark begins with *mark*, and its descendants.

    Without Linux's /proc, this kills only the process group of the session's leader. It blocks.
    """
    found: set[int] = set()
    if sys.platform == "linux":
        for _ in range(MAX_SEARCHES):
            if not (new := _find_programs(mark, session) - found):
                break
            # A stopped process starts no other, and remains the parent of its children.
            for pid in new:
                _send(pid, signal.SIGSTOP)
            found |= new
    for pid in found:
        _send(pid, signal.SIGKILL)
    if session is not None:
        _send(-session, signal.SIGKILL)


def _send(pid: int, number: signal.Signals) -> None:
    # A program may have changed its user, and macOS refuses to signal a group of zombies.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _find_programs(mark: str, session: int | None) -> set[int]:
    processes = list(_recent_processes())
    entry = f"\0{MARK_VARIABLE}={mark}".encode()
    found: set[int] = set()
    new = {
        each.pid
        for each in processes
        if each.session == session or entry in b"\0" + _read(each.pid, "environ")
    }
    while new:
        found |= new
        new = {each.pid for each in processes if each.parent in new} - found
    return found


def _recent_processes() -> Iterator[_Process]:
    """Yield the processes that are no older than this one, as every program of a worker is."""
    if (own := _describe(os.getpid())) is None:
        return
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        if (process := _describe(pid)) and process.started >= own.started:
            yield process


def _describe(pid: int) -> _Process | None:
    # The fields follow the program's name, which is in parentheses and may hold any character.
    fields = _read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    return _Process(pid, parent=int(fields[1]), session=int(fields[3]), started=int(fields[19]))


def _read(pid: int, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read()
    except OSError:
        # The process has ended, or belongs to another user.
        return b""


if __name__ == "__main__":
    # systemd sends SIGTERM to every process of a service.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    # Only the pool's process holds the other end of this pipe, and it writes nothing.
    sys.stdin.read()
    kill_programs(sys.argv[1])
