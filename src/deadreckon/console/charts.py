"""The figures behind the charts, from the SQL views."""

from typing import Any

from deadreckon.client import queries
from deadreckon.client.control import ControlClient
from deadreckon.errors import UsageError

# The seconds in a bar, and the number of bars.
_SPANS = {"day": (3600, 24), "week": (6 * 3600, 28), "month": (86_400, 30)}


async def figures(client: ControlClient, span: str) -> dict[str, Any]:
    if span not in _SPANS:
        raise UsageError(f"{span!r} is no span. Choose one of: {', '.join(_SPANS)}.")
    step, bars = _SPANS[span]
    since = (int(client.context.machine.now()) // step + 1 - bars) * step
    recent = f"WHERE epoch(time) >= {since}"
    # A phase counts once in a recovery, however often it ran. A question is no failure.
    phases = f"""(
        SELECT task, recovery.n, phase, sum(run.seconds) AS seconds, max(run.time) AS time,
               arg_max(failure, run.n) FILTER (failure <> 'needs_person') AS failure,
               arg_max(reason, run.n) FILTER (failure <> 'needs_person') AS reason
        FROM (FROM recoveries {recent}) AS recovery JOIN recovery_phases AS run USING (task)
        WHERE run.epoch BETWEEN recovery.epoch AND last_epoch GROUP BY ALL)"""
    statements = {
        "outcomes": f"SELECT floor((epoch(time) - {since}) / {step})::INT AS bar, outcome, count(*) AS count "
        f"FROM recoveries {recent} GROUP BY ALL",
        "totals": "SELECT count(*) AS count, count(*) FILTER (outcome = 'recovered') AS recovered, "
        f"median(seconds) AS median, max(seconds) AS longest FROM recoveries {recent}",
        "phases": "SELECT phase, count(*) AS count, count(failure) AS failed, median(seconds) AS median "
        f"FROM {phases} GROUP BY ALL",
        "failures": "SELECT task, n, phase, failure, reason, epoch(time) AS time "
        f"FROM {phases} WHERE failure IS NOT NULL ORDER BY time DESC LIMIT 20",
    }
    found: dict[str, Any] = {"since": since, "step": step, "bars": bars}
    for name, query in statements.items():
        found[name] = queries.as_dicts(*await queries.rows(client, query))
    return found
