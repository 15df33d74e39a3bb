"""A SQL statement whose key is stored in the same transaction as its effect."""

import sys
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from deadreckon.errors import ToolError, describe
from deadreckon.tools import Call, Rejected, Tool, tool

KEYS_TABLE = "CREATE TABLE IF NOT EXISTS deadreckon_keys (op_key VARCHAR(36) PRIMARY KEY, row_count BIGINT)"

_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s"}


def _driver(connection: Any) -> Any:
    """The DB-API module behind a connection."""
    for kind in type(connection).__mro__:
        module = kind.__module__
        while module:
            if getattr(sys.modules.get(module), "paramstyle", None) in _PLACEHOLDERS:
                return sys.modules[module]
            module = module.rpartition(".")[0]
    raise Rejected("the connection is not from a DB-API driver that takes ? or %s")


def _commits_by_itself(connection: Any) -> bool:
    autocommit = getattr(connection, "autocommit", None)
    if callable(getattr(connection, "get_autocommit", None)):
        autocommit = connection.get_autocommit()
    is_sqlite = _driver(connection).__name__.startswith("sqlite3")
    return autocommit is True or (is_sqlite and autocommit is not False and connection.isolation_level is None)


def _apply(connection: Any, key: str, statement: str, parameters: list[Any]) -> int:
    """Everything up to the commit. Returns how many rows it changed, or had changed under this key."""
    if _commits_by_itself(connection):
        raise Rejected("the connection is in autocommit mode, so key and effect would not be one transaction")
    driver, cursor = _driver(connection), connection.cursor()
    mark = _PLACEHOLDERS[driver.paramstyle]
    try:
        # An insert waits for a twin's open transaction, which a read would miss.
        cursor.execute(f"INSERT INTO deadreckon_keys (op_key) VALUES ({mark})", [key])
    except driver.IntegrityError:
        connection.rollback()
        cursor.execute(f"SELECT row_count FROM deadreckon_keys WHERE op_key = {mark}", [key])
        return int(cursor.fetchone()[0])
    cursor.execute(statement, parameters)
    if cursor.description:  # with RETURNING, SQLite counts rows only as they are fetched
        cursor.fetchall()
    count = int(cursor.rowcount)
    cursor.execute(f"UPDATE deadreckon_keys SET row_count = {mark} WHERE op_key = {mark}", [count, key])
    return count


def sql_write(
    connect: Callable[[], Any],
    statements: Mapping[str, str],
    *,
    key_ttl: float = 30 * 86_400,
    approval: bool = False,
    name: str = "sql_write",
) -> Tool[..., Any]:
    """The model picks one of your statements and gives its parameters; it never writes SQL.

    Create the table of `KEYS_TABLE` once. `key_ttl` is how long you keep its rows.
    """
    if not statements:
        raise ToolError(f"{name}: name at least one statement")
    description = "Run one of these statements:\n" + "\n".join(f"{label}: {sql}" for label, sql in statements.items())

    @tool(effect="external", key_ttl=key_ttl, approval=approval, name=name, description=description)
    def write(call: Call, statement: str, parameters: list[str | int | float | bool | None]) -> dict[str, int]:
        if statement not in statements:
            raise Rejected(f"the statements are: {', '.join(statements)}")
        try:
            connection = connect()
        except Exception as error:
            raise Rejected(f"no connection was made: {describe(error)}", retry_after=0) from error
        with closing(connection):
            try:
                count = _apply(connection, call.key, statements[statement], parameters)
            except Exception as error:
                with suppress(Exception):
                    connection.rollback()
                hint = f" Create the table with: {KEYS_TABLE}" if "deadreckon_keys" in str(error) else ""
                raise Rejected(f"nothing was committed: {error}.{hint}") from error
            connection.commit()
        return {"rows": count}

    return write.declare(
        permits=f"run the statements {', '.join(statements)}",
        revoked_by="the database's administrator",
        activity_log="the table deadreckon_keys, by the operation's key",
        route="restore_separately",
    )
