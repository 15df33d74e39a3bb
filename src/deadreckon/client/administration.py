"""Looks after a deployment: clean-up, the master key, tokens, erasure, and the doctor's checks."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial

import anyio
import msgspec

from deadreckon import errors
from deadreckon.bus.ports import Bus
from deadreckon.client import audit, tasks
from deadreckon.client.control import ControlClient, connected
from deadreckon.config.otel import Otel
from deadreckon.config.settings import Settings, absolute, pruning_rule
from deadreckon.gateway import seccomp
from deadreckon.host import sandbox
from deadreckon.host.background import SHARED_SERVICES
from deadreckon.log import catalog
from deadreckon.log.task_log import check_id
from deadreckon.runtime import descendants, discovery, pruning
from deadreckon.schemas import work
from deadreckon.schemas.values import ActorRole, Retention
from deadreckon.schemas.wording import counted, some_of
from deadreckon.schemas.work import Cleaned, Finding

_START_SECONDS = 10.0
_COLLECTOR_SECONDS = 3.0


async def gc(
    client: ControlClient, task_ids: Sequence[str], rules: Mapping[str, float | None], *, dry_run: bool, scrub: bool
) -> list[Cleaned]:
    """Of every task, if none is named. `rules` replace those of the settings."""
    context = client.context
    stated = {name: value for name, value in rules.items() if value is not None}
    try:
        retention = msgspec.convert(msgspec.structs.asdict(context.settings.retention) | stated, Retention)
    except msgspec.ValidationError as error:
        raise errors.UsageError(f"the rules for what to keep are not valid: {error}") from error
    results = []
    for task_id in [*map(check_id, task_ids)] or await catalog.to_clean(context.log):
        if scrub:
            client.notify(f"{task_id}: verifying")
        request = work.Clean(task_id, retention, context.named_store, dry_run, scrub)
        try:
            results.append(await client.ask_control(request, Cleaned))
        except (errors.Damaged, errors.NotFound, errors.Refused, errors.StoreError) as error:
            results.append(Cleaned(task_id, damage=(f"not cleaned: {error}",)))
    return results


class Pruning(msgspec.Struct):
    dry_run: bool
    tasks: int
    events: int
    stored_bytes: int
    pruned: list[work.PrunedTree]
    kept: list[work.PrunedTree]


async def prune(
    client: ControlClient, older_than: str, audit_folder: str | None, dry_run: bool, advance: Callable[[int, int], None]
) -> Pruning:
    """With no `audit_folder`, that of the home's rule, if it has one."""
    context, results = client.context, list[work.PrunedTree]()
    request = work.Prune((), context.machine.now() - tasks.seconds_in(older_than), dry_run, context.named_store)
    folder = audit_folder or pruning_rule(context.settings)[1]
    export = None if folder is None else pruning.Export(absolute(folder), partial(audit.export, client))
    total = len(pruning.candidates(entries := await client.entries(), request.before))

    async def ask(part: work.Prune) -> list[work.PrunedTree]:
        return await audit.within_rate(partial(client.ask_control, part, list[work.PrunedTree]))

    async for each in pruning.prune(entries, request, ask, export):
        results.append(each)
        advance(len(results), total)
    gone, kept = [each for each in results if each.kept is None], [each for each in results if each.kept is not None]
    if gone and not dry_run:
        await _let_projection_follow(client)
    count, events = sum(each.tasks for each in gone), sum(each.events for each in gone)
    return Pruning(dry_run, count, events, sum(each.stored_bytes for each in gone), gone, kept)


async def _let_projection_follow(client: ControlClient) -> None:
    try:
        await client.sql("SELECT 1")  # a projector catches up before it answers
    except errors.Unavailable:
        client.notify("No projector answers. Each removes the task's rows when it next runs.")


async def rotate_key(client: ControlClient) -> int:
    """How many tasks' keys were wrapped anew."""
    return await client.ask_control(work.RotateKey(), int)


async def create_token(
    client: ControlClient, actor: str, roles: tuple[ActorRole, ...], expires_in: float | None
) -> tuple[work.Token, str]:
    """With its secret, which is not kept."""
    return await client.ask_control(work.CreateToken(actor, roles, expires_in), tuple[work.Token, str])


async def list_tokens(client: ControlClient) -> list[work.Token]:
    return await client.ask_control(work.ListTokens(), list[work.Token])


