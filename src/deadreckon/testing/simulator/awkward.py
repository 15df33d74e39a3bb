"""Tools for a service that keeps no key, lists older look-alikes, answers errors as results, and halves batches."""

from typing import Any

from deadreckon.testing.simulator import outside
from deadreckon.tools.definition import Call, Rejected, Uncertain, tool

PARTS = ("/1", "/2", "/3")
_TERMS: dict[str, Any] = {
    "timeout": outside.TIMEOUT_SECONDS,
    "error_if": {"field": "error"},
    "errors": [{"status": 429, "means": "try-later"}, {"status": 409, "means": "already-done"}],
}


def arguments(tool_name: str, text: str) -> dict[str, Any]:
    return {"texts": [text + part for part in PARTS]} if tool_name == batched.name else {"text": text}


async def _post(call: Call, *texts: str, refuses_repeats: bool = False) -> dict[str, Any]:
    service = outside.current.get()
    with service.attending(call):
        try:
            if refuses_repeats and service.took_effect(call.key):
                return {"error": {"status": 409}}
            await service.post(call, *texts, key_ttl=outside.LONG_KEY_SECONDS if refuses_repeats else None)
        except Rejected as refusal:
            return {"error": {"status": 429, "retry_after": refusal.retry_after}}
        except Uncertain:
            return {"error": {"status": 500}}
        return {"id": max(n for n, effect in enumerate(service.effects) if effect.key == call.key)}


@tool(settle_within=outside.SETTLE_SECONDS, **_TERMS)
async def by_content(call: Call, text: str) -> dict[str, Any]:
    return await _post(call, text)


@tool(settle_within=outside.SETTLE_SECONDS, batch="texts", **_TERMS)
async def batched(call: Call, texts: list[str]) -> dict[str, Any]:
    return await _post(call, *texts)


@tool(idempotent=True, **_TERMS)
async def only_once(call: Call, text: str) -> dict[str, Any]:
    return await _post(call, text, refuses_repeats=True)


def _listing(*texts: str) -> list[dict[str, Any]]:
    """Each text has been posted before, by someone else."""
    ours = [{"id": n, "text": effect.text} for n, effect in outside.current.get().visible()]
    return [*({"id": f"old {text}", "text": text} for text in texts), *ours]


by_content.lookup(match="text")(lambda text: _listing(text))
batched.lookup(match={"text": "{item}"})(lambda texts: _listing(*texts))
