"""What `sql` and `projections` do."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from deadreckon.cli.outputs import shown
from deadreckon.cli.terminal import inform, json_line, print_bytes, print_json, print_text, results, table
from deadreckon.client.control import ControlClient
from deadreckon.errors import NotFound, UsageError
from deadreckon.schemas import work
from deadreckon.schemas.values import Payload
from deadreckon.schemas.wording import counted
from deadreckon.services.projector import segments, shipped

# What a spreadsheet would take for a formula. Some accept the full-width signs, and some skip white space first.
_FORMULA = re.compile(r"[\t\r\n]|[\s\x00\ufeff]*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def statement(query: str) -> str:
    if query == "-":
        query = sys.stdin.buffer.read().decode("utf-8-sig", "surrogateescape")
    return shipped.find(query.strip()).sql if re.fullmatch(r"\s*\w[\w-]*\s*", query) else query


def list_shipped(name: str | None, as_json: bool) -> None:
    if name is not None:
        query = shipped.find(name)
        print_json(query) if as_json else print_text(f"-- {query.answers}\n{query.sql}")
    elif as_json:
        print_json(shipped.queries())
    else:
        print_text(table(("NAME", "ANSWERS"), [(query.name, query.answers) for query in shipped.queries()], 100))


def _csv_cell(cell: Any) -> object:
    if cell is None or type(cell) in (int, float):
        return cell
    text = Payload(cell).text
    return f"'{text}" if _FORMULA.match(text) else text


def render(form: str, columns: Sequence[str], rows: list[list[Any]]) -> bytes:
    if form == "json":
        names: list[str] = []
        for column in columns:  # a join may give two columns one name
            name = column
            while name in names:
                name += f":{len(names) + 1}"
            names.append(name)
        return json_line([dict(zip(names, row, strict=True)) for row in rows])
    if form == "csv":
        text = io.StringIO()
        # All text is quoted, since a spreadsheet may also split at a semicolon or a tab.
        csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(map(_csv_cell, row) for row in (columns, *rows))
        return text.getvalue().encode()
    cells = [[None if cell is None else Payload(cell).text for cell in row] for row in rows]
    return table(columns, cells).encode() + b"\n"


async def sql(
    client: ControlClient, query: str, task: str | None, form: str, output: Path | None, as_json: bool
) -> None:
    if "needs_attention" in query:
        await client.entries()  # which ends the leases of dead workers
    if form == "parquet" and output is None and results().isatty():
        raise UsageError("Parquet is not for a terminal. Add -o FILE.")
    if task is not None and task not in await client.ids():
        raise NotFound(f"there is no task {task!r}. See: deadreckon list")
    if form == "parquet":
        data = await client.parquet(query, task)
    else:
        data = render(form, *await client.sql(query, task))
    if output is not None:
        output.write_bytes(data)
        written = {"file": shown(output), "format": form, "bytes": len(data)}
        print_json(written) if as_json else inform(f"wrote {len(data)} bytes to {output}")
    elif form == "table" or (form == "csv" and results().isatty()):
        print_text(data.decode().rstrip("\r\n"))
    else:
        print_bytes(data)


async def rebuild(client: ControlClient, as_json: bool) -> None:
    rebuilt = await client.ask_control(work.Reproject(), work.Reprojected)
    line = f"rebuilt the projection from {counted(rebuilt.events, 'event')} in {rebuilt.seconds:.1f} s"
    print_json(rebuilt) if as_json else print_text(line)


async def path(client: ControlClient, as_json: bool) -> None:
    await client.sql("SELECT 1")  # a projector catches up before it answers
    script = segments.folder_for(client.context.settings) / segments.VIEWS_FILE
    if not script.exists():
        raise NotFound(
            "the projector keeps its files in another home. Run this there, or start one here "
            "(deadreckon serve projector), or take a copy: deadreckon sql QUERY -o FILE.parquet"
        )
    print_json({"path": str(script)}) if as_json else print_text(str(script))
