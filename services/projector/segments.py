"""The projection on disk: Parquet segments, and a manifest that names them together with the read position.

Replacing the manifest is the one commit, so each event counts once whenever the projector is killed.
A segment never changes, and outlives its place in the manifest for a while, so any DuckDB can read along.
"""

import os
import secrets
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec
from msgspec import Struct, field

from deadreckon import fault_points
from deadreckon.config.settings import Settings
from deadreckon.log import catalog
from deadreckon.projections.views.tables import TABLES, VERSION, Row
from deadreckon.schemas import limits
from deadreckon.storage import files

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

VIEWS_FILE = "views.sql"
_MANIFEST = "manifest.json"
_SEGMENTS_BEFORE_MERGING = 8
# A segment of this size is merged no more, which bounds the memory and the time of a merge.
_FULL_BYTES = 16 * limits.MIB
_SWEEP_SECONDS = 60


class Segment(Struct, frozen=True):
    file: str
    size: int
    """Of the rows that went into it, as JSON."""


class Manifest(Struct, frozen=True):
    version: int = VERSION
    seq: int = 0
    digest: str = ""
    """Of the message at `seq`, to tell this stream from another."""
    tables: dict[str, list[Segment]] = field(default_factory=dict)

    @property
    def files(self) -> set[str]:
        return {segment.file for segments in self.tables.values() for segment in segments}


def folder_for(settings: Settings) -> Path:
    return catalog.path_for(settings).parent


def connect() -> "DuckDBPyConnection":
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


def pattern(path: Path) -> str:
    """DuckDB reads a path as a glob."""
    return literal("".join(f"[{char}]" if char in "*?[" else char for char in str(path)))


@cache
def _public_views() -> str:
    return resources.files("deadreckon.projections.views").joinpath("views.sql").read_text()


