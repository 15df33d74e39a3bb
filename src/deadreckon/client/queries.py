"""SQL over the projection, as rows, CSV or Parquet, and the queries that ship."""

import csv
import io
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound
from deadreckon.schemas import work
from deadreckon.schemas.values import Payload
from deadreckon.services.projector import segments, shipped

# What a spreadsheet would take for a formula. Some accept the full-width signs, and some skip white space first.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def shipped_queries(name: str | None = None) -> list[shipped.Shipped]:
    return list(shipped.queries()) if name is None else [shipped.find(name)]


async def _answer(client: ControlClient, query: str, task: str | None, *, parquet: bool) -> work.Rows:
    """`query` may be a shipped one's name."""
    if re.fullmatch(r"\s*\w[\w-]*\s*", query):
        query = shipped.find(query.strip()).sql
    if "needs_attention" in query:
        await client.entries()  # which ends the leases of dead workers
    if task is not None and task not in await client.ids():
        raise NotFound(f"there is no task {task!r}. See: deadreckon list")
    return await client.query(query, task, parquet=parquet)


async def rows(client: ControlClient, query: str, task: str | None = None) -> tuple[tuple[str, ...], list[list[Any]]]:
    """Columns and rows. With `task`, every view holds that task alone."""
    answer = await _answer(client, query, task, parquet=False)
    return answer.columns, msgspec.json.decode(answer.json)


async def parquet(client: ControlClient, query: str, task: str | None = None) -> bytes:
    return (await _answer(client, query, task, parquet=True)).parquet


def as_dicts(columns: Sequence[str], rows: list[list[Any]]) -> list[dict[str, Any]]:
    names: list[str] = []
    for column in columns:  # a join may give two columns one name
        name = column
        while name in names:
            name += f":{len(names) + 1}"
        names.append(name)
    return [dict(zip(names, row, strict=True)) for row in rows]


def _csv_cell(cell: Any) -> object:
    if cell is None or type(cell) in (int, float):
        return cell
    text = Payload(cell).text
    return f"'{text}" if _FORMULA.match(text) else text


def as_csv(columns: Sequence[str], rows: list[list[Any]]) -> bytes:
    text = io.StringIO()
    # All text is quoted, since a spreadsheet may also split at a semicolon or a tab.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in (columns, *rows))
    return text.getvalue().encode()


async def rebuild(client: ControlClient) -> work.Reprojected:
    return await client.ask_control(work.Reproject(), work.Reprojected)


async def views_script(client: ControlClient) -> Path:
    """What gives a user's own DuckDB the views, once they are up to date."""
    await client.sql("SELECT 1")  # a projector catches up before it answers
    script = segments.folder_for(client.context.settings) / segments.VIEWS_FILE
    if not script.exists():
        raise NotFound(
            "the projector keeps its files in another home. Run this there, or start one here "
            "(deadreckon serve projector), or take a copy: deadreckon sql QUERY -o FILE.parquet"
        )
    return script
