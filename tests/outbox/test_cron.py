"""The ticks of an expression, above all on the nights when the clocks change."""

from datetime import datetime, timedelta
from itertools import islice, takewhile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from trioruntime.lowlevel import Validator
from trioruntime.outbox._cron import Cron


def utc(text):
    return datetime.fromisoformat(f"2026-{text}Z")


def cron_in(zone, expression):
    return Cron(expression, zone, Validator("test"))


# Berlin's clocks change at 01:00 UTC, on 29 March and on 25 October.
@pytest.mark.parametrize(
    ("expression", "start", "expected"),
    [
        ("30 2 * * *", "03-28 12:00", ["03-29 01:00", "03-30 00:30"]),
        ("0,30 2,3 * * *", "03-28 12:00", ["03-29 01:00", "03-29 01:30", "03-30 00:00"]),
        ("*/30 2 * * *", "03-28 12:00", ["03-30 00:00"]),
        ("0 30 2 * * *", "03-28 12:00", ["03-29 01:00", "03-30 00:30"]),
        ("15 30 2 * * SUN", "03-28 12:00", ["03-29 01:00", "04-05 00:30:15"]),
        ("30 2 * * *", "10-24 12:00", ["10-25 00:30", "10-26 01:30"]),
        ("30 2 * * *", "10-25 01:10", ["10-26 01:30"]),
        ("30 * * * *", "10-25 00:00", ["10-25 00:30", "10-25 01:30", "10-25 02:30"]),
        ("0 30 2 * * *", "10-24 12:00", ["10-25 00:30", "10-26 01:30"]),
        ("0 0 L * *", "02-01 00:00", ["02-27 23:00", "03-30 22:00"]),
        ("0 9 * * MON#1", "01-01 00:00", ["01-05 08:00", "02-02 08:00"]),
        ("0 9 1 * MON", "01-01 00:00", ["01-01 08:00", "01-05 08:00"]),
    ],
)
def test_ticks_fall_where_the_manual_says(expression, start, expected):
    ticks = cron_in("Europe/Berlin", expression).ticks_after(utc(start))
    assert list(islice(ticks, len(expected))) == [utc(each) for each in expected]


@pytest.mark.parametrize(
    ("zone", "day"),
    [
        ("Australia/Lord_Howe", "04-04"),
        ("Australia/Lord_Howe", "10-03"),
        ("Europe/Zurich", "03-28"),
        ("Europe/Zurich", "10-24"),
        ("America/Santiago", "04-04"),
        ("America/Santiago", "09-05"),
    ],
)
@pytest.mark.parametrize(
    ("expression", "matches"),
    [
        ("0 0 9 * * SUN", lambda t: (t.weekday(), t.hour, t.minute) == (6, 9, 0)),
        ("0 */6 * * SUN", lambda t: (t.weekday(), t.hour % 6, t.minute) == (6, 0, 0)),
        ("*/15 * * * *", lambda t: True),
        ("*/30 1,2,23 * * *", lambda t: t.hour in (1, 2, 23) and t.minute % 30 == 0),
    ],
)
def test_each_matching_time_that_the_clocks_show_is_a_tick(zone, day, expression, matches):
    cron = cron_in(zone, expression)
    times = [utc(f"{day} 00:00") + timedelta(minutes=15 * step) for step in range(200)]
    expected = [time for time in times if matches(time.astimezone(cron.zone))]
    assert expected
    for time in times:
        if later := [tick for tick in expected if tick > time][:6]:
            assert list(islice(cron.ticks_after(time), len(later))) == later


def test_a_missed_tick_is_found_from_inside_the_repeated_hour():
    cron = cron_in("Europe/Berlin", "30 2 * * *")
    assert cron.latest(1, after=utc("10-20 00:30"), until=utc("10-25 01:10")) == [
        utc("10-25 00:30")
    ]


def test_years_of_missed_seconds_are_not_visited():
    now = utc("06-01 00:00")
    found = cron_in("UTC", "* * * * * *").latest(2, after=now - timedelta(days=9000), until=now)
    assert found == [now - timedelta(seconds=1), now]


@given(
    change=st.sampled_from(
        [
            ("Europe/Berlin", "03-29 01:00"),
            ("Europe/Berlin", "10-25 01:00"),
            ("America/Santiago", "04-05 03:00"),
            ("America/Santiago", "09-06 04:00"),
        ]
    ),
    expression=st.sampled_from(["30 2 * * *", "*/20 * * * *", "0,30 0-3,23 * * *", "0 0 * * SUN"]),
    wakes=st.lists(st.integers(-8000, 8000), max_size=8),
)
def test_the_ticks_do_not_depend_on_when_a_replica_wakes(change, expression, wakes):
    cron, middle = cron_in(change[0], expression), utc(change[1])
    last, end = middle - timedelta(days=1), middle + timedelta(days=1)
    expected = list(takewhile(lambda tick: tick <= end, cron.ticks_after(last)))
    fired = []
    for now in [*(middle + timedelta(seconds=wake) for wake in sorted(wakes)), end]:
        due = cron.latest(1000, after=last, until=now)
        assert cron.latest(1, after=last, until=now) == due[-1:]
        fired += due
        last = fired[-1] if fired else last
    assert fired == expected
