"""Which access was withdrawn?"""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from deadreckon.projections.state import memory
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.views import routes, summary
from deadreckon.projections.views.provenance import Provenance
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Reach

AccessState = Literal["withdrawn", "ending", "unknown", "open"]


class Access(Struct, frozen=True, kw_only=True):
    subject: str
    state: AccessState
    text: str
    commands: list[str] = []
    events: list[int] = []
    task: str = ""


def access(provenance: Provenance, now: float) -> Iterator[Access]:
    task = provenance.task
    if task.life.erasure is not None:
        return
    yield _store_access(provenance, now)
    revokes = {op.tool: op for op in task.ledger.operations.values() if op.revokes and op.state != "cancelled"}
    outside = [name for name, each in task.authority.contracts.items() if each.effect == "external" and not each.role]
    used = [op.tool for op in task.ledger.operations.values() if op.external and not (op.write or op.starts_child)]
    names = dict.fromkeys([*outside, *task.authority.reach, *used, *revokes])
    yield from (_tool_access(provenance, name, revokes.get(name)) for name in names if name not in routes.COMMAND_TOOLS)
    if commands := [name for name in names if name in routes.COMMAND_TOOLS]:
        reached = "all that the worker's user can" if provenance.sandbox is None else "what the sandbox lets through"
        yield Access(
            subject=f"commands ({', '.join(commands)})",
            state="open",
            text=f"They can reach {reached}. No stop signs an account out.",
            commands=[f"deadreckon inventory {task.id}"],
            events=provenance.position(ev.ToolsLoaded),
        )
    for job in task.ledger.jobs.values():
        if job.ended is None or job.ended.how == "stopped":
            yield Access(
                subject=job.id,
                state="withdrawn" if job.ended else "ending" if job.stop_requested else "open",
                text=f"It {summary.of_job(job).text}: {job.command}",
                commands=[] if job.stop_requested or job.ended else [f"deadreckon stop {task.id} --job {job.id}"],
                events=provenance.events_of[job.id],
            )


def _store_access(provenance: Provenance, now: float) -> Access:
    task, subject = provenance.task, "the task's key and store"
    events = [n for pair in provenance.withdrawals for n in pair if n is not None]
    if (withdrawal := task.leases.withdrawal) is None:
        text = f"It was withdrawn, and event {events[-1]} gave it back." if events else "Its worker may use them."
        commands = [f"deadreckon stop {task.id} --all"]
        return Access(subject=subject, state="open", text=text, commands=commands, events=events)
    issued = summary.of_access(task, now)
    ending = withdrawal.last_access_at is None or issued.credentials_end is not None
    text = f"{issued.text[0].upper()}{issued.text[1:]}."
    return Access(subject=subject, state="ending" if ending else "withdrawn", text=text, events=events)


def _tool_access(provenance: Provenance, name: str, revoke: Operation | None) -> Access:
    task = provenance.task
    reach = provenance.reach.get(name, Reach())
    state: AccessState = "open"
    events = provenance.events_of[revoke.id] if revoke else provenance.position(ev.ToolsLoaded)
    if revoke is None:
        text = "No revoke is on record."
    elif revoke.state != "confirmed":
        state = "unknown" if revoke.state in ("attempted", "unknown") else "open"
        text = f"Its revoke, {revoke.id}, is {revoke.state}" + (f": {revoke.reason}." if revoke.reason else ".")
    else:
        state, text = "withdrawn", f"{revoke.actor} had it revoked by {revoke.id}."
        calls = (op for op in task.ledger.operations.values() if op.tool == name and not op.revokes)
        if later := [op for op in calls if op.has_acted and op.claimed_n > revoke.claimed_n]:
            state, text = "open", f"{text} Yet {memory.named(later)} succeeded after that."
            events = [*events, *(op.claimed_n for op in later)]
    if state != "withdrawn":
        text += f" Who can revoke it: {reach.revoked_by or 'not declared'}."
    is_asked = revoke is not None and revoke.state == "intended"
    offered = name in task.authority.reach and reach.revoke and state == "open" and not is_asked
    return Access(
        subject=f"{name} ({reach.resource})" if reach.resource else name,
        state=state,
        text=text,
        commands=[f"deadreckon revoke {task.id} {name}"] if offered else [],
        events=events,
    )
