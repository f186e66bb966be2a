"""What the tests run in workers. A worker imports this module, so it stays light."""

import ctypes
import functools
import os
import socket
import sys
import threading
import time
import tracemalloc
from dataclasses import dataclass
from pathlib import Path

prepared = 0


@dataclass
class Job:
    action: str
    file: str = ""
    seconds: int = 0


class Busy(Exception):
    """Plain pickle cannot rebuild this, since its constructor does not take its `args`."""

    def __init__(self, *, retry_after, connection=None):
        super().__init__("the encoder is busy")
        self.retry_after = retry_after
        self.connection = connection


class Unloadable:
    def __reduce__(self):
        return int, ("not a number",)


def hold_gil(seconds):
    # A call through `PyDLL` keeps the GIL.
    ctypes.PyDLL(None).sleep(seconds)


def handle(job: Job) -> None:
    if job.file:
        with open(job.file, "a") as file:
            print(os.getpid(), file=file)
    if job.action == "hold":
        hold_gil(job.seconds)
    elif job.action == "segfault":
        ctypes.string_at(0)
    elif job.action == "busy":
        raise Busy(retry_after=job.seconds)
    elif job.action == "program":
        os.system(f"echo $$ >> {job.file}; exec sleep 100")


def handle_batch(jobs: list[Job]) -> None:
    for job in jobs:
        handle(job)


def quote(body: str) -> None:
    raise ValueError(f"cannot encode {body}")


def prepare(broken_if=None):
    global prepared
    if broken_if and Path(broken_if).exists():
        raise FileNotFoundError("the model is missing")
    prepared += 1


def identify():
    return os.getpid(), prepared


@functools.cache
def load_model():
    prepare()
    return "model"


def use_model():
    return load_model(), prepared, load_model.cache_info().hits


def leave_a_thread():
    threading.Thread(target=time.sleep, args=(100,)).start()
    return os.getpid()


def fail(how):
    class Local(Exception):
        pass

    if how == "chained":
        raise KeyError("outer") from OSError(2, "inner")
    if how == "holds a socket":
        with socket.socket() as connection:
            raise Busy(retry_after=3, connection=connection)
    if how == "local class":
        raise Local("no such codec")
    if how == "unloadable error":
        raise ValueError(Unloadable())
    if how == "exit":
        sys.exit(3)
    if how == "recursion":
        fail(how)
    return threading.Lock() if how == "unpicklable result" else Unloadable()


def forget_to_send(body: str) -> None:
    from trioruntime.sqs import Publisher

    Publisher("events").send(body)


async def ship(): ...


def ship_each():
    yield


async def ship_each_async():
    yield


def leave_undone(body: str) -> object:
    how = body.removeprefix("by ")  # An error that quotes a whole body is not logged.
    if how == "exit":
        sys.exit(0)
    if how == "exception":
        return ValueError("no stock")
    return {"coroutine": ship, "generator": ship_each, "async generator": ship_each_async}[how]()


def peak_traced_memory(argument):
    return tracemalloc.get_traced_memory()[1]
