"""A SQL statement whose key is stored in the same transaction as its effect."""

import sys
import uuid
from collections.abc import Callable, Mapping
from contextlib import closing, suppress
from typing import Any

from deadreckon.errors import ToolError, describe
from deadreckon.tools.definition import Call, Rejected, Tool, Uncertain, tool

KEYS_TABLE = "CREATE TABLE IF NOT EXISTS deadreckon_keys (op_key VARCHAR(36) PRIMARY KEY, row_count BIGINT)"

_PLACEHOLDERS = {"qmark": "?", "format": "%s", "pyformat": "%s"}
_AUTOCOMMIT = "the connection is in autocommit mode, so key and effect would not be one transaction"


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


class _Transaction:
    def __init__(self, connection: Any) -> None:
        if _commits_by_itself(connection):
            raise Rejected(_AUTOCOMMIT)
        self._connection, self._driver = connection, _driver(connection)
        self._mark = _PLACEHOLDERS[self._driver.paramstyle]
        # DuckDB commits each statement unless told to begin, and each of its cursors is another connection.
        self._is_duckdb = self._driver.__name__.lstrip("_").startswith("duckdb")
        self._cursor = connection if self._is_duckdb else connection.cursor()
        self.statement_sent = False
        if self._is_duckdb:
            connection.begin()

    def _start_over(self) -> None:
        self._connection.rollback()
        if self._is_duckdb:
            self._connection.begin()

    def _insert(self, key: str) -> None:
        self._cursor.execute(f"INSERT INTO deadreckon_keys (op_key) VALUES ({self._mark})", [key])

    def _row_after_rollback(self, key: str) -> Any:
        self._start_over()
        self._cursor.execute(f"SELECT row_count FROM deadreckon_keys WHERE op_key = {self._mark}", [key])
        return next(iter(self._cursor.fetchall()), None)

    def _check_rollback(self) -> None:
        """Not every driver says that it commits by itself, and not every table has transactions."""
        self._insert(trial := str(uuid.uuid4()))
        if self._row_after_rollback(trial) is not None:
            self._cursor.execute(f"DELETE FROM deadreckon_keys WHERE op_key = {self._mark}", [trial])
            raise Rejected(_AUTOCOMMIT)
        self._start_over()

    def apply(self, key: str, statement: str, parameters: list[Any]) -> int:
        """Everything up to the commit. Returns how many rows it changed, or had changed under this key."""
        self._check_rollback()
        try:
            self._insert(key)  # an insert waits for a twin's open transaction, which a read would miss
        except self._driver.IntegrityError:
            if (count := self._row_after_rollback(key)[0]) is None:
                raise Uncertain("an earlier attempt's statement committed by itself, and may not have ended") from None
            return int(count)
        self.statement_sent = True
        self._cursor.execute(statement, parameters)
        columns = [column[0] for column in self._cursor.description or ()]
        rows = self._cursor.fetchall() if columns else []  # with RETURNING, SQLite counts rows as they are fetched
        count = self._cursor.rowcount
        if self._is_duckdb:
            count = rows[0][0] if rows and columns == ["Count"] else len(rows)
        update = f"UPDATE deadreckon_keys SET row_count = {self._mark} WHERE op_key = {self._mark}"
        self._cursor.execute(update, [count, key])
        return int(count)

    def is_undone(self, key: str) -> bool:
        """Rolls back. A statement that committed by itself has committed the key too."""
        with suppress(Exception):
            return self._row_after_rollback(key) is None
        return False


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
            transaction = None
            try:
                transaction = _Transaction(connection)
                count = transaction.apply(call.key, statements[statement], parameters)
            except Uncertain:
                raise
            except Exception as error:
                if transaction and not transaction.is_undone(call.key) and transaction.statement_sent:
                    raise Uncertain(f"the statement failed, and may have committed: {error}") from error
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
