"""The queries of projections/queries.sql, by name."""

import re
from importlib import resources

from msgspec import Struct

from deadreckon.errors import UsageError


class Shipped(Struct, frozen=True):
    name: str
    answers: str
    sql: str


def queries() -> list[Shipped]:
    text = resources.files("deadreckon.projections.views").joinpath("queries.sql").read_text()
    return [Shipped(*found) for found in re.findall(r"^-- ([a-z-]+): (.+)\n((?s:.+?));$", text, re.MULTILINE)]


def find(name: str) -> Shipped:
    by_name = {query.name: query for query in queries()}
    if (query := by_name.get(name.lower().replace("_", "-"))) is None:
        raise UsageError(
            f'no query is named {name!r}. There are: {", ".join(by_name)}. To read a view, write "FROM {name}".'
        )
    return query
