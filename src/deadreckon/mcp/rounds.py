"""Follows a request through the results that ask for input, as of 2026-07-28. All its rounds are one attempt."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from mcp import types
from mcp.shared.exceptions import MCPError
from mcp.types.methods import is_input_required
from pydantic import ValidationError

Step = Callable[[dict[str, Any]], Awaitable[dict[str, Any]]]

_MOST_ROUNDS = 100
_PAUSE_SECONDS = 0.25


class Unfinished(MCPError):
    """The request was sent, and got no final result. A server may act before it asks, so this proves nothing."""


async def _follow_up(result: dict[str, Any], ask: Step | None) -> dict[str, Any]:
    try:
        state = types.InputRequiredResult.model_validate(result).request_state
    except ValidationError as error:
        raise MCPError(types.INTERNAL_ERROR, "its questions are not valid") from error
    echo = {} if state is None else {"requestState": state}
    if not (questions := result.get("inputRequests")):
        await anyio.sleep(_PAUSE_SECONDS)
        return echo
    if ask is None:
        raise MCPError(types.INTERNAL_ERROR, "nobody answers a server's questions here")
    return echo | {"inputResponses": await ask(questions)}


async def final_result(server: str, send: Step, ask: Step | None, answer_by: float = math.inf) -> dict[str, Any]:
    """`send` takes the params that a round adds. No round begins after `answer_by`, when the attempt is given up."""
    result = await send({})
    for _ in range(_MOST_ROUNDS):
        if not is_input_required(result):
            break
        try:
            with anyio.fail_after(answer_by - anyio.current_time()):
                added = await _follow_up(result, ask)
            result = await send(added)
        except (MCPError, TimeoutError) as error:  # a refusal of this round says nothing of the earlier ones
            why = error.message if isinstance(error, MCPError) else "no answer came within the tool's timeout"
            message = f"the MCP server {server} asked for input, and the request was not completed: {why}"
            raise Unfinished(types.INTERNAL_ERROR, message) from error
    if (kind := result.get("resultType")) not in (None, "complete"):
        raise Unfinished(types.INTERNAL_ERROR, f"the MCP server {server} gave no final result, only {kind!r}")
    return result
