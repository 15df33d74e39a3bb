"""The figures of the whole deployment, which only the projection has."""

from collections.abc import Callable
from typing import get_args

import msgspec

from deadreckon.bus.service import Metric
from deadreckon.schemas.values import Status
from deadreckon.schemas.work import Query, Rows

_PHASES = ("authorization", "snapshot", "restore", "fallback", "replay")
_TOKENS = ("input", "output", "cached", "cache_write", "reasoning")
_AGES = {"0s": 0, "1m": 60, "10m": 600, "1h": 3600, "1d": 86_400, "7d": 604_800}

_QUERY = """
WITH unknowns AS (SELECT {now} - epoch(changed_at) AS age
                  FROM operations WHERE state = 'unknown' AND NOT cut_off AND owner IS NULL)
SELECT 'failures', phase, count(*) FROM recovery_phases WHERE failure <> 'needs_person' GROUP BY 2
UNION ALL SELECT 'failures', 'snapshot', count(*) FROM failed_checkpoints
UNION ALL SELECT 'tasks', status, count(*) FROM tasks GROUP BY 2
UNION ALL SELECT 'unknown', label, count(*) FROM unknowns JOIN (VALUES {ages}) AS ages(label, least)
          ON greatest(age, 0) >= least GROUP BY 2
UNION ALL SELECT 'oldest', '', greatest(max(age), 0) FROM unknowns
UNION ALL SELECT 'duplicates', '', coalesce(sum(effects - 1), 0) FROM duplicates
UNION ALL SELECT 'tokens', kind, tokens FROM (
    UNPIVOT (SELECT {token_sums} FROM tasks) ON * INTO NAME kind VALUE tokens)
UNION ALL SELECT 'cost', '', coalesce(sum(cost), 0) FROM tasks
"""


def read(run: Callable[[Query], Rows], now: float) -> list[Metric]:
    ages = ", ".join(f"('{label}', {seconds})" for label, seconds in _AGES.items())
    token_sums = ", ".join(f"sum({kind}_tokens) AS {kind}" for kind in _TOKENS)
    rows = msgspec.json.decode(run(Query(_QUERY.format(now=now, ages=ages, token_sums=token_sums))).json)
    found = {(family, label): float(value) for family, label, value in rows}

    def by(family: str, labels: tuple[str, ...]) -> dict[str, float]:
        return {label: found.get((family, label), 0.0) for label in labels}

    return [
        Metric("failures", "counter", "Failed checkpoints and phases of recoveries", by("failures", _PHASES), "phase"),
        Metric("tasks", "gauge", "Tasks", by("tasks", get_args(Status)), "status"),
        Metric("unknown_operations", "gauge", "Operations that are unknown", by("unknown", (*_AGES,)), "older_than"),
        Metric("oldest_unknown_seconds", "gauge", "The age of the oldest of them", found["oldest", ""]),
        Metric("duplicates", "gauge", "Outside effects beyond the first", found["duplicates", ""]),
        Metric("model_tokens", "counter", "Tokens that models read and wrote", by("tokens", _TOKENS), "kind"),
        Metric("model_cost_dollars", "counter", "The cost of the replies whose price is known", found["cost", ""]),
    ]
