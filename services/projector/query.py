"""Runs a user's SQL: one SELECT, on a connection of its own, within limits."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.schemas import limits
from deadreckon.schemas.work import Query, Rows
from deadreckon.services.projector.segments import Segments, connect, literal, pattern
from deadreckon.storage.jsonable import jsonable

_VIEWS = "The views are events, tasks, operations, attempts, messages, snapshots, recoveries and more (SHOW TABLES)."
_WATCH_SECONDS = 0.05


def run(segments: Segments, request: Query) -> Rows:
    export = segments.folder / "export"
    export.unlink(missing_ok=True)  # left by a kill
    with connect() as connection:
        try:
            # With access to its own folder, any other statement could overwrite the projection.
            statements = connection.extract_statements(request.sql)
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise UsageError(f"sql takes exactly one SELECT. {_VIEWS}")
            _define_views(connection, segments, request.task)
            with _within_limits(connection, export):
                if not request.parquet:
                    return _fetch(connection.execute(request.sql))
                select = f"FROM query({literal(request.sql)})"
                connection.execute(f"COPY ({select}) TO {literal(export)} (FORMAT parquet, COMPRESSION zstd)")
                _check_size(export.stat().st_size)
                return Rows(parquet=export.read_bytes())
        except duckdb.OutOfMemoryException as error:
            limit = limits.SQL_MEMORY_BYTES // limits.MIB
            raise UsageError(f"the query needs more than the limit of {limit} MiB of memory. Narrow it.") from error
        except duckdb.Error as error:
            hint = f"\n{_VIEWS}" if isinstance(error, duckdb.CatalogException) else ""
            raise UsageError(f"{error}{hint}") from error
        finally:
            export.unlink(missing_ok=True)


def _define_views(connection: duckdb.DuckDBPyConnection, segments: Segments, task: str | None) -> None:
    connection.execute("SET TimeZone = 'UTC'; SET parquet_metadata_cache = true")
    try:
        connection.execute(segments.script(() if task is None else segments.tree(connection, task)))
    except duckdb.Error as error:
        remedy = "Run: deadreckon projections rebuild"
        raise DeadreckonError(f"the projection cannot be read ({error}). {remedy}") from error
    connection.execute(f"SET allowed_directories = [{literal(segments.folder)}, {pattern(segments.folder)}]")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")


def _check_size(size: int) -> None:
    if size > limits.SQL_RESULT_BYTES:
        raise UsageError(f"the result is past the limit of {limits.SQL_RESULT_BYTES} bytes. Add a LIMIT.")


@contextmanager
def _within_limits(connection: duckdb.DuckDBPyConnection, export: Path) -> Iterator[None]:
    done, deadline, exported = threading.Event(), time.monotonic() + limits.SQL_SECONDS, 0

    def watch() -> None:
        nonlocal exported
        while not done.wait(_WATCH_SECONDS):
            with suppress(FileNotFoundError):
                exported = export.stat().st_size
            if time.monotonic() > deadline or exported > limits.SQL_RESULT_BYTES:
                connection.interrupt()

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    except duckdb.Error as error:  # an interrupt between two fetches is reported as another kind
        _check_size(exported)
        if time.monotonic() > deadline:
            raise UsageError(f"the query ran past the limit of {limits.SQL_SECONDS} s. Narrow it.") from error
        raise
    finally:
        done.set()
        watcher.join()


def _cell(value: Any, kind: str) -> Any:
    if kind == "JSON" and isinstance(value, str):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return value
    return float(value) if kind.startswith("DECIMAL") and value is not None else jsonable(value)


def _fetch(result: duckdb.DuckDBPyConnection) -> Rows:
    columns = tuple(column[0] for column in result.description)
    kinds = [str(column[1]) for column in result.description]
    encoded, size = [], 0
    while rows := result.fetchmany(256):
        for row in rows:
            encoded.append(msgspec.json.encode([_cell(value, kind) for value, kind in zip(row, kinds, strict=True)]))
            size += len(encoded[-1])
        _check_size(size)
    return Rows(columns, b"[" + b",".join(encoded) + b"]")
