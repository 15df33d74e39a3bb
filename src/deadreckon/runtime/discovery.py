"""The NATS services protocol, which `nats micro ls`, `info` and `stats` speak.

nats-py's own implementation holds on to one connection, and ours is replaced when it breaks.
"""

from collections.abc import Mapping
from datetime import UTC, datetime
from importlib import metadata
from typing import Any

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.bus import rpc
from deadreckon.bus.ports import Bus
from deadreckon.bus.service import Endpoint, Service
from deadreckon.runtime.context import Context

_PREFIX = "deadreckon-"
_CENSUS_SECONDS = 0.5


def _about(endpoint: Endpoint, *, with_stats: bool) -> dict[str, Any]:
    about: dict[str, Any] = {"name": endpoint.name, "subject": endpoint.subject, "queue_group": endpoint.queue}
    if not with_stats:
        return about | {"metadata": {}}
    about["data"] = None
    nanoseconds = int(endpoint.seconds * 1e9)
    about |= {"num_requests": endpoint.requests, "num_errors": endpoint.errors, "last_error": endpoint.last_error}
    return about | {"processing_time": nanoseconds, "average_processing_time": nanoseconds // max(1, endpoint.requests)}


async def answer_for(
    context: Context, name: str, service: Service, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED
) -> None:
    started, address = datetime.fromtimestamp(context.machine.now(), UTC), [_PREFIX + name, context.worker]
    async with context.bus.subscribe("$SRV.>") as requests:
        task_status.started()
        async for request in requests:
            _, verb, *asked = request.subject.split(".")
            if verb not in ("PING", "INFO", "STATS") or asked != address[: len(asked)]:
                continue
            reply: dict[str, Any] = {"name": address[0], "id": address[1], "version": metadata.version("deadreckon")}
            reply["type"] = f"io.nats.micro.v1.{verb.lower()}_response"
            reply["metadata"] = {"host": context.home.host, "health": context.ailment() or "ok", **service.describe()}
            if verb != "PING":
                reply["endpoints"] = [_about(each, with_stats=verb == "STATS") for each in service.endpoints]
            if verb == "STATS":
                reply["started"] = f"{started:%Y-%m-%dT%H:%M:%S.%fZ}"
            elif verb == "INFO":
                reply["description"] = f"deadreckon's {name}"
            await rpc.answer(context.bus, request, msgspec.json.encode(reply))


async def census(bus: Bus) -> list[Mapping[str, str]]:
    """Each of our services that answers."""
    replies = [msgspec.json.decode(each.data) for each in await bus.poll("$SRV.PING", b"", _CENSUS_SECONDS)]
    return [
        {"service": reply["name"].removeprefix(_PREFIX), "id": reply["id"], "version": reply["version"]}
        | reply["metadata"]
        for reply in sorted(replies, key=lambda reply: (reply["name"], reply["id"]))
        if reply["name"].startswith(_PREFIX)
    ]
