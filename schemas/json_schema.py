"""JSON Schema for the public wire. `deadreckon schema --write schemas/json` refreshes the committed copy."""

from collections.abc import Mapping
from typing import Any

import msgspec

from deadreckon.schemas import asyncapi
from deadreckon.schemas.commands import COMMANDS, Reply
from deadreckon.schemas.envelope import Envelope
from deadreckon.schemas.events import BODIES
from deadreckon.schemas.signals import Live, Notice

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _event_schema(bodies: Mapping[str, type]) -> dict[str, Any]:
    (envelope, *references), definitions = msgspec.json.schema_components([Envelope, *bodies.values()])
    by_type = [
        {"if": {"properties": {"type": {"const": name}}}, "then": {"properties": {"body": reference}}}
        for name, reference in zip(bodies, references, strict=True)
    ]
    return {"allOf": [envelope, *by_type], "$defs": definitions}


def documents() -> dict[str, dict[str, Any]]:
    """Each schema, and the AsyncAPI document, by its file name."""
    plain: dict[str, type] = {f"command.{name}": kind for name, kind in COMMANDS.items()}
    plain |= {"reply": Reply, "notice": Notice, "live": Live}
    schemas = {"event": _event_schema(BODIES)} | {name: msgspec.json.schema(kind) for name, kind in plain.items()}
    return {f"{name}.json": _DIALECT | schema for name, schema in schemas.items()} | {
        "asyncapi.json": asyncapi.document()
    }
