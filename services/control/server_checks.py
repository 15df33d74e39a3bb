"""What `doctor` says about the NATS servers and the stream."""

from deadreckon.bus import syncing
from deadreckon.host import nats_blocks, nats_server
from deadreckon.log import catalog
from deadreckon.runtime import survey
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Finding


async def check(context: Context) -> list[Finding]:
    """Connecting has already refused a version or a stream that could lose events; here each node speaks for itself."""
    reports = await syncing.reports(context.bus)
    versions = sorted({report["server"]["ver"] for report in reports})
    old = [version for version in versions if not nats_server.is_new_enough(version)]
    current, wanted = await context.log.until_answered(context.log.stream.replicas)

    version = Finding("server version", "ok", ", ".join(versions) or "2.14.4 or later")
    if old:
        version = Finding("server version", "broken", f"a node runs {old[0]}. Upgrade it to 2.14.4 or later.")
    syncs = Finding("syncing", "ok", "every node syncs before it acknowledges")
    if lazy := syncing.lazy_nodes(reports):
        syncs = Finding("syncing", "broken", f"{', '.join(lazy)} acknowledges before it syncs. {syncing.REMEDY}")
    elif not reports:
        remedy = f"To have it checked, import {subjects.SERVER_REPORT} from the system account."
        syncs = Finding("syncing", "not enforced", f"we cannot see it, and rely on nats_sync_always. {remedy}")
    copies = Finding("replicas", "ok", f"{current} of {wanted} up to date")
    if current < wanted:
        copies = Finding("replicas", "broken", f"only {current} of {wanted} are up to date. Bring the node back.")
    return [version, syncs, Finding("log", "ok", "the stream's settings are safe"), copies, *await _history(context)]


async def _history(context: Context) -> list[Finding]:
    log = context.log
    await survey.survey(log, adopt=True, thorough=True)
    entries = await catalog.current(log, catalog.path_for(context.settings))
    findings = []
    for item in (item for _, entry in sorted(entries.items()) for item in entry.items(context.machine.now())):
        if item.kind == "log" or (item.kind == "held" and item.commands[0].startswith("deadreckon repair")):
            facts = "; ".join((item.text, *item.evidence[-5:]))
            remedy = f"Restore a backup, or check the outside services and then: {item.commands[0]}"
            findings.append(Finding("history", "broken", f"{item.task}: {facts}. {remedy}"))
    findings = findings or [Finding("history", "ok", "no task lacks an event that this home knows of")]
    if kept := nats_blocks.kept(context.home):
        detail = f"what the server cut is in {kept[0].parent}. No erasure reaches it: remove it when you are done."
        findings.append(Finding("damaged blocks", "not enforced", detail))
    return findings
