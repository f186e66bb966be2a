import contextlib

import pytest
import trio

from trioruntime import (
    App,
    ConfigError,
    LifecycleError,
    Periodic,
    Resource,
    ShutdownError,
    StartError,
)
from trioruntime.aws import AwsClient
from trioruntime.cloudwatch import (
    CloudWatchLogs,
    CloudWatchMetrics,
    ShutdownFlushTimeout,
    ShutdownObservation,
    ShutdownPolicy,
)
from trioruntime.local import Fault


def logs_with_five(**options):
    logs = CloudWatchLogs("group", "stream", **options)
    for number in range(5):
        logs.append(str(number))
    return logs


def metrics_with_five(**options):
    metrics = CloudWatchMetrics("Shop", **options)
    for number in range(5):
        metrics.record("Orders", number)
    return metrics


@pytest.fixture(params=[logs_with_five, metrics_with_five])
def make(request, local_aws):
    return request.param


@pytest.mark.parametrize("injected", [False, True])
@pytest.mark.parametrize("policy", list(ShutdownPolicy))
@pytest.mark.parametrize(
    ("fault", "cancel", "outcome", "pending", "seconds"),
    [
        (None, False, "success", 0, 0),
        (Fault.hang(), False, "timeout", 5, 5),
        (Fault.error("AccessDeniedException"), False, "failure", 5, 0),
        (None, True, "cancelled", 0, 0),
        (Fault.hang(), True, "cancelled", 5, 5),
    ],
)
async def test_each_outcome_is_told_after_the_close_and_before_any_error(
    local_aws,
    make,
    autojump_clock,
    monkeypatch,
    injected,
    policy,
    fault,
    cancel,
    outcome,
    pending,
    seconds,
):
    happened = []

    async def aclose(self):
        happened.append("closed")

    monkeypatch.setattr(AwsClient, "aclose", aclose)
    options = {"shutdown_policy": policy, "shutdown_observers": [happened.append]}
    component = make(aws=AwsClient() if injected else None, **options)
    raises = outcome == "timeout" and policy is ShutdownPolicy.RAISE_ON_TIMEOUT
    expectation = pytest.raises(ShutdownFlushTimeout) if raises else contextlib.nullcontext()
    with trio.CancelScope() as scope, expectation:
        async with component.running():
            if fault:
                local_aws.inject("*", fault, times=None)
            if cancel:
                scope.cancel()
    observation = ShutdownObservation(outcome=outcome, pending=pending, dropped=pending)
    assert happened == [*([] if injected else ["closed"]), observation]
    assert (scope.cancelled_caught, trio.current_time()) == (cancel, seconds)
    statistics = component.statistics()
    assert (statistics.buffered_events, statistics.sent_events) == (pending, 5 - pending)


async def test_a_put_on_the_wire_may_finish_and_is_not_sent_again(local_aws, make, autojump_clock):
    async with make(flush_interval=1).running() as component:
        local_aws.inject("*", Fault.slow(3))
        await trio.sleep(2)
    assert (trio.current_time(), component.statistics().sent_events) == (4, 5)
    assert sum(call.operation.startswith("Put") for call in local_aws.calls) == 1


async def test_the_flush_has_its_own_time_whatever_others_have_used(
    local_aws, make, autojump_clock
):
    @contextlib.asynccontextmanager
    async def slow_to_close():
        yield
        await trio.sleep_forever()

    component = make()
    with pytest.raises(ShutdownError, match="slow_to_close"):
        async with App(component, Resource(slow_to_close), close_timeout=1).running():
            local_aws.inject("*", Fault.slow(4))
    assert (trio.current_time(), component.statistics().sent_events) == (5, 5)


async def test_a_timeout_is_a_warning_and_a_broken_observer_spares_the_rest(
    local_aws, make, autojump_clock, caplog
):
    seen = []
    async with make(shutdown_observers=[lambda _: 1 / 0, seen.append]).running():
        local_aws.inject("*", Fault.hang())
    assert "timeout, with 5 events unsent" in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert len(seen) == 1


async def test_a_flush_that_the_close_cuts_short_raises(local_aws, make, autojump_clock):
    async def flush():
        with pytest.raises(Exception, match="the close came before an answer"):
            await component.flush()

    async with trio.open_nursery() as nursery, make().running() as component:
        local_aws.inject("*", Fault.hang())
        for _ in range(2):
            nursery.start_soon(flush)
            await trio.sleep(1)
    with pytest.raises(LifecycleError):
        await component.flush()


@pytest.mark.parametrize(
    "option",
    [
        {"flush_interval": 0},
        {"shutdown_flush_timeout": -1},
        {"shutdown_policy": "ignore"},
        {"shutdown_observers": [trio.sleep]},
    ],
)
def test_a_bad_setting_is_named(make, option):
    with pytest.raises(ConfigError, match=next(iter(option))):
        make(**option)


async def test_a_failed_start_accounts_for_what_was_buffered(local_aws, autojump_clock):
    seen = []
    local_aws.inject("CreateLogStream", Fault.error("AccessDeniedException"))
    with pytest.raises(StartError, match="AccessDenied"):
        await logs_with_five(shutdown_observers=[seen.append]).serve()
    assert seen == [ShutdownObservation(outcome="failure", pending=5, dropped=5)]


@pytest.mark.parametrize("grace_period", [2, 5, 30])
@pytest.mark.parametrize("answers", [True, False])
async def test_default_flushes_fit_any_grace_period(
    local_aws, autojump_clock, grace_period, answers
):
    seen = []
    shippers = [
        make(shutdown_observers=[seen.append]) for make in (logs_with_five, metrics_with_five)
    ]
    slow = Periodic(trio.sleep_forever, every=1)
    async with App(*shippers, slow, grace_period=grace_period).running():
        await trio.sleep(0.5)
        if not answers:
            local_aws.inject("*", Fault.hang(), times=None)
    outcome, unsent = ("success", 0) if answers else ("timeout", 5)
    assert seen == [ShutdownObservation(outcome=outcome, pending=unsent, dropped=unsent)] * 2
    assert trio.current_time() - 0.5 <= grace_period - 1


async def test_a_given_flush_timeout_stands_under_a_grace_period(local_aws, make, autojump_clock):
    component = make(shutdown_flush_timeout=12)
    async with App(component, Periodic(trio.sleep_forever, every=1), grace_period=20).running():
        await trio.sleep(0.5)
        local_aws.inject("*", Fault.slow(11.9))
    assert component.statistics().sent_events == 5
    with pytest.raises(ConfigError, match="5 s for last flushes"):
        await App(make(shutdown_flush_timeout=5), grace_period=5).serve()
