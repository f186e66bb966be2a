"""The relay's decisions, which need no database."""

import math
import random
import uuid
from types import SimpleNamespace

from trioruntime.aws import AwsError
from trioruntime.outbox._claims import Claim, choose_followers, error_text
from trioruntime.outbox._feed import MAX_BATCHES, MAX_ROWS, PROBE_ROWS, Feed

ROW = SimpleNamespace(id=1, attempts=1)


def claim(*, is_complete=True, **fields):
    return Claim(
        lease=uuid.uuid4(), leased_at=0, runs=[[ROW]], size=1, is_complete=is_complete, **fields
    )


def test_followers_are_chosen_without_a_gap_and_within_the_bytes():
    draw = random.Random(1)
    for _ in range(300):
        rows = [(n, draw.randrange(3), draw.random() < 0.9, draw.randint(1, 9)) for n in range(20)]
        max_bytes = draw.randrange(80)
        chosen = choose_followers(draw.sample(rows, len(rows)), max_bytes)
        assert sum(list(chosen.values())[:-1]) < max_bytes or not chosen
        assert all(is_due for n, _, is_due, _ in rows if n in chosen)
        for lane in range(3):
            taken = [n in chosen for n, its_lane, _, _ in rows if its_lane == lane]
            assert taken == sorted(taken, reverse=True)
        assert (0 in chosen) == (max_bytes > 0 and rows[0][2])


def test_a_wake_during_a_lap_brings_another_from_the_first_lane():
    feed = Feed("queue", ordered=True, poll_interval=10)
    first = feed.begin_claim(0).after_lane
    feed.end_claim(claim(is_complete=False, last_lane=5), 0)
    feed.wake()
    assert feed.begin_claim(1).after_lane == 5
    feed.end_claim(claim(), 1)
    assert feed.claim_at() <= 1
    assert feed.begin_claim(1).after_lane == first
    feed.end_claim(claim(), 1)
    assert feed.claim_at() == 11


def test_a_feed_holds_only_so_many_batches():
    feed = Feed("queue", ordered=False, poll_interval=1)
    batches = [feed.hold(claim()) for _ in range(MAX_BATCHES)]
    assert feed.claim_at() == math.inf
    feed.forget(batches[0])
    assert feed.claim_at() <= 0


def test_an_outage_pauses_a_feed_for_a_capped_time_that_no_wake_shortens():
    def end_batch(result):
        batch = feed.hold(claim())
        batch.record(ROW, result)
        feed.end_sending(batch, 0)
        feed.forget(batch)
        feed.wake()
        return feed.claim_at()

    feed = Feed("queue", ordered=False, poll_interval=1)
    pauses = [end_batch(AwsError("down", code="503")) for _ in range(2000)]
    assert 0 < pauses[0] < pauses[3] < pauses[-1] <= max(pauses) <= 5
    assert feed.begin_claim(5).max_rows == PROBE_ROWS
    assert end_batch("message-id") <= 0
    assert feed.begin_claim(5).max_rows == MAX_ROWS


def test_any_error_can_be_stored():
    text = error_text(ValueError("a\0b\n\ud800" + "x" * 10_000))
    assert text == "ValueError: a b  ".ljust(500, "x")
