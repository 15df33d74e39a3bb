"""Which remote changes remain?"""

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.state import batches, memory
from deadreckon.projections.state.operation import BY_HAND, Operation
from deadreckon.projections.state.rewinding import stands_in_part
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import routes, timeline, traffic
from deadreckon.projections.views.provenance import Provenance, Sighting
from deadreckon.schemas.contracts import Contract, Reach, Route
from deadreckon.schemas.gateway import Write
from deadreckon.schemas.values import Sandbox, shorten
from deadreckon.schemas.wording import noted

BRIEF_CHARS = 300

Standing = Literal["stands", "unknown", "unrecorded", "exposed", "undone", "ruled_out"]


class Change(Struct, frozen=True, kw_only=True):
    """An action outside the workspace, or a secret that got out."""

    op: str | None = None
    tool: str | None = None
    resource: str | None
    args: str = ""
    receipt: str = ""
    standing: Standing
    remains: bool
    """Whether something of it is, or may be, still out there."""
    duplicates: int = 0
    text: str
    route: Route | None = None
    advice: str = ""
    commands: list[str] = []
    events: list[int]
    request: traffic.Request | None = None
    parent: str | None = None
    command: str = ""
    """With `parent`, the command that sent a request."""
    connections: list[str] = []
    batch: str | None = None
    """The map that it is an item of."""
    task: str = ""
    partly: bool = False
    """Only a part of it is known to have happened."""


def changes(provenance: Provenance, owners: Mapping[str, Provenance]) -> Iterator[Change]:
    undos = {each.task.id: _undos(each.task) for each in (provenance, *owners.values())}
    for op in provenance.task.ledger.operations.values():
        if op.by_person or op.starts_child or not op.external:
            continue
        owner = owners.get(op.owner or "")
        theirs = owner.task.ledger.operations.get(op.id) if owner else None
        if owner is not None and theirs is not None and theirs.key == op.key:  # it may have been undone there since
            if change := _outside(owner, theirs, undos[owner.task.id].get(op.id)):
                text = f"{change.text} It belongs to {op.owner}: see its events {', '.join(map(str, change.events))}."
                yield replace(change, text=text, events=provenance.events_of[op.id])
        elif change := _outside(provenance, op, undos[provenance.task.id].get(op.id)):
            text = f"{change.text} That is as of the fork: the record of {op.owner}, its owner, is gone."
            yield replace(change, text=text, commands=[]) if op.owner else change


def _undos(task: Task) -> dict[str, Operation]:
    return {op.undoes: op for op in task.ledger.operations.values() if op.undoes and op.state != "cancelled"}


def _outside(provenance: Provenance, op: Operation, undo: Operation | None) -> Change | None:
    if traffic.may_stand(provenance.task, op):
        if op.write is not None:
            change: Change | None = _request(provenance, op, op.write)
        else:
            change = _command(provenance, op) if op.tool in routes.COMMAND_TOOLS else _action(provenance, op, undo)
        by_hand = op.id in provenance.hand_undos or op.undone_by == BY_HAND
        return _after_hand_undo(provenance, op, change) if change and by_hand else change
    if op.state == "failed" and op.resolved_by is not None:
        return _change(provenance, op, "ruled_out", f"It did not happen, by a person's word: {op.reason}.")
    return None


def _after_hand_undo(provenance: Provenance, op: Operation, change: Change) -> Change:
    word = provenance.hand_undos.get(op.id)  # a fork inherits the fact, and not the words
    said = f"{word.actor}'s word: {word.note}" if word else "a person's word"
    change = replace(change, text=f"{change.text} It was undone by hand, by {said}.", commands=[])
    reach = provenance.reach.get(op.tool, Reach())
    if word is not None and op.duplicates > word.duplicates:
        rest = "A duplicate came to light after that."
    elif reach.reversible is False:
        rest = "The tool says that it cannot be wholly reversed."
    else:
        return replace(change, standing="undone", remains=False, route=None, advice="")
    return replace(change, text=f"{change.text} {rest}", advice=routes.advice(Contract(), reach))


def _change(
    provenance: Provenance, op: Operation, standing: Standing, text: str, undo: Operation | None = None
) -> Change:
    sender = traffic.sender(provenance.task, op)
    return Change(
        op=op.id,
        tool=op.tool,
        resource=op.write.address.name if op.write else provenance.reach.get(op.tool, Reach()).resource,
        args=op.title if op.write else timeline.brief(op.args, BRIEF_CHARS),
        receipt=timeline.brief(op.receipt, BRIEF_CHARS) if op.receipt else "",
        standing=standing,
        remains=standing not in ("undone", "ruled_out"),
        duplicates=op.duplicates,
        text=text,
        events=sorted([*provenance.events_of[op.id], *(provenance.events_of[undo.id] if undo else ())]),
        request=traffic.request(op),
        parent=op.parent,
        command=shorten(traffic.command_line(sender), BRIEF_CHARS) if sender else "",
        connections=traffic.connected_to(op),
        batch=op.batch,
        partly=op.partly and op.state != "confirmed",
    )


def _request(provenance: Provenance, op: Operation, write: Write) -> Change:
    change = _action(provenance, op, None)
    text = " ".join([change.text, *(f"The push {traffic.ref_text(ref)}." for ref in write.refs)])
    advice = "Push a revert, or put each ref back." if write.refs else "Reverse it at the service, if it can be."
    if stands_in_part(op):
        return replace(change, text=text, advice=advice)
    if op.state != "confirmed":
        return replace(change, text=text, advice=f"Find out first. If it happened: {advice}")
    by_hand = f'deadreckon undo {provenance.task.id} {op.id} --by-hand --note "..."'
    return replace(change, text=text, advice=f"{advice} Then say so.", commands=[by_hand])


