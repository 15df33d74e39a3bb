"""The ledger, as a tool that the agent can call."""

import msgspec

from deadreckon.adapters.mcp_proxy.dialect import Json
from deadreckon.client.handle import TaskHandle
from deadreckon.errors import NotFound
from deadreckon.projections.state.batches import spelt
from deadreckon.projections.views.summary import OperationSummary
from deadreckon.schemas.values import Payload, shorten

NAME = "deadreckon_ledger"
_PAGE = 40
_VALUE_CHARS = 1000
_MEANINGS = {
    "intended": "not sent",
    "attempted": "sent, no answer yet; do not repeat it",
    "unknown": "may or may not have happened; do not repeat it, and do not report it as done",
    "confirmed": "happened",
    "failed": "did not happen",
    "cancelled": "not sent",
}

DESCRIPTION: Json = {
    "name": NAME,
    "description": (
        "Lists the outside actions that were asked for through these tools, in earlier conversations too, and whether "
        "each happened. Call it after an interruption, before you do anything again."
    ),
    "inputSchema": {
        "type": "object",
        "properties": {"before": {"type": "string", "description": "An operation, such as op-41, for older ones."}},
        "additionalProperties": False,
    },
    "annotations": {"readOnlyHint": True, "openWorldHint": False},
}


def _brief(value: object) -> object:
    text = Payload(value).text
    return value if len(text) <= _VALUE_CHARS else shorten(text, _VALUE_CHARS)


def _meaning(op: OperationSummary) -> str:
    part = f"the items {spelt(op.items_done)} of {op.items}, counted from 1," if op.items_done else "a part of it"
    if op.plain_state == "partly":
        return f"{part} happened, and the rest did not; do not repeat that part"
    known = f"{part} happened; the rest " if op.partly else ""
    due = f"; a verdict is due at {op.verdict_due:%Y-%m-%d %H:%M:%S} UTC, so look again then" if op.verdict_due else ""
    return known + _MEANINGS[op.state] + due


def _row(op: OperationSummary) -> Json:
    row = {"op": op.id, "tool": op.tool, "arguments": _brief(op.args), "state": op.plain_state, "means": _meaning(op)}
    more = {"receipt": _brief(op.receipt), "undoes": op.undoes, "undone_by": op.undone_by, "duplicates": op.duplicates}
    more |= {"items_done": op.items_done, "note": op.partly and not op.items_done and op.reason}
    more |= {
        name: at and at.isoformat()
        for name, at in (("verdict_due", op.verdict_due), ("last_check_due", op.last_check_due))
    }
    return row | {name: value for name, value in more.items() if value}


async def read(task: TaskHandle, before: object) -> Json:
    """All that are in doubt, and a page of the others, without the reads."""
    try:
        actions = [op for op in (await task.show()).operations if op.effect != "none"]
    except NotFound:
        actions = []
    ids = [op.id for op in actions]
    if before and before not in ids:
        return {"content": [{"type": "text", "text": "`before` must be an op from this list"}], "isError": True}
    end = ids.index(str(before)) if before else len(ids)
    start = max(0, end - _PAGE)
    rows = [_row(op) for n, op in enumerate(actions) if start <= n < end or op.state in ("unknown", "attempted")]
    ledger = {"version": 1, "task": task.id, "operations": rows, "before": ids[start] if start else None}
    return {"content": [{"type": "text", "text": msgspec.json.encode(ledger).decode()}], "structuredContent": ledger}
