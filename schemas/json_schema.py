"""The public wire as JSON Schema and AsyncAPI 3. `deadreckon schema --write schemas/json` refreshes the copy in Git."""

from collections.abc import Mapping
from typing import Any

import msgspec

from deadreckon.schemas import subjects
from deadreckon.schemas.commands import COMMANDS, Reply
from deadreckon.schemas.envelope import FORMAT_VERSION, Envelope
from deadreckon.schemas.events import BODIES
from deadreckon.schemas.signals import Live, Notice

Json = dict[str, Any]

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def _event_schema(bodies: Mapping[str, type]) -> Json:
    (envelope, *references), definitions = msgspec.json.schema_components([Envelope, *bodies.values()])
    by_type = [
        {"if": {"properties": {"type": {"const": name}}}, "then": {"properties": {"body": reference}}}
        for name, reference in zip(bodies, references, strict=True)
    ]
    return {"allOf": [envelope, *by_type], "$defs": definitions}


def documents() -> dict[str, Json]:
    """Each schema, and the AsyncAPI document, by its file name."""
    plain: dict[str, type] = {f"command.{name}": kind for name, kind in COMMANDS.items()}
    plain |= {"reply": Reply, "notice": Notice, "live": Live}
    schemas = {"event": _event_schema(BODIES)} | {name: msgspec.json.schema(kind) for name, kind in plain.items()}
    return {f"{name}.json": _DIALECT | schema for name, schema in schemas.items()} | {"asyncapi.json": asyncapi()}


def _ref(*path: str) -> Json:
    return {"$ref": "/".join(("#", *path))}


def _channel(address: str | None, payloads: dict[str, Json], **parameters: str) -> Json:
    channel: Json = {"address": address, "messages": {name: {"payload": each} for name, each in payloads.items()}}
    described = {name: {"description": text} for name, text in parameters.items()}
    return channel | ({"parameters": described} if described else {})


def _operation(action: str, channel: str, summary: str, reply: str | None = None) -> Json:
    operation = {"action": action, "channel": _ref("channels", channel), "summary": summary}
    return operation | ({"reply": {"channel": _ref("channels", reply)}} if reply else {})


def asyncapi() -> Json:
    """Its operations are those of deadreckon, as a client sees it."""
    kinds: list[type] = [*COMMANDS.values(), *BODIES.values(), Reply, Envelope, Notice, Live]
    references, schemas = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    of = dict(zip(kinds, references, strict=True))
    events = {
        name: {"allOf": [of[Envelope], {"properties": {"type": {"const": name}, "body": of[kind]}}]}
        for name, kind in BODIES.items()
    }
    task, empty = "The task's id.", {"empty": {"type": "string", "maxLength": 0}}
    position = {"seq": {"type": "integer"}, "next_by_subj": {"type": "string"}, "batch": {"type": "integer"}}
    channels = {name: _channel(subjects.command(name), {name: of[kind]}) for name, kind in COMMANDS.items()} | {
        "reply": _channel(None, {"reply": of[Reply]}),
        "committed": _channel(subjects.committed("{task}"), events, task=task),
        "read": _channel(
            subjects.stream_api("DIRECT.GET", imported=True),
            {"position": {"type": "object", "properties": position, "required": ["seq", "next_by_subj"]}},
        ),
        "page": _channel(None, {"event": of[Envelope], "end": empty["empty"]}),
        "notice": _channel(
            subjects.notice("{kind}", "{task}"), {"notice": of[Notice]}, kind="What happened.", task=task
        ),
        "live": _channel(subjects.live("{task}"), {"live": of[Live]}, task=task),
        "heartbeat": _channel(
            subjects.heartbeat(subjects.outside_worker("{login}", "{worker}")),
            empty,
            login="The id of the worker's token.",
            worker="The name that it gives to acquire.",
        ),
        "alive": _channel(None, empty),
    }
    operations = {name: _operation("receive", name, f"The command {name}.", "reply") for name in COMMANDS} | {
        "committed": _operation("send", "committed", "Each event, once it is stored."),
        "read": _operation("receive", "read", "JetStream's direct get: stored events from a position on.", "page"),
        "notice": _operation("send", "notice", "An alert, which is not stored."),
        "live": _operation("send", "live", "Replies as they stream, and progress."),
        "heartbeat": _operation("send", "heartbeat", "Asks whether a lease's holder is still there.", "alive"),
    }
    for name in ("committed", "notice", "live"):
        login = {"login": {"description": "The id of a token that sees only its own tasks."}}
        channels[f"own-{name}"] = channels[name] | {
            "address": subjects.under(subjects.own_feeds("{login}"), channels[name]["address"]),
            "parameters": login | channels[name]["parameters"],
        }
        operations[f"own-{name}"] = _operation("send", f"own-{name}", f"As {name}, for the token's own tasks.")
    server = {"host": "{address}", "protocol": "nats", "variables": {"address": {"default": "127.0.0.1:4222"}}}
    return {
        "asyncapi": "3.0.0",
        "info": {
            "title": "deadreckon",
            "version": str(FORMAT_VERSION),
            "description": "See docs/reference/protocol.md.",
        },
        "defaultContentType": "application/json",
        "servers": {"nats": server},
        "channels": channels,
        "operations": operations,
        "components": {"schemas": schemas},
    }
