"""What `doctor` says about the NATS servers and the stream."""

from contextlib import suppress

import msgspec

from deadreckon.errors import Forbidden
from deadreckon.host import nats_server
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Finding

_REPORT_SECONDS = 0.5


async def check(context: Context) -> list[Finding]:
    """Connecting has already refused a version or a stream that could lose events; here each node speaks for itself."""
    reports = []
    with suppress(Forbidden):
        replies = await context.bus.poll(subjects.SERVER_REPORT, b"", _REPORT_SECONDS)
        reports = [report for reply in replies if (report := msgspec.json.decode(reply.data)).get("data")]
    versions = sorted({report["server"]["ver"] for report in reports})
    old = [version for version in versions if not nats_server.is_new_enough(version)]
    lazy = [report["server"]["name"] for report in reports if not report["data"].get("config", {}).get("sync_always")]
    current, wanted = await context.log.patiently(context.log.stream.replicas)

    version = Finding("server version", "ok", ", ".join(versions) or "2.14.4 or later")
    if old:
        version = Finding("server version", "broken", f"a node runs {old[0]}. Upgrade it to 2.14.4 or later.")
    syncing = Finding("syncing", "ok", "every node syncs before it acknowledges")
    if lazy:
        remedy = "Set sync_interval: always in its jetstream block, and restart it."
        syncing = Finding("syncing", "broken", f"{', '.join(lazy)} acknowledges before it syncs. {remedy}")
    elif not reports:
        remedy = f"Check for sync_interval: always, or import {subjects.SERVER_REPORT} from the system account."
        syncing = Finding("syncing", "not enforced", f"the server does not let us see it. {remedy}")
    copies = Finding("replicas", "ok", f"{current} of {wanted} up to date")
    if current < wanted:
        copies = Finding("replicas", "broken", f"only {current} of {wanted} are up to date. Bring the node back.")
    return [version, syncing, Finding("log", "ok", "the stream's settings are safe"), copies]
