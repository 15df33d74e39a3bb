"""Whether the NATS servers sync before they acknowledge. By default they do not, and a lost claim is a duplicate."""

from contextlib import suppress
from typing import Any

import msgspec

from deadreckon.bus.ports import Bus, NoResponders
from deadreckon.errors import Forbidden, Refused
from deadreckon.schemas import subjects

REMEDY = "Set sync_interval: always in its jetstream block, and restart it."
_ANSWER_SECONDS = 5.0
_OTHERS_SECONDS = 0.5

Report = dict[str, Any]


async def reports(bus: Bus) -> list[Report]:
    """One from each node, or none if this login may not ask."""
    found: list[Report] = []
    with suppress(Forbidden, NoResponders):
        found.append(msgspec.json.decode(await bus.request(subjects.SERVER_REPORT, b"", _ANSWER_SECONDS)))
        if not (data := found[0].get("data")) or data.get("disabled") or data.get("meta_cluster"):
            found += [msgspec.json.decode(m.data) for m in await bus.poll(subjects.SERVER_REPORT, b"", _OTHERS_SECONDS)]
    with_jetstream = [each for each in found if each.get("data") and not each["data"].get("disabled")]
    return [*{each["server"]["name"]: each for each in with_jetstream}.values()]


def lazy_nodes(found: list[Report]) -> list[str]:
    return [each["server"]["name"] for each in found if not each["data"].get("config", {}).get("sync_always")]


async def require(bus: Bus, *, stated: bool) -> None:
    """What we can see counts for more than what the user has stated."""
    found = await reports(bus)
    if lazy := lazy_nodes(found):
        raise Refused(
            f"the NATS server {', '.join(lazy)} acknowledges events before it syncs them, "
            f"so a power cut could make an action run twice. {REMEDY}"
        )
    if not found and not stated:
        raise Refused(
            "we cannot see whether the NATS server syncs events before it acknowledges them. By default it does not, "
            "and a power cut could then make an action run twice. Set sync_interval: always in the jetstream block of "
            "every node. Then say so: DEADRECKON_NATS_SYNC_ALWAYS=true, or nats_sync_always = true in deadreckon.toml."
        )