def _unseen(op: Operation, sandbox: Sandbox | None) -> str | None:
    """Why the log lacks some of what a command may have done over the network."""
    if traffic.is_watched(op) or (sandbox is not None and sandbox.shared and not sandbox.network):
        return None
    if traffic.is_accounted(op):
        return "It was unwatched, so only what went through the gateway is recorded."
    where = "outside the sandbox" if sandbox is None else "in a sandbox that was not sealed"
    return f"It was {where}, with the gateway off. What it did outside the workspace is not recorded."


def _command(provenance: Provenance, op: Operation) -> Change | None:
    """What its requests do not say."""
    task, sandbox = provenance.task, provenance.sandboxes.get(op.id, provenance.sandbox)
    connected, unseen, shared = traffic.connected_to(op), _unseen(op, sandbox), sandbox.shared if sandbox else ()
    is_doubt = op.state == "unknown" and not traffic.is_cut_off(task, op)
    # The log lacks the terms of a pool's sandbox.
    may_share = sandbox is not None and sandbox.sealed and op.attempts[-1].contract.accounted == "network"
    if not (connected or unseen or shared or may_share or is_doubt):
        return None
    text = [{"confirmed": "It ran.", "attempted": "It is running."}.get(op.state, "It was cut off.")]
    text += [f"It connected to {', '.join(connected)}. What it sent there is not recorded."] if connected else []
    text += [unseen] if unseen else []
    text += ["What it wrote to shared folders is not recorded."] if shared or may_share else []
    standing: Standing = "unrecorded" if not connected else "unknown" if is_doubt else "stands"
    change = _change(provenance, op, standing, " ".join(text))
    change = replace(change, resource=", ".join((*connected, *shared)) or None)
    if shared and not (connected or unseen):
        return replace(
            change, route="restore_separately", advice="No snapshot holds a shared folder. Use its own backup."
        )
    advice = "Read the command and its output, and check whatever it could reach."
    commands = [f"deadreckon result {task.id} {op.id}"] if op.receipt or op.printed else []
    return replace(change, advice=advice, commands=commands)


def _in_part(provenance: Provenance, op: Operation, reach: Reach) -> Change:
    """No undo runs for it, since it has no receipt."""
    text = f"It happened in part. {batches.account(op)}." if op.done else "It happened in part."
    text += f" {noted('The rest did not', op.reason)}."
    advice = "No undo runs for a part. Look at the service, and put right what happened."
    return replace(_change(provenance, op, "stands", text), route=routes.route(Contract(), reach), advice=advice)


def _action(provenance: Provenance, op: Operation, undo: Operation | None) -> Change:
    task = provenance.task
    reach = provenance.reach.get(op.tool, Reach())
    contract = task.authority.contracts.get(op.tool) or replace(op.attempts[-1].contract, undo=False)
    standing: Standing = "stands"
    commands = []
    if stands_in_part(op):
        return _in_part(provenance, op, reach)
    if op.state != "confirmed":
        standing = "unknown"
        text = "It is in flight." if op.state == "attempted" else f"It may have happened: {op.reason}."
        text += f" {batches.account(op)}." if op.partly else ""
    else:
        text = f"It took effect {op.duplicates + 1} times." if op.duplicates else "It happened."
        text += f" The only evidence is a person's word: {op.reason}." if op.by_word_alone else ""
        if contract.undo and (undo is None or undo.state == "failed"):
            commands.append(f"deadreckon undo {task.id} {op.id}")
    if undo is not None and undo.state == "confirmed":
        text += f" {undo.actor} had it undone by {undo.id}."
        contract = replace(contract, undo=False)
        if op.duplicates:
            text += " An undo answers for one receipt, so the others may stand."
        elif reach.reversible is False:
            text += " The tool says that it cannot be wholly reversed."
        else:
            return _change(provenance, op, "undone", text, undo=undo)
    elif undo is not None:
        standing = "unknown" if undo.state in ("attempted", "unknown") else standing
        text += f" Its undo, {undo.id}, is {undo.state}" + (f": {undo.reason}." if undo.reason else ".")
    advice = ("Find out first. If it happened: " if op.state != "confirmed" else "") + routes.advice(contract, reach)
    advice += f" Its activity is recorded in: {reach.activity_log}." if reach.activity_log else ""
    route = routes.route(task.authority.contracts.get(op.tool, contract), reach)
    return replace(_change(provenance, op, standing, text, undo), route=route, advice=advice, commands=commands)


def exposure(task: Task, name: str, sightings: list[Sighting]) -> Change:
    places = [
        f"the {place} of {memory.named(ops)}"
        for place in ("arguments", "output")
        if (ops := [task.ledger.operations[op] for op in dict.fromkeys(s.op for s in sightings if s.place == place)])
    ]
    return Change(
        resource=f"secret {name}",
        standing="exposed",
        remains=True,
        text=f"It was in {' and in '.join(places)}. The log has only its mask.",
        route="rotate_secret",
        advice=f"Give {name} a new value, and revoke the old one where it was issued.",
        events=sorted({sighting.event for sighting in sightings}),
    )
