"""Which calls and results show that a handler's work has not been done."""

import contextvars
import inspect
import threading
from unittest import mock

import pytest

from trioruntime._core.unawaited import (
    raise_if_await_forgotten,
    raise_if_unfinished,
    unstarted_calls,
    watched,
)
from trioruntime.aws import AwsClient
from trioruntime.cloudwatch import CloudWatchLogs, CloudWatchMetrics
from trioruntime.db import BlockingDatabase, Session, Transaction
from trioruntime.process import ProcessPool

forgets_on_purpose = pytest.mark.filterwarnings("ignore:coroutine .* was never awaited")

METHODS = [
    (AwsClient, "call"),
    (AwsClient, "call_as"),
    (BlockingDatabase, "run"),
    (CloudWatchLogs, "flush"),
    (CloudWatchMetrics, "flush"),
    (ProcessPool, "run"),
    *[(kind, name) for kind in (Transaction, Session) for name in vars(kind) if name[0] != "_"],
]
METHODS.remove((Session, "add"))
METHODS.remove((Session, "add_all"))


class Shop:
    @watched
    async def ship(self, order, *, express=False):
        """Ship an order."""
        return order, express


@forgets_on_purpose
@pytest.mark.parametrize(("kind", "method"), METHODS)
def test_a_method_that_does_a_handlers_work_is_watched(kind, method):
    def handle():
        unstarted_calls.set(set())
        getattr(kind, method)(Shop())
        raise_if_await_forgotten()

    assert inspect.iscoroutinefunction(getattr(kind, method))
    with pytest.raises(RuntimeError, match=rf"{method}\(\) was called but never awaited"):
        contextvars.copy_context().run(handle)


@pytest.mark.parametrize("in_handler", [False, True])
async def test_a_watched_method_works_like_any_async_one(in_handler):
    unstarted_calls.set(set() if in_handler else None)
    assert await Shop().ship(7, express=True) == (7, True)
    assert not unstarted_calls.get()
    assert str(inspect.signature(Shop().ship)) == "(order, *, express=False)"
    assert Shop.ship.__doc__ == "Ship an order."
    double = mock.create_autospec(Shop, instance=True)
    await double.ship(7)
    double.ship.assert_awaited_once_with(7)


async def test_threads_that_check_together_take_no_held_call_for_forgotten():
    def check():
        try:
            for _ in range(200):
                raise_if_await_forgotten()
        except RuntimeError as error:
            errors.append(error)

    unstarted_calls.set(set())
    held, errors = [Shop().ship(number) for number in range(100)], []
    threads = [threading.Thread(target=contextvars.copy_context().run, args=[check]) for _ in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [await call for call in held] == [(number, False) for number in range(100)]
    assert errors == []


def test_a_returned_coroutine_is_named_and_closed():
    coroutine = Shop().ship(7)
    with pytest.raises(TypeError, match=r"Shop\.ship\(\) never ran; an `await` is missing"):
        raise_if_unfinished(coroutine)
    assert inspect.getcoroutinestate(coroutine) == inspect.CORO_CLOSED


def test_a_returned_exception_is_chained_and_not_quoted():
    error = ValueError("a secret body")
    with pytest.raises(TypeError, match="returned an exception, ValueError") as caught:
        raise_if_unfinished(error)
    assert (caught.value.__cause__, "secret" in str(caught.value)) == (error, False)


@pytest.mark.parametrize("result", [None, False, "done", [ValueError()], iter([]), ValueError])
def test_any_other_result_passes(result):
    assert raise_if_unfinished(result) is None
