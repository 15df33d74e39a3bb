"""A worker's sessions with its servers. They outlive any one call, so they have a loop of their own."""

import asyncio
import os
import tempfile
import threading
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, TextIO, TypeVar

import anyio
import msgspec
from mcp import Client, ClientSession, MCPError, types

from deadreckon.errors import DeadreckonError, ToolError, describe, first_error
from deadreckon.mcp import contracts, results, rounds, transports
from deadreckon.mcp.schemas import Schema, without
from deadreckon.projections.decide.error_meanings import status_of
from deadreckon.schemas.addresses import without_login
from deadreckon.schemas.mcp import McpServer, McpTool
from deadreckon.tools.definition import ErrorReply, Rejected, Uncertain
from deadreckon.tools.dynamic import DynamicTool

T = TypeVar("T")

_LAST_WORDS_BYTES = 600
_RETRY_SECONDS = 1.0


def _cause(error: BaseException) -> str:
    error = first_error(error)
    if isinstance(error, MCPError):
        return error.message + (f" ({error.__cause__})" if error.__cause__ and str(error.__cause__) else "")
    return str(error) if isinstance(error, DeadreckonError) else describe(error)


def _last_words(stderr: TextIO) -> str:
    size = os.fstat(stderr.fileno()).st_size
    tail = os.pread(stderr.fileno(), _LAST_WORDS_BYTES, max(0, size - _LAST_WORDS_BYTES))
    return f" It printed: {' '.join(tail.decode(errors='replace').split())}" if tail.strip() else ""


class _ServerSession:
    """One session, and for stdio one process. Once retired, it takes no new call."""

    def __init__(self, name: str, server: McpServer) -> None:
        self._name, self._server = name, server
        self._session: ClientSession | None = None
        self._failure = f"the session with [mcp.{name}] has ended"
        self._calls, self._settled = 0, asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + server.start_timeout)
        self.listed: list[types.Tool] = []
        self.schemas: dict[str, Schema] = {}
        """As the server gave them before its last call."""
        self.retired = False
        self.held = asyncio.create_task(self._hold())

    async def _hold(self) -> None:
        name, server = self._name, self._server
        cause = f"it did not answer within start_timeout, {server.start_timeout:g} s"
        with tempfile.TemporaryFile("a+") as stderr:
            try:
                with self._scope:
                    streams = transports.transport(name, server, stderr=stderr)
                    # A result that breaks its own schema still proves that the call happened.
                    async with Client(streams, cache=None, validate_tool_results=False) as client:
                        self.listed = await transports.list_tools(client.session)
                        self._scope.deadline, self._session = float("inf"), client.session
                        self._settled.set()
                        await anyio.sleep_forever()
            except Exception as error:
                cause = _cause(error)
            finally:
                what = f"{server.command} does not start"
                what = what if server.url is None else f"{without_login(server.url)} does not answer as an MCP server"
                if self._session is None:
                    named = cause.startswith(f"[mcp.{name}]")
                    self._failure = cause if named else f"[mcp.{name}]: {what}: {cause}.{_last_words(stderr)}"
                self.retired = True
                self._settled.set()

    async def opened(self) -> ClientSession:
        await self._settled.wait()
        if self._session is None:
            raise ToolError(self._failure)
        return self._session

    async def answers(self) -> bool:
        with suppress(Exception), anyio.move_on_after(self._server.start_timeout):
            page = await (await self.opened()).list_tools()  # every revision of the protocol has this, unlike ping
            self.schemas |= {tool.name: tool.input_schema for tool in page.tools}
            return not self.retired
        return False

    async def call(self, name: str, arguments: dict[str, Any], meta: Any) -> types.CallToolResult:
        if self.retired or self._session is None:
            raise Rejected(f"nothing was sent: {self._failure}", retry_after=0)
        session = self._session

        async def one_round(added: dict[str, Any]) -> dict[str, Any]:
            # Not Client.call_tool, which sends the call again after some answers.
            state = added.get("requestState")
            result = await session.call_tool(name, arguments, meta=meta, request_state=state, allow_input_required=True)
            return result.model_dump(by_alias=True, exclude_unset=True)

        self._calls += 1
        try:
            return types.CallToolResult.model_validate(await rounds.final_result(self._name, one_round, None))
        finally:
            self._calls -= 1
            if self.retired:
                self.retire()

    def retire(self) -> None:
        """Other tasks' calls may finish first."""
        self.retired = True
        if not self._calls:
            self._scope.cancel()

    async def end(self, *, now: bool = False) -> None:
        self.retire()
        if now:
            self._scope.cancel()
        await asyncio.wait([self.held])


