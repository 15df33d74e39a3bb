"""What `gc`, `doctor` and `rotate-key` do."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio
import msgspec

from deadreckon import settings as configuration
from deadreckon.cli.setups import sandbox_notice
from deadreckon.cli.terminal import inform, print_json, print_text, table
from deadreckon.client import Client, connected
from deadreckon.errors import (
    Damaged,
    DeadreckonError,
    Forbidden,
    NotFound,
    Refused,
    StoreError,
    UsageError,
    WorkspaceError,
)
from deadreckon.host import sandbox
from deadreckon.host.background import SHARED_SERVICES
from deadreckon.runtime import discovery
from deadreckon.runtime.log import check_id
from deadreckon.schemas.values import Retention
from deadreckon.schemas.work import Clean, Cleaned, Finding, Probe, RotateKey
from deadreckon.settings import Settings


async def gc(
    client: Client, task_ids: Sequence[str], rules: dict[str, float | None], dry_run: bool, scrub: bool, as_json: bool
) -> int:
    context = client.context
    stated = {name: value for name, value in rules.items() if value is not None}
    try:
        retention = msgspec.convert(msgspec.structs.asdict(context.settings.retention) | stated, Retention)
    except msgspec.ValidationError as error:
        raise UsageError(f"the rules for what to keep are not valid: {error}") from error
    results = []
    for task_id in [*map(check_id, task_ids)] or sorted(await client.ids()):
        if scrub:
            inform(f"{task_id}: verifying")
        try:
            results.append(
                await client.ask_control(Clean(task_id, retention, context.named_store, dry_run, scrub), Cleaned)
            )
        except (Damaged, NotFound, Refused, StoreError) as error:
            results.append(Cleaned(task_id, damage=(f"not cleaned: {error}",)))
    if as_json:
        print_json({"dry_run": dry_run, "freed_bytes": sum(each.freed_bytes for each in results), "tasks": results})
    else:
        rows = [(r.task, r.expired_snapshots, r.removed_objects, r.freed_bytes, r.stored_bytes) for r in results]
        print_text(table(("TASK", "EXPIRED", "REMOVED", "BYTES FREED", "BYTES LEFT"), rows))
        if dry_run:
            print_text("This was a dry run: nothing changed.")
    for result in results:
        if result.suspended:
            inform(f"{result.task}: its clean-up is suspended while it is held")
        for line in result.damage:
            inform(f"{result.task}: {line}")
    return 1 if any(result.damage for result in results) else 0


def _sandbox_here(settings: Settings) -> Finding:
    try:
        sandbox.find()
    except WorkspaceError as error:
        problem = str(error) if settings.sandbox else f"it is off. It could not be turned on, either: {error}"
        return Finding("sandbox", "broken" if settings.sandbox else "not enforced", problem)
    return Finding("sandbox", "ok" if settings.sandbox else "not enforced", sandbox_notice(settings.sandbox_terms))


def _about_services(services: Sequence[Mapping[str, str]]) -> list[Finding]:
    counts = Counter(service["service"] for service in services)
    findings = [Finding("services", "ok", ", ".join(f"{count} {name}" for name, count in counts.items()))]
    executors = [service for service in services if service["service"] == "executor"]
    with_snapshotter = {service["host"] for service in services if service["service"] == "snapshotter"}
    lacking = [f"no {name} answers. Start one: deadreckon serve {name}" for name in SHARED_SERVICES if not counts[name]]
    lacking += ["there are executors and no agent. Start one."] if executors and not counts["agent"] else []
    lacking += [
        f"the executor {executor['id']} has no snapshotter. Start one with the same DEADRECKON_HOME and host name."
        for executor in executors
        if executor["host"] not in with_snapshotter
    ]
    lacking += [f"{s['service']} {s['id']}: {s['health']}" for s in services if s["health"] != "ok"]
    findings = [Finding("services", "broken", problem) for problem in lacking] or findings
    if unconfined := [executor["id"] for executor in executors if executor["sandbox"] == "off"]:
        detail = f"it is off on {', '.join(unconfined)}. Start them with --sandbox."
        findings.append(Finding("workers' sandbox", "not enforced", detail))
    elif executors:
        findings.append(Finding("workers' sandbox", "ok", "every executor has it on"))
    return findings


async def _examine(settings: Settings) -> list[Finding]:
    findings = [] if settings.is_outside_client else [_sandbox_here(settings)]
    try:
        async with connected(settings) as client:
            findings += await client.ask_control(Probe(client.context.named_store), list[Finding])
            with suppress(Forbidden):  # a service's own login may not ask
                findings += _about_services(await discovery.census(client.context.bus))
    except (UsageError, Forbidden):
        raise
    except DeadreckonError as error:  # such as an old server, or a stream that could lose events
        findings.append(Finding("log", "broken", str(error)))
    return findings


def doctor(as_json: bool) -> int:
    findings = anyio.run(_examine, configuration.load())
    if as_json:
        print_json(findings)
    else:
        print_text(table(("CHECK", "RESULT", "DETAIL"), [(f.check, f.result, f.detail) for f in findings], 1000))
    return 1 if any(finding.result == "broken" for finding in findings) else 0


async def rotate_key(client: Client, as_json: bool) -> None:
    count = await client.ask_control(RotateKey(), int)
    if as_json:
        print_json({"rewrapped": count})
    else:
        print_text(f"The master key is replaced, and the keys of {count} tasks are wrapped anew. Back up keys/ again.")
