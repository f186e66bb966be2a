"""Which calls of `def` handlers are held back, because others compute in Python."""

import contextlib
import hashlib
import sys
import threading
import time

import pytest
import trio

from trioruntime.sqs._consumer import gil
from trioruntime.sqs._consumer.threads import HandlerThreads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux can measure the GIL")

# A test that waits this long has failed.
PATIENCE = 30


class Calls:
    """Calls whose handlers compute until `may_end` is set."""

    def __init__(self):
        self.threads = HandlerThreads(None)
        self.may_end = threading.Event()
        self.some_are_held = trio.Event()
        self.held = {}
        self.ran = []

    def compute(self, number):
        assert number not in self.held
        self.ran.append(number)
        while not self.may_end.is_set():
            pass

    async def call(self, number):
        @contextlib.contextmanager
        def waiting():
            self.held[number] = scope
            self.some_are_held.set()
            try:
                yield
            finally:
                del self.held[number]

        with trio.CancelScope() as scope:
            await self.threads.run(self.compute, number, waiting)


@contextlib.asynccontextmanager
async def crowd(count):
    with trio.fail_after(PATIENCE):
        async with trio.open_nursery() as nursery:
            calls = Calls()
            for number in range(count):
                nursery.start_soon(calls.call, number)
            try:
                await calls.some_are_held.wait()
                await trio.testing.wait_all_tasks_blocked()
                yield calls
            finally:
                calls.may_end.set()


@pytest.mark.parametrize(
    ("ages", "expected"),
    [
        ([], False),
        ([0, 0], False),
        ([9, 9, 0.9], True),
        ([9, 9, 1], False),
        ([9, 9, 9, 1.9], True),
        ([9, 9, 9, 2], False),
    ],
)
def test_each_handler_past_the_limit_has_to_wait_longer_than_the_last(ages, expected):
    assert gil.is_too_many(ages) == expected


async def test_calls_wait_while_others_compute_and_each_then_runs_once():
    async with crowd(50) as calls:
        assert len(calls.held) > 25
    assert sorted(calls.ran) == list(range(50))


async def test_a_call_that_is_cancelled_while_held_back_never_runs_and_blocks_no_other():
    async with crowd(50) as calls:
        # These include the call that has the turn.
        cancelled = list(calls.held)[:10]
        for number in cancelled:
            calls.held[number].cancel()
    assert sorted(calls.ran + cancelled) == list(range(50))


async def test_one_consumers_computing_does_not_hold_back_anothers_blocking():
    barrier, other = threading.Barrier(5, timeout=PATIENCE), HandlerThreads(None)
    async with crowd(50), trio.open_nursery() as nursery:
        for _ in range(5):
            nursery.start_soon(other.run, barrier.wait, None, pytest.fail)


async def test_handlers_that_spin_until_all_have_begun_do_not_deadlock(monkeypatch):
    monkeypatch.setattr(gil, "PATIENCE", 0.02)
    threads, begun, deadline = HandlerThreads(None), [], time.monotonic() + PATIENCE

    def spin(number):
        begun.append(number)
        while len(begun) < 8:
            assert time.monotonic() < deadline

    async with trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(threads.run, spin, number)
    assert len(begun) == 8


async def test_handlers_that_compute_without_the_gil_all_run_at_once():
    threads, begun, held, data = HandlerThreads(None), [], [], bytes(10_000_000)

    def waiting():
        held.append(1)
        return contextlib.nullcontext()

    def hash_until_all_have_begun(number):
        begun.append(number)
        while len(begun) < 12:
            hashlib.sha256(data)

    async with trio.open_nursery() as nursery:
        for number in range(12):
            nursery.start_soon(threads.run, hash_until_all_have_begun, number, waiting)
    assert (len(begun), held) == (12, [])
