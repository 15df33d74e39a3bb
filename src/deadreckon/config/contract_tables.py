"""The tables within a contract, which `[mcp]` and `[hosts]` share."""

import re
from typing import Any

from deadreckon.config.files import as_struct, as_table
from deadreckon.schemas.answers import ErrorRule, Sign, listed
from deadreckon.schemas.contracts import Case

_CHOICES = ("effect", "on_unknown", "route", "error_means", "means")
_MEANINGS = 'A rule is like { status = 429, means = "try-later" }, or "not-happened", "unknown" or "already-done"'


def _with_choices(table: dict[str, Any]) -> dict[str, Any]:
    choices = {name: str(table[name]).lower() for name in _CHOICES if name in table}
    return table | choices | {name: re.sub("[_ ]", "-", each) for name, each in choices.items() if "means" in name}


def read(table: dict[str, Any], where: str) -> dict[str, Any]:
    """With its rules and cases as structs. One table may stand for a list of one."""

    def inner(value: object, kind: type[Sign | Case], term: str, remedy: str = "") -> Sign | Case:
        return as_struct(_with_choices(as_table(value, kind, f"{where} {term}")), kind, f"{where} {term}", remedy)

    found = _with_choices(table)
    if "errors" in table:
        found["errors"] = [inner(each, ErrorRule, "errors", _MEANINGS) for each in listed(table["errors"])]
    if "when" in table:
        found["when"] = [inner(each, Case, "when") for each in listed(table["when"])]
    if "error_if" in table:
        found["error_if"] = inner(table["error_if"], Sign, "error_if")
    return found
