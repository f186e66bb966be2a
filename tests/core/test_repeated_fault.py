"""A fault that repeats is logged ever more rarely."""

import logging
import time

import pytest
import trio

from trioruntime.lowlevel import RepeatedFault, get_logger


@pytest.fixture(params=[get_logger, logging.getLogger])
def logger(request):
    return request.param("shop")


async def test_the_1st_2nd_4th_and_8th_occurrences_are_logged_with_their_count(logger, caplog):
    fault = RepeatedFault(logger)
    for number in range(1, 16):
        fault.warning("order %d is %s", number, "100% late")
    assert caplog.messages == [
        "order 1 is 100% late",
        "order 2 is 100% late (2 times so far)",
        "order 4 is 100% late (4 times so far)",
        "order 8 is 100% late (8 times so far)",
    ]
    assert {(r.name, r.levelname, r.pathname) for r in caplog.records} == {
        ("shop", "WARNING", __file__)
    }


async def test_a_fault_counts_afresh_only_after_a_quiet_minute(logger, autojump_clock):
    fault = RepeatedFault(logger)
    seen = []
    for pause in (0, 60, 60, 61):
        await trio.sleep(pause)
        seen.append((fault.add(), fault.count))
    assert seen == [(True, 1), (True, 2), (False, 3), (True, 1)]


def test_an_error_is_logged_with_its_traceback_outside_trio_too(logger, caplog):
    fault = RepeatedFault(logger, clock=time.monotonic)
    try:
        raise KeyError("price")
    except KeyError:
        fault.error("no price", exc_info=True)
    [record] = caplog.records
    assert (record.levelname, record.exc_info[0]) == ("ERROR", KeyError)
