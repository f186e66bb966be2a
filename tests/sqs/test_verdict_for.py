"""What holds for every input of `verdict_for`."""

import itertools

import pytest

from trioruntime._messaging.message import AS_CONFIGURED, DELETE, Action, Verdict
from trioruntime.sqs._consumer.options import OnInterrupt
from trioruntime.sqs._consumer.verdicts import Cause, Ending, Policy, verdict_for

RETRY = Verdict(action=Action.RETRY, delay=5)
DEFER = Verdict(action=Action.DEFER, delay=5)
REJECT = Verdict(action=Action.REJECT, reason="unknown product")


def each_way(*names):
    for values in itertools.product([False, True], repeat=len(names)):
        yield dict(zip(names, values, strict=True))


@pytest.fixture(scope="module")
def decisions():
    endings = [
        Ending(cause, **flags)
        for cause in Cause
        for flags in each_way("returned", "saw_stop", "is_shared")
    ]
    policies = [
        Policy(on_interrupt=choice, **flags)
        for choice in OnInterrupt
        for flags in each_way(
            "can_reject", "can_defer", "is_last_try", "moves_last_try", "is_split"
        )
        # The consumer cannot move a message unless there is a dead-letter queue.
        if flags["can_reject"] or not flags["moves_last_try"]
    ]
    givens = [None, DELETE, AS_CONFIGURED, RETRY, DEFER, REJECT]
    by_action = {action: [] for action in Action}
    for inputs in itertools.product(endings, givens, policies):
        by_action[verdict_for(*inputs).action].append(inputs)
    assert all(by_action.values())
    return by_action


def test_a_message_is_deleted_only_if_its_handler_returned_with_its_work_done(decisions):
    for ending, given, _ in decisions[Action.ACK]:
        assert ending.returned
        is_plain_return = given is None and ending.cause is Cause.NONE and not ending.saw_stop
        assert is_plain_return or given is DELETE


def test_a_message_is_deferred_only_if_its_handler_asked_and_the_queue_allows_it(decisions):
    for _, given, policy in decisions[Action.DEFER]:
        assert given is DEFER
        assert policy.can_defer


def test_a_dead_letter_needs_an_own_failure_a_rejection_or_a_killed_process(decisions):
    for ending, given, policy in decisions[Action.REJECT]:
        assert policy.can_reject
        if given is REJECT or ending.cause is Cause.KILLED:
            continue
        assert policy.is_last_try
        if given is DEFER:
            assert not policy.can_defer
        elif ending.cause is Cause.STOP:
            assert policy.on_interrupt is OnInterrupt.FAIL
        else:
            assert ending.cause in (Cause.NONE, Cause.FAILURE)
            assert policy.on_interrupt is OnInterrupt.FAIL or not ending.saw_stop
            is_shared_failure = ending.cause is Cause.FAILURE and ending.is_shared
            assert given in (RETRY, AS_CONFIGURED) or not is_shared_failure