async def revoke_tokens(client: ControlClient, id_or_actor: str) -> list[work.Token]:
    return await client.ask_control(work.RevokeTokens(id_or_actor), list[work.Token])


async def erase(client: ControlClient, task_id: str, note: str, despite_unknowns: bool) -> work.Erased:
    """A person is told of each place that may still hold something of the task."""
    context, task = client.context, await client.task(task_id)
    workspace, parent = task.setup.workspace, task.family.parent
    for each in (below := await descendants.of(context.log, task)).values():
        await client.review(each)
    if below:
        client.notify(f"{task_id} has {counted(len(below), 'task')} below it, to be erased one by one before it.")
    request = work.Erase(task_id, context.log.mask.value(note), despite_unknowns, context.named_store)
    erased = await client.ask_control(request, work.Erased)
    await _let_projection_follow(client)
    if workspace is not None:
        client.notify(f"The folder {workspace} is yours, and is left as it is.")
    if erased.descendants:
        client.notify(f"The tasks below it were erased too: {some_of(erased.descendants)}.")
    if erased.sharers:
        client.notify(
            "Files that it started from, or handed to a fork, stay in a base until these tasks are erased or pruned: "
            + ", ".join(erased.sharers)
        )
    if parent is not None:
        client.notify(f"Its parent keeps what it gave it and its answer. To remove those: deadreckon erase {parent}")
    client.notify("Backups and exports that were made earlier still hold the task.")
    return erased


def _sandbox_here(settings: Settings) -> Finding:
    try:
        sandbox.find()
    except errors.WorkspaceError as error:
        problem = str(error) if settings.sandbox else f"it is off. It could not be turned on, either: {error}"
        return Finding("sandbox", "broken" if settings.sandbox else "not enforced", problem)
    return Finding("sandbox", "ok" if settings.sandbox else "not enforced", sandbox.notice(settings.sandbox_terms))


def _watch_here() -> Finding:
    if (why := seccomp.why_unavailable()) is None:
        return Finding("connection watch", "ok", "each connection that a command opens is seen")
    detail = (
        f"it cannot be had here: {why}. Only what a command sends through the gateway is seen and can be refused, "
        "in a sandbox with network too. So a command that is cut off or times out is unknown."
    )
    return Finding("connection watch", "not enforced", detail)


def _traces_here(otel: Otel) -> Finding:
    from deadreckon.services.tracer.service import not_taken, open_sender

    if (why := otel.why_off()) is not None:
        return Finding("traces", "not enforced", f"none are sent: {why}")
    try:
        if not open_sender(otel, _COLLECTOR_SECONDS).is_heard():
            return Finding("traces", "broken", not_taken(otel))
    except Exception as error:  # the SDK has no class of its own for a variable that it refuses
        return Finding("traces", "broken", f"the exporter cannot start with these OTEL_* variables: {error}")
    content = "with" if otel.captures_content else "without"
    return Finding("traces", "ok", f"they go to {otel.destination}, {content} prompts and results")


def _about_tracer(tracer: Mapping[str, str]) -> Finding:
    if tracer["why_off"]:
        return Finding("projector's traces", "not enforced", f"none are sent: {tracer['why_off']}")
    detail = tracer["trouble"] or f"they go to {tracer['destination']}"
    return Finding("projector's traces", "broken" if tracer["trouble"] else "ok", detail)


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
    return findings + [_about_tracer(service) for service in services if service["service"] == "tracer"]


async def _services(bus: Bus) -> Sequence[Mapping[str, str]]:
    """This very command may have started the shared ones, and control answers before the others do."""
    deadline = anyio.current_time() + _START_SECONDS
    while True:
        services = await discovery.census(bus)
        if {each["service"] for each in services} >= set(SHARED_SERVICES) or anyio.current_time() > deadline:
            return services


async def doctor(settings: Settings) -> list[Finding]:
    findings = [] if settings.is_outside_client else [_sandbox_here(settings), _watch_here()]
    if (otel := Otel()).variables:
        findings.append(await anyio.to_thread.run_sync(_traces_here, otel))
    try:
        async with connected(settings) as client:
            findings += await client.ask_control(work.Probe(client.context.named_store), list[Finding])
            with suppress(errors.Forbidden):  # a service's own login may not ask
                findings += _about_services(await _services(client.context.bus))
    except (errors.UsageError, errors.Forbidden):
        raise
    except errors.DeadreckonError as error:  # such as an old server, or a stream that could lose events
        findings.append(Finding("log", "broken", str(error)))
    return findings
