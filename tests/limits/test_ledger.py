import math

from hypothesis import given
from hypothesis import strategies as st

from tests.limits.helpers import most_in
from trioruntime._messaging.ledger import KEEP_TIME, Key, Ledger, Quota, Request

A, B = Key("a", "1"), Key("b", "")


def ledger(states, now, holder="one", horizon=0, **quotas):
    return Ledger(quotas, states, holder=holder, now=now, life=27, horizon=horizon)


def ask(ledger, *keys, since=None):
    request = Request(keys=list(keys), since={} if since is None else dict.fromkeys(keys, since))
    return ledger.decide([request])[0]


@given(
    st.lists(st.floats(0, 0.3), min_size=1, max_size=80),
    st.integers(1, 20),
    st.integers(1, 5),
    st.sampled_from([0, 0.1]),
)
def test_a_rate_never_starts_more_than_its_count_and_burst(gaps, count, burst, horizon):
    states, now, starts = {}, 1.8e9, []
    for gap in gaps:
        now += gap
        for _ in range(3):
            answer = ask(ledger(states, now, horizon=horizon, a=Quota(count, 1, burst)), A)
            starts += [now + answer.delay] * (not answer.refused_by)
    assert 1 <= most_in(1, starts) <= count + burst


def test_a_refusal_takes_nothing_of_the_other_limits():
    both = ledger({}, 0, a=Quota(1), b=Quota(1, per=60, burst=2))
    assert [ask(both, A, B).refused_by for _ in range(3)] == [None, A, A]
    assert ask(both, B).refused_by is None


def test_the_permit_of_a_dead_holder_expires():
    states = {}
    ask(ledger(states, 0, a=Quota(1)), A)
    assert ledger(states, 26, "two", a=Quota(1)).room(A, 26) == (0, 1)
    assert ask(ledger(states, 27, "two", a=Quota(1)), A).refused_by is None


def test_a_free_permit_is_kept_for_an_older_waiter_but_not_for_ever():
    def after_release():
        states = {}
        ask(ledger(states, 0, a=Quota(1)), A)
        assert ask(ledger(states, 1, "two", a=Quota(1)), A).refused_by == A
        ledger(states, 5, a=Quota(1)).undo(A)
        assert ask(ledger(states, 5, a=Quota(1)), A).refused_by == A
        return states

    assert not ask(ledger(after_release(), 5.5, "two", a=Quota(1)), A, since=1).refused_by
    assert not ask(ledger(after_release(), 5 + KEEP_TIME, a=Quota(1)), A).refused_by


def test_a_new_number_applies_to_a_slot_that_is_spent_already():
    states = {}
    ask(ledger(states, 0, a=Quota(1, 3600)), A)
    assert not ask(ledger(states, 1, a=Quota(3600, 3600)), A).refused_by
    assert ledger(states, 9, a=Quota(3600, 3600, is_paused=True)).room(A, 9) == (0, math.inf)


def test_only_a_rate_without_a_key_gives_its_slots_far_ahead():
    def delays(key):
        each = Ledger(
            {"a": Quota(4, 1)}, {}, holder="one", now=0, life=27, horizon=0.1, keyless_horizon=0.5
        )
        answers = each.decide([Request(keys=[key], since={})] * 5)
        return [answer.delay for answer in answers if not answer.refused_by]

    assert (delays(Key("a", "")), delays(Key("a", "key"))) == ([0, 0.25, 0.5], [0])


def test_slots_that_are_given_far_ahead_do_not_starve_a_consumer_that_cannot_take_them():
    def is_given(now, since, keyless_horizon):
        quotas, horizons = {"a": Quota(5, 1)}, {"horizon": 0.1, "keyless_horizon": keyless_horizon}
        each = Ledger(quotas, states, holder="one", now=now, life=27, **horizons)
        return not each.decide([Request(keys=[key], since={key: since})])[0].refused_by

    states, key, given = {}, Key("a", ""), []
    for now in (step / 20 for step in range(60)):
        while is_given(now, now, 0.5):
            pass
        given.append(is_given(now, 0, 0))
    assert any(given)
