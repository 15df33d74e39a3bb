"""The projection on disk: Parquet segments, and a manifest that names them together with the read position.

Replacing the manifest is the one commit, so each event counts once whenever the projector is killed.
No process holds a lock on a segment, so any DuckDB can read them.
"""

import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct, field

from deadreckon.projections.tables import TABLES, VERSION, Row
from deadreckon.schemas import limits
from deadreckon.storage import files

if TYPE_CHECKING:
    import duckdb

_SEGMENTS_BEFORE_MERGING = 8
_MANIFEST = "manifest.json"


class Segment(Struct, frozen=True):
    file: str
    rows: int


class Manifest(Struct, frozen=True):
    version: int = VERSION
    seq: int = 0
    digest: str = ""
    """Of the message at `seq`, to tell this stream from another."""
    tables: dict[str, list[Segment]] = field(default_factory=dict)


def connect() -> "duckdb.DuckDBPyConnection":
    import duckdb  # slow to import, and not needed until there are rows

    return duckdb.connect(
        config={
            "autoinstall_known_extensions": False,
            "autoload_known_extensions": False,
            "python_enable_replacements": False,
            "memory_limit": f"{limits.SQL_MEMORY_BYTES}B",
            "temp_directory": "",
        }
    )


def literal(text: object) -> str:
    return "'" + str(text).replace("'", "''") + "'"


def _pattern(path: Path) -> str:
    """DuckDB reads a path as a glob."""
    return literal("".join(f"[{char}]" if char in "*?[" else char for char in str(path)))


class Segments:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest()

    def load(self) -> None:
        """Take up the manifest on disk, or start from nothing if it cannot be used."""
        try:
            self.manifest = msgspec.json.decode((self.folder / _MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            self.manifest = Manifest()
        if self.manifest.version != VERSION or not self.intact():
            self.manifest = Manifest()

    def _files(self) -> set[str]:
        return {segment.file for segments in self.manifest.tables.values() for segment in segments}

    def intact(self) -> bool:
        return all((self.folder / name).exists() for name in self._files())

    def select(self, name: str, segments: list[Segment] | None = None) -> str:
        """SQL for a table's current rows."""
        table, segments = TABLES[name], self.manifest.tables.get(name) if segments is None else segments
        if not segments:
            return (
                "SELECT "
                + ", ".join(f'NULL::{kind} AS "{column}"' for column, kind in table.columns.items())
                + " LIMIT 0"
            )
        paths = ", ".join(_pattern(self.folder / segment.file) for segment in segments)
        newest = f" QUALIFY row_number() OVER (PARTITION BY {', '.join(table.key)} ORDER BY seq DESC) = 1"
        return f"SELECT * FROM read_parquet([{paths}], hive_partitioning = false)" + (newest if table.key else "")

    def commit(self, rows: dict[str, list[Row]], seq: int, digest: str, erased: Sequence[str] = ()) -> None:
        """Every earlier row of an `erased` task goes."""
        files.make_folder(self.folder)
        tables = dict(self.manifest.tables)
        with connect() as connection:
            for name in [name for name in tables if erased]:
                others = f"FROM ({self.select(name)}) WHERE task NOT IN ({', '.join(map(literal, erased))})"
                tables[name] = [self._write(connection, name, others, sum(each.rows for each in tables[name]))]
            for name, new_rows in rows.items():
                if new_rows:
                    segments = [*tables.get(name, ()), self._ingest(connection, name, new_rows)]
                    tables[name] = self._merged(connection, name, segments)
        manifest = Manifest(VERSION, seq, digest, tables)
        files.write_file(self.folder / _MANIFEST, msgspec.json.encode(manifest))
        self.manifest = manifest
        for name in set(os.listdir(self.folder)) - self._files() - {_MANIFEST}:
            (self.folder / name).unlink(missing_ok=True)

    def _ingest(self, connection: "duckdb.DuckDBPyConnection", name: str, rows: list[Row]) -> Segment:
        staged = self.folder / "staged.ndjson"  # by far the quickest way in
        encoder = msgspec.json.Encoder()
        # A body is stored as it came, and may hold line breaks between its tokens.
        staged.write_bytes(b"\n".join(encoder.encode(row).replace(b"\n", b" ") for row in rows))
        columns = ", ".join(f"{literal(column)}: {literal(kind)}" for column, kind in TABLES[name].columns.items())
        source = f"read_ndjson({_pattern(staged)}, columns = {{{columns}}}, hive_partitioning = false)"
        return self._write(connection, name, f"SELECT * FROM {source}", len(rows))

    def _merged(self, connection: "duckdb.DuckDBPyConnection", name: str, segments: list[Segment]) -> list[Segment]:
        """Merge the small, recent segments, so that a row is rewritten only a few times in its life."""
        if len(segments) <= _SEGMENTS_BEFORE_MERGING:
            return segments
        first = len(segments) - 2
        while first > 0 and segments[first - 1].rows <= 4 * sum(segment.rows for segment in segments[first:]):
            first -= 1
        recent = segments[first:]
        return [
            *segments[:first],
            self._write(connection, name, self.select(name, recent), sum(s.rows for s in recent)),
        ]

    def _write(self, connection: "duckdb.DuckDBPyConnection", name: str, select: str, rows: int) -> Segment:
        path = self.folder / f"{name}-{secrets.token_hex(6)}.parquet"
        connection.execute(f"COPY ({select}) TO {literal(path)} (FORMAT parquet, COMPRESSION zstd)")
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        return Segment(path.name, rows)
