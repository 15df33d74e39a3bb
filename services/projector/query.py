"""Runs a user's SQL: one SELECT, on a connection of its own, within limits."""

import threading
from importlib import resources
from typing import Any

import duckdb
import msgspec

from deadreckon.errors import UsageError
from deadreckon.projections.tables import TABLES
from deadreckon.schemas import limits
from deadreckon.schemas.work import Rows
from deadreckon.services.projector.segments import Segments, connect, literal
from deadreckon.storage.jsonable import jsonable

_VIEWS = "events, tasks, operations, attempts, messages, snapshots, recoveries and more (SHOW TABLES)"


def _open(segments: Segments) -> duckdb.DuckDBPyConnection:
    connection = connect()
    connection.execute("SET TimeZone = 'UTC'; CREATE SCHEMA stored")
    for name in TABLES:
        connection.execute(f"CREATE VIEW stored.{name} AS {segments.select(name)}")
    connection.execute(resources.files("deadreckon.projections").joinpath("views.sql").read_text())
    connection.execute(f"SET allowed_directories = [{literal(segments.folder)}]")
    connection.execute("SET enable_external_access = false; SET lock_configuration = true")
    return connection


def _cell(value: Any, kind: str) -> Any:
    if kind == "JSON" and isinstance(value, str):
        try:
            return msgspec.json.decode(value)
        except (msgspec.DecodeError, RecursionError):
            return value
    return float(value) if kind.startswith("DECIMAL") and value is not None else jsonable(value)


def run(segments: Segments, sql: str) -> Rows:
    with _open(segments) as connection:
        timer = threading.Timer(limits.SQL_SECONDS, connection.interrupt)
        timer.daemon = True
        timer.start()
        try:
            statements = connection.extract_statements(sql)
            # With access to its own folder, any other statement could overwrite the projection.
            if len(statements) != 1 or statements[0].type != duckdb.StatementType.SELECT:
                raise UsageError(f"sql takes exactly one SELECT. The views are: {_VIEWS}.")
            return _fetch(connection.execute(sql))
        except duckdb.InterruptException as error:
            raise UsageError(f"the query ran past the limit of {limits.SQL_SECONDS} s. Narrow it.") from error
        except duckdb.Error as error:
            hint = f"\nThe views are: {_VIEWS}." if isinstance(error, duckdb.CatalogException) else ""
            raise UsageError(f"{error}{hint}") from error
        finally:
            timer.cancel()


def _fetch(result: duckdb.DuckDBPyConnection) -> Rows:
    columns, kinds = (
        tuple(column[0] for column in result.description),
        [str(column[1]) for column in result.description],
    )
    encoded, size = [], 0
    while rows := result.fetchmany(256):
        for row in rows:
            encoded.append(msgspec.json.encode([_cell(value, kind) for value, kind in zip(row, kinds, strict=True)]))
            size += len(encoded[-1])
        if size > limits.SQL_RESULT_BYTES:
            raise UsageError(f"the result is past the limit of {limits.SQL_RESULT_BYTES} bytes. Add a LIMIT.")
    return Rows(columns, b"[" + b",".join(encoded) + b"]")
