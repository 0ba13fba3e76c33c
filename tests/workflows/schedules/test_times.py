from datetime import UTC, datetime, timedelta
from itertools import islice, pairwise
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator.job.values import InvalidValue
from orchestrator.workflows.schedules.times import due_times, finish_time, read_cron, read_finish_by, read_zone

ZONES = ("Europe/Berlin", "America/New_York", "Australia/Lord_Howe", "America/Santiago", "Asia/Kathmandu", "UTC")


def times(cron, zone, after, count):
    found = islice(due_times(cron, zone, datetime.fromisoformat(after)), count)
    return [each.astimezone(ZoneInfo(zone)).isoformat(timespec="minutes")[5:] for each in found]


def test_a_skipped_time_fires_once_after_the_gap():
    assert times("30 2 * * *", "Europe/Berlin", "2027-03-27T12:00Z", 2) == ["03-28T03:00+02:00", "03-29T02:30+02:00"]
    assert times("*/30 2,3 * * *", "Europe/Berlin", "2027-03-27T12:00Z", 3)[:2] == [
        "03-28T03:00+02:00",
        "03-28T03:30+02:00",
    ]


def test_a_repeated_time_fires_once_from_whichever_moment_it_is_asked():
    assert times("30 1 * * *", "America/New_York", "2026-11-01T00:00Z", 2) == ["11-01T01:30-04:00", "11-02T01:30-05:00"]
    assert times("30 1 * * *", "America/New_York", "2026-11-01T01:10-05:00", 1) == ["11-02T01:30-05:00"]


@given(st.sampled_from(ZONES), st.integers(0, 3), st.sampled_from([0, 15, 30]))
def test_a_daily_time_comes_once_on_every_day_of_a_year(zone, hour, minute):
    start = datetime(2027, 1, 1, 12, tzinfo=ZoneInfo(zone))
    found = list(islice(due_times(f"{minute} {hour} * * *", zone, start), 365))
    days = [each.astimezone(ZoneInfo(zone)).date() for each in found]
    assert {later - earlier for earlier, later in pairwise(days)} == {timedelta(days=1)}


def test_finish_by_is_the_next_such_local_time_or_a_duration():
    due = datetime(2027, 3, 27, 22, tzinfo=UTC)
    assert finish_time(read_finish_by("7am"), "Europe/Berlin", due) == due + timedelta(hours=7)
    assert finish_time(read_finish_by("1h30m"), "Europe/Berlin", due) == due + timedelta(minutes=90)


@pytest.mark.parametrize(
    ("read", "typed", "said"),
    [
        (read_cron, "0 2 * *", "4 fields"),
        (read_cron, "0 0 2 * * *", "6 fields"),
        (read_cron, "0 25 * * *", "bad hour"),
        (read_cron, "0 0 30 2 *", "day"),
        (read_zone, "Berlin", "did you mean Europe/Berlin?"),
        (read_zone, "../../etc/passwd", "not an IANA time zone"),
        (read_finish_by, "25:00", "not a time"),
        (read_finish_by, "7", "ambiguous"),
    ],
)
def test_mistakes_are_named(read, typed, said):
    with pytest.raises(InvalidValue) as raised:
        read(typed)
    assert said in str(raised.value)


def test_nicknames_and_any_letter_case_are_taken():
    assert (read_cron(" @Daily "), read_zone("america/new york")) == ("0 0 * * *", "America/New_York")