class Segments:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = Manifest()
        self._swept_at = 0.0

    def load(self) -> None:
        """Take up the manifest on disk, or start from nothing if it cannot be used."""
        try:
            self.manifest = msgspec.json.decode((self.folder / _MANIFEST).read_bytes(), type=Manifest)
        except (OSError, msgspec.DecodeError):
            self.manifest = Manifest()
        if self.manifest.version != VERSION or not self.intact():
            self.discard()

    def intact(self) -> bool:
        return all((self.folder / name).exists() for name in self.manifest.files)

    def discard(self) -> None:
        """Start again from nothing."""
        self._retire(self.manifest.files)
        (self.folder / _MANIFEST).unlink(missing_ok=True)
        self.manifest = Manifest()

    def task_ids(self) -> set[str]:
        if not self.manifest.tables.get("tasks"):
            return set()
        with connect() as connection:
            query = f"SELECT DISTINCT task FROM {self._scan(self.manifest.tables['tasks'])}"
            return {task for (task,) in connection.execute(query).fetchall()}

    def tree(self, connection: "DuckDBPyConnection", root: str) -> list[str]:
        """It and the tasks below it."""
        tasks = self._current("tasks", self.manifest.tables.get("tasks", []))
        query = f"""
            WITH RECURSIVE links AS MATERIALIZED (SELECT task, parent FROM ({tasks}) WHERE parent IS NOT NULL),
            tree(id) AS (SELECT {literal(root)} UNION SELECT task FROM links JOIN tree ON parent = id)
            FROM tree"""
        return [task for (task,) in connection.execute(query).fetchall()]

    def script(self, tasks: Sequence[str] = ()) -> str:
        """SQL that defines every view over the segments as they are now, for these tasks or else for all."""
        only = f" WHERE task IN ({', '.join(map(literal, tasks))})" if tasks else ""
        lines = [
            f"-- deadreckon's projection, version {VERSION}, up to stream message {self.manifest.seq}.",
            "CREATE SCHEMA IF NOT EXISTS stored;",
        ]
        for name in TABLES:
            current = self._current(name, self.manifest.tables.get(name, []))
            lines.append(f"CREATE OR REPLACE VIEW stored.{name} AS SELECT * FROM ({current}){only};")
        return "\n".join([*lines, _public_views()])

    def publish(self) -> None:
        """Write that script for other readers."""
        path, script = self.folder / VIEWS_FILE, os.fsencode(self.script())
        if not path.exists() or path.read_bytes() != script:
            files.write_file(path, script, durable=False)

    def _scan(self, segments: list[Segment]) -> str:
        paths = ", ".join(pattern(self.folder / segment.file) for segment in segments)
        return f"read_parquet([{paths}], hive_partitioning = false)"

    def _current(self, name: str, segments: list[Segment]) -> str:
        table = TABLES[name]
        if not segments:
            nothing = ", ".join(f'NULL::{kind} AS "{column}"' for column, kind in table.columns.items())
            return f"SELECT {nothing} LIMIT 0"
        scan, key = self._scan(segments), ", ".join(table.key)
        if not key or len(segments) == 1:
            return f"SELECT * FROM {scan}"
        # Only keys are held in memory; a window would hold whole rows.
        newest = f"SELECT {key}, max(seq) AS seq FROM {scan} GROUP BY ALL"
        return f"SELECT * FROM {scan} SEMI JOIN ({newest}) USING ({key}, seq)"

    @fault_points.around("projection")
    def commit(self, rows: dict[str, list[Row]], seq: int, digest: str, erased: Sequence[str] = ()) -> None:
        """Every earlier row of an `erased` task goes."""
        files.make_folder(self.folder)
        tables = dict(self.manifest.tables)
        with connect() as connection:
            for name in [name for name in tables if erased]:
                tables[name] = [self._without(connection, name, segment, erased) for segment in tables[name]]
            for name, new_rows in rows.items():
                if new_rows:
                    segments = [*tables.get(name, ()), self._ingest(connection, name, new_rows)]
                    tables[name] = self._merged(connection, name, segments)
        manifest = Manifest(VERSION, seq, digest, tables)
        self._retire(self.manifest.files - manifest.files)
        if erased:  # before the commit, so that a kill may cost a rebuild but cannot leave the task's text behind
            self._sweep(manifest, 0)
        files.write_file(self.folder / _MANIFEST, msgspec.json.encode(manifest))
        self.manifest = manifest
        if abs(time.time() - self._swept_at) > _SWEEP_SECONDS:
            self._sweep(manifest, limits.SQL_SEGMENT_GRACE_SECONDS)

    def _retire(self, names: set[str]) -> None:
        """A segment's grace runs from its modification time."""
        for name in names:
            with suppress(FileNotFoundError):
                os.utime(self.folder / name)

    def _sweep(self, manifest: Manifest, grace: float) -> None:
        self._swept_at = time.time()
        kept = {_MANIFEST, VIEWS_FILE, catalog.FILE} if grace else {_MANIFEST, VIEWS_FILE}
        for name in set(os.listdir(self.folder)) - manifest.files - kept:
            with suppress(FileNotFoundError):
                if not grace or (self.folder / name).stat().st_mtime < self._swept_at - grace:
                    (self.folder / name).unlink()

    def _without(self, connection: "DuckDBPyConnection", name: str, segment: Segment, tasks: Sequence[str]) -> Segment:
        scan, theirs = self._scan([segment]), f"task IN ({', '.join(map(literal, tasks))})"
        if connection.execute(f"SELECT 1 FROM {scan} WHERE {theirs} LIMIT 1").fetchone() is None:
            return segment
        return self._write(connection, name, f"FROM {scan} WHERE NOT {theirs}", segment.size)

    def _ingest(self, connection: "DuckDBPyConnection", name: str, rows: list[Row]) -> Segment:
        staged = self.folder / "staged.json"  # by far the quickest way in
        kinds = TABLES[name].columns
        times = [column for column, kind in kinds.items() if kind == "TIMESTAMP"]
        columns = ", ".join(f"'{column}': '{'DOUBLE' if column in times else kinds[column]}'" for column in kinds)
        values = ", ".join(
            f'try(make_timestamp(("{c}" * 1e6)::BIGINT)) AS "{c}"' if c in times else f'"{c}"' for c in kinds
        )
        # Unstructured, because a body is stored as it came and may hold line breaks between its tokens.
        options = f"format = 'unstructured', records = true, columns = {{{columns}}}, hive_partitioning = false"
        try:
            size = staged.write_bytes(msgspec.json.Encoder().encode_lines(rows))
            return self._write(connection, name, f"SELECT {values} FROM read_json({pattern(staged)}, {options})", size)
        finally:
            staged.unlink(missing_ok=True)

    def _merged(self, connection: "DuckDBPyConnection", name: str, segments: list[Segment]) -> list[Segment]:
        """Merge the small, recent segments, so that a row is rewritten only a few times in its life."""
        start = max((i + 1 for i, segment in enumerate(segments) if segment.size >= _FULL_BYTES), default=0)
        if len(segments) - start <= _SEGMENTS_BEFORE_MERGING:
            return segments
        first = len(segments) - 2
        while first > start and segments[first - 1].size <= 4 * sum(segment.size for segment in segments[first:]):
            first -= 1
        recent = segments[first:]
        merged = self._write(connection, name, self._current(name, recent), sum(segment.size for segment in recent))
        return [*segments[:first], merged]

    @fault_points.around("segment")
    def _write(self, connection: "DuckDBPyConnection", name: str, select: str, size: int) -> Segment:
        path = self.folder / f"{name}-{secrets.token_hex(6)}.parquet"
        options = "FORMAT parquet, COMPRESSION zstd, COMPRESSION_LEVEL 1"
        connection.execute(f"COPY ({select}) TO {literal(path)} ({options})")
        with open(path, "rb") as file:
            files.sync(file.fileno())
        return Segment(path.name, size)
