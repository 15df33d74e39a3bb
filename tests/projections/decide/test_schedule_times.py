"""The times of a cron line, and what becomes of each."""

from datetime import UTC, datetime
from itertools import islice
from zoneinfo import ZoneInfo

import pytest

from deadreckon.errors import UsageError
from deadreckon.projections.decide import cron, schedules
from deadreckon.projections.decide.commands import Circumstances
from deadreckon.projections.state.schedules import Schedule, Schedules
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.schedules import Plan
from deadreckon.schemas.values import Setup

BERLIN = ZoneInfo("Europe/Berlin")
PLAN = Plan("* * * * *", "UTC", "do it", Setup("script:x", pool="p"))


@pytest.mark.parametrize(
    ("line", "after", "expected"),
    [
        ("30 2 * * *", "03-27T12:00", ["03-28T01:00", "03-29T00:30"]),
        ("0 30 2 * * *", "03-27T12:00", ["03-28T01:00", "03-29T00:30"]),
        ("0,30 2 * * *", "03-27T12:00", ["03-28T01:00", "03-29T00:00"]),
        ("30 * * * *", "03-28T00:00", ["03-28T00:30", "03-28T01:30"]),
        ("30 2 * * *", "10-30T12:00", ["10-31T00:30", "11-01T01:30"]),
        ("0 30 2 * * *", "10-30T12:00", ["10-31T00:30", "11-01T01:30"]),
        ("30 2 * * *", "10-31T01:10", ["11-01T01:30"]),
        ("30 * * * *", "10-31T00:00", ["10-31T00:30", "10-31T01:30", "10-31T02:30"]),
    ],
)
def test_a_fixed_time_comes_once_a_day_over_both_changes_of_summer_time(line, after, expected):
    def at(text):
        return datetime.fromisoformat(f"2027-{text}Z").timestamp()

    assert [*islice(cron.times(line, BERLIN, at(after)), len(expected))] == [*map(at, expected)]


@pytest.mark.parametrize("line", ["", "* * *", "61 * * * *", "0 0 30 2 *", "0 0 */31 2 1#5"])
def test_a_line_that_is_wrong_or_never_fires_is_refused(line):
    with pytest.raises(UsageError, match="the cron line"):
        cron.checked(line, UTC, 1.8e9)


def test_past_the_limit_of_counting_the_latest_time_is_still_found(monkeypatch):
    monkeypatch.setattr(limits, "MISSED_TIMES_COUNTED", 10)
    assert cron.latest_due("* * * * *", UTC, 0, 330) == (300, 4)
    assert cron.latest_due("* * * * *", UTC, 0, 6e8 + 30) == (6e8, 10)


def test_a_clock_that_steps_back_repeats_no_time_even_if_the_schedule_is_added_anew():
    assert schedules.tick(Schedule("n", "ann", PLAN, "k", None, 600), 0, schedules.Surroundings(590, UTC, True)) is None
    added = schedules.add(Schedules(latest=600), "n", PLAN, Circumstances("ann", 590, "k"), None)
    assert added.after.timestamp() == 600


def test_ids_are_valid_and_differ_by_schedule_and_time():
    ids = {schedules.run_id(Schedule("n" * 64, "ann", PLAN, key, None, 0), due) for key in "ab" for due in (60, 61)}
    assert len(ids) == 4 and all(map(subjects.is_name, ids))


def test_a_time_from_before_a_restore_gets_no_run():
    schedule, around = Schedule("n", "ann", PLAN, "k", None, 0), schedules.Surroundings(130, UTC, True)
    assert [schedules.tick(schedule, at, around).TYPE for at in (125, 115)] == ["schedule_skipped", "schedule_fired"]
