"""What `doctor` does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress

import anyio

from deadreckon.bus.ports import Bus
from deadreckon.cli.setups import sandbox_notice
from deadreckon.cli.terminal import print_json, print_text, table
from deadreckon.client.control import connected
from deadreckon.config import settings as configuration
from deadreckon.config.settings import Settings
from deadreckon.errors import (
    DeadreckonError,
    Forbidden,
    UsageError,
    WorkspaceError,
)
from deadreckon.host import sandbox
from deadreckon.host.background import SHARED_SERVICES
from deadreckon.runtime import discovery
from deadreckon.schemas.work import Finding, Probe

_START_SECONDS = 10.0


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


async def _services(bus: Bus) -> Sequence[Mapping[str, str]]:
    """This very command may have started the shared ones, and control answers before the others do."""
    deadline = anyio.current_time() + _START_SECONDS
    while True:
        services = await discovery.census(bus)
        if {each["service"] for each in services} >= set(SHARED_SERVICES) or anyio.current_time() > deadline:
            return services


async def _examine(settings: Settings) -> list[Finding]:
    findings = [] if settings.is_outside_client else [_sandbox_here(settings)]
    try:
        async with connected(settings) as client:
            findings += await client.ask_control(Probe(client.context.named_store), list[Finding])
            with suppress(Forbidden):  # a service's own login may not ask
                findings += _about_services(await _services(client.context.bus))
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
