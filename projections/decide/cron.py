"""The times that a cron line names. The library is imported late, since most commands need none."""

from collections import deque
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo
from functools import lru_cache
from itertools import islice, takewhile

from deadreckon.errors import UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.values import shorten

_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_FORM = 'Give minute, hour, day, month and weekday in one quoted argument, such as "30 2 * * MON-FRI".'


def times(line: str, zone: tzinfo, after: float) -> Iterator[float]:
    """In order. The seconds are added here, since with them the library would lose or repeat 02:30 once a year."""
    from cronsim import CronSim

    fields = _NICKNAMES.get(line, line).split()
    seconds = sorted(CronSim(" ".join(fields), datetime.fromtimestamp(after, UTC)).seconds)
    for minute in CronSim(" ".join(fields[-5:]), datetime.fromtimestamp(after - 60, zone)):
        for second in seconds:
            # In an hour that comes twice, the library may name a time in the first.
            if (at := minute.timestamp() + second) > after:
                yield (after := at)


@lru_cache(maxsize=2 * limits.SCHEDULES)
def next_time(line: str, zone: tzinfo, after: float) -> float | None:
    return next(times(line, zone, after), None)


def latest_due(line: str, zone: tzinfo, after: float, now: float) -> tuple[float, int] | None:
    """The last of its times that has come, and how many came before it."""

    def due(since: float) -> Iterator[float]:
        return takewhile(lambda at: at <= now, times(line, zone, since))

    if not (counted := list(islice(due(after), limits.MISSED_TIMES_COUNTED + 1))):
        return None
    window = 1.0
    while not (last := deque(due(max(counted[-1] - 1, now - window)), maxlen=1)):
        window *= 2
    return last[0], len(counted) - 1


def checked(line: str, zone: tzinfo, now: float) -> str:
    """With single spaces."""
    from cronsim import CronSimError

    line = " ".join(line.split())
    try:
        first = next_time(line, zone, now)
    except CronSimError as error:
        why = "it names a day that its months do not have" if "day-of-month" in str(error) else str(error).lower()
        raise UsageError(f"the cron line {line!r} is not valid: {why}. {_FORM}") from None
    except ValueError:
        raise UsageError(f"the cron line {shorten(line, 60)!r} has a number that cannot be read. {_FORM}") from None
    if first is None:
        raise UsageError(f"the cron line {line!r} never fires. Name a day that its months have.")
    return line
