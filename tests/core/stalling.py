"""Apps that block Trio's thread, for tests in real processes. Each prints when it is ready."""

import ctypes
import multiprocessing
import signal
import sys
import threading

import trio

from trioruntime import App, Component, Job
from trioruntime._core.context import current_message_id


def say(text):
    print(text, flush=True)


def two_stalls(stall_after=0.2):
    async def resize():
        current_message_id.set("m-17")
        for _ in range(2):
            sys.stdin.readline()  # The blocking line.
            await trio.sleep(0.1)

    return App(Job(resize, stop_app=True), stall_after=stall_after)


def blocked_in_c():
    """Block in a C call that no signal interrupts, so that Python's handlers never run."""

    async def deadlock():
        libc = ctypes.CDLL(None)
        mutex = ctypes.create_string_buffer(128)
        libc.pthread_mutex_lock(mutex)
        say("ready")
        libc.pthread_mutex_lock(mutex)  # The blocking line.

    return App(Job(deadlock), stall_after=None)


def leaves_a_thread():
    async def leave():
        threading.Thread(target=threading.Event().wait, name="left behind").start()
        say("ready")

    return App(Job(leave), grace_period=3)


def terminates_a_child():
    async def fork():
        child = multiprocessing.get_context("fork").Process(target=signal.raise_signal, args=(15,))
        child.start()
        await trio.to_thread.run_sync(child.join)
        # This is the time under test: a stop would have had to end within it.
        await trio.sleep(2.5)

    return App(Job(fork, stop_app=True), grace_period=3, stall_after=1)


def counts_threads(stall_after=5):
    async def count():
        say(sorted(thread.name for thread in threading.enumerate()))

    return App(Job(count, stop_app=True), stall_after=stall_after)


def without_stall_reports():
    return counts_threads(None)


def busy():
    class Resizer(Component):
        async def work(self, stopping):
            say("ready")
            await stopping.wait()  # The waiting line.

        def describe_work(self):
            yield "picture 17"
            raise ValueError("no more")

    return App(App(Resizer(), name="inner"))


def own_sigusr1():
    signal.signal(signal.SIGUSR1, lambda *_: say("mine"))
    return busy()


def cannot_fit():
    return App(shutdown_timeout=40)