class Sessions:
    """For use from any thread and any loop."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._current: dict[bytes, _ServerSession] = {}
        self._links: list[_ServerSession] = []
        self._closed = False

    async def _there(self, work: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))

    async def _link(self, name: str, server: McpServer) -> _ServerSession:
        """A session is tried before it is used: a call that is sent to a dead server would be unknown for nothing."""
        key = msgspec.json.encode([name, server])
        if (link := self._current.get(key)) is not None and not link.retired:
            if await link.answers():
                return link
            link.retire()
        if self._closed:
            raise ToolError("the worker is ending")
        if (link := self._current.get(key)) is None or link.retired:
            link = self._current[key] = _ServerSession(name, server)
            self._links = [link, *(each for each in self._links if not each.held.done())]
        await link.opened()
        return link

    async def _call(
        self, name: str, server: McpServer, tool: str, arguments: dict[str, Any], meta: dict[str, Any] | None
    ) -> types.CallToolResult:
        try:
            link = await self._there(self._link(name, server))
        except ToolError as error:
            raise Rejected(f"nothing was sent: {error}", retry_after=_RETRY_SECONDS) from error
        try:
            return await self._there(link.call(tool, arguments, meta))
        except BaseException as error:
            answered = isinstance(error, MCPError) and results.is_answer(error)
            if server.command is not None and not answered and not isinstance(error, Rejected):
                # The attempt counts as over once we return, and until its process is gone it may still act.
                with anyio.CancelScope(shield=True):
                    await self._there(link.end())
            if isinstance(error, MCPError) and answered:
                said = f"the MCP server {name} answered with an error: {_cause(error)}"
                reply = results.reply_of_error(error)
                raise ErrorReply(reply._replace(text=said, status=status_of(reply))) from error
            if isinstance(error, rounds.Unfinished):
                raise Uncertain(error.message) from error
            if isinstance(error, MCPError):
                raise Uncertain(f"the MCP server {name} gave no answer: {_cause(error)}") from error
            raise

    def listed(self, name: str, server: McpServer) -> list[types.Tool]:
        """Starts the server, if need be. It blocks."""
        return asyncio.run_coroutine_threadsafe(self._link(name, server), self._loop).result().listed

    def tools(self, name: str, server: McpServer) -> list[DynamicTool]:
        tools = contracts.make_tools(name, server, self.listed(name, server), partial(self._call, name, server))
        for own_name, tool in tools.items():
            tool.latest_schema = partial(self._latest_schema, name, server, own_name)
        return list(tools.values())

    def _latest_schema(self, name: str, server: McpServer, tool: str) -> Schema | None:
        link = self._current[msgspec.json.encode([name, server])]
        schema = link.schemas.get(tool) or next((each.input_schema for each in link.listed if each.name == tool), None)
        return schema and without(schema, server.tools.get(tool, McpTool()).key_argument)

    def close(self) -> None:
        """Ends every server that was started. It blocks."""

        async def end_all() -> None:
            self._closed = True
            await asyncio.gather(*(link.end(now=True) for link in self._links))

        asyncio.run_coroutine_threadsafe(end_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()
