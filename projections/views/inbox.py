"""What needs a person, with the evidence and the command to type."""

import glob
import json
from collections.abc import Iterable
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from deadreckon.projections.decide import authority, hosts, programs, status
from deadreckon.projections.decide.budget import flag_to_raise
from deadreckon.projections.state import batches, losses
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import batch_items, contract_hints, host_hints, timeline, traffic
from deadreckon.schemas.values import Payload
from deadreckon.schemas.wording import counted

OperationKind = Literal["unknown", "approval", "duplicate", "unmade"]
Kind = Literal[
    OperationKind,
    "workspace",
    "log",
    "held",
    "failure",
    "circles",
    "unattended",
    "path",
    "change",
    "parked",
    "schedule",
]


class Item(Struct, frozen=True, kw_only=True):
    task: str
    kind: Kind
    op: str | None = None
    tool: str | None = None
    args: object = None
    age_seconds: float
    text: str
    evidence: list[str]
    commands: list[str]
    hint: str | None = None
    toml: str | None = None
    """The lines for the settings file of which the hint speaks."""
    parent: str | None = None
    request: traffic.Request | None = None
    items: list[batch_items.BatchItem] = []
    """Of a batch that may have happened."""
    attempt: int | None = None
    """The last attempt of an unknown operation, for a verdict to name."""

    @property
    def is_question(self) -> bool:
        return self.kind not in ("failure", "unattended")


_IF_IT_DIFFERS = (
    "Your answer holds for this method and path. Approve if the command now makes new writes there, and they are sent. "
    "Deny if they are the same writes, as with a time in the body, and each gets the reply of the one in its place."
)
_IF_IT_STARTS_ANEW = (
    "If you say happened or unknown, the task ends and the command is not run again. "
    "If you say not-happened or partly, it starts from its top and makes its connections again."
)


def bare_tool_hint(tool: str) -> str:
    return f'{tool} declares no contract, so a person must settle each lost call. If it only reads, say effect="none".'


def items(task: Task, now: float) -> list[Item]:
    found = [item for op in task.ledger.operations.values() if (item := _about_operation(task, op, now))]
    return [*filter(None, (_about_task(task, now), _about_loosening(task, now))), *found]


def has_more_than_status(task: Task, now: float) -> bool:
    """Whether it has an item that its status does not show, without going through its whole ledger."""
    # An unknown request that holds something shows in the status. Until then the task carries it.
    calls = (op for op in task.ledger.active.values() if op.write is None or op.state != "unknown")
    about_calls = (_about_operation(task, op, now) for op in calls)
    return bool(task.authority.withheld) or status.is_unattended(task, now) or any(about_calls)


def _item(
    task: Task, now: float, kind: Kind, text: str, evidence: Iterable[str], *commands: str, hint: str | None = None
) -> Item:
    age = round(max(0.0, now - task.updated_at), 1)
    return Item(
        task=task.id, kind=kind, age_seconds=age, text=text, evidence=[*evidence], commands=[*commands], hint=hint
    )


def serve_command(task: Task) -> str:
    tools = " --tools FILE" if task.program_needed else ""
    return f"deadreckon serve agent executor snapshotter --pool {task.setup.pool}{tools}"


def commands_to_go_on(task: Task) -> list[str]:
    """For a task that no question holds."""
    if task.chain.foreign is not None or status.is_blocked(task):
        return []
    if task.life.stage == "forking" and task.origin is not None:
        return [f"deadreckon fork {task.origin.task} --at {task.origin.at} --id {task.id}"]
    if task.setup.run_by_user:
        return [task.program.command] if task.program.command else []
    if task.setup.pool is not None and task.leases.stall is not None and task.leases.stall.phase == "worker":
        return [serve_command(task)]
    return [f"deadreckon resume {task.id}{flag_to_raise(task)}"]


def _about_loosening(task: Task, now: float) -> Item | None:
    if not task.authority.withheld:
        return None
    changed = " and ".join(task.authority.withheld)
    text = f"a change to its {changed} allows more than before, and the task could have made it"
    evidence = [line for each in task.authority.withheld.values() for line in each.details]
    hint = "Until then only what tightens is in force. If you did not make the change, put the file back."
    return _item(task, now, "change", text, evidence, f'deadreckon accept {task.id} --note "..."', hint=hint)


def _about_task(task: Task, now: float) -> Item | None:
    item, resume, stop = partial(_item, task, now), f"deadreckon resume {task.id}", f"deadreckon stop {task.id}"
    if task.chain.strays:
        text = "the log is broken, and the break may hide an outside action"
        evidence = [f"stream message {stray.seq}: {stray.reason}" for stray in task.chain.strays[:5]]
        return item("log", text, evidence, f'deadreckon repair {task.id} --note "..."')
    if task.chain.hold is not None:
        outside = [name for name, contract in task.authority.contracts.items() if contract.effect == "external"]
        evidence = losses.evidence(task) or [f"its tools that act outside: {', '.join(outside) or 'none'}"]
        advice = "Check those services first. The model will take its lost turns again, and it gets your note."
        release = losses.command(task.id, task.chain.hold)
        return item("held", status.standing(task, now).reason, evidence, release, stop, hint=advice)
    if (question := task.files.question) is not None:
        advice = "Whatever is replaced is saved first, and the command that brings it back is printed."
        choose = f"{resume} --files {'|'.join(question.choices)}"
        return item("workspace", question.reason, question.details, choose, hint=advice)
    if task.life.failure is not None:
        reason = task.life.failure.reason
        causes = (child for child in task.family.children.values() if child.status == "failed" and child.id in reason)
        return item(
            "failure", reason, [], *(f"deadreckon resume {each.id}" for each in causes), *commands_to_go_on(task)
        )
    if task.program.left is not None and not task.life.stopped:
        advice = "Accept only a change of code that was meant. Otherwise make it take the same path, and run it again."
        accept = f'deadreckon accept {task.id} --note "..."'
        return item("path", task.program.left.reason, [], accept, *commands_to_go_on(task), hint=advice)
    if (parked := programs.why_parked(task)) is not None:
        advice = "Its workers' logs may show the cause, such as a crash in native code or a lack of memory."
        return item("parked", parked, [], resume, stop, hint=advice)
    if task.memory.asking.needs_person and not task.life.stopped:
        evidence = [f"{op.id} gave: {timeline.brief(Payload(op.result_text), 300)}" for op in task.ledger.batch[:5]]
        advice = "Tell it how to go on, or remove the cause and resume it."
        send = f"deadreckon send {task.id} TEXT --resume"
        return item("circles", status.standing(task, now).reason, evidence, send, resume, stop, hint=advice)
    if status.is_unattended(task, now):
        text = f"it will not go on by itself: {status.standing(task, now).reason or 'an undo or a revoke is to be run'}"
        ending = [stop] if task.readable and not task.life.stopped else []
        hint = "To go on, run the program again." if task.setup.run_by_user and not task.program.command else None
        return item("unattended", text, [], *commands_to_go_on(task), *ending, hint=hint)
    return None


def _traffic(task: Task, op: Operation) -> list[str]:
    if op.write is None:
        return traffic.reached_lines(traffic.reached(op))
    command = traffic.sender(task, op)
    lines = [f"from {command.id} {command.tool}: {traffic.command_line(command)}"] if command else []
    if not op.write.scheme:
        return [*lines, "it is a plain connection, and what goes through it is not recorded"]
    pushed = (f"the push {line}" for line in traffic.ref_lines(op.write))
    return [*lines, f"its body has {counted(op.write.size, 'byte')}", *pushed]


def _with_scratch(task: Task, op: Operation, item: Item) -> Item:
    """Offered only where it would settle the operation."""
    policy = task.authority.policy
    is_all_seen = traffic.is_watched(op) and op.attempts[-1].contract.accounted == "all" and op.resolved_by is None
    addresses = [op.write.address] if op.write else op.connections if is_all_seen else []
    names = [address.name for address in addresses if not hosts.is_scratch(policy, address)]
    if not names or op.owner is not None:
        return item
    patterns = [glob.escape(name) if name.startswith("unix:") else name for name in names]
    toml = "\n".join(f"[hosts.{json.dumps(pattern, ensure_ascii=False)}]\nscratch = true" for pattern in patterns)
    file = contract_hints.settings_file(task)
    merged = ", joined with the table that is there" if policy.hosts.keys() & patterns else ""
    in_a_line = f"`scratch = true` under `{toml.splitlines()[0]}`"
    # Never in one block with a contract's lines, since whoever pasted those would switch the ledger off.
    what = f"put these lines in {file}{merged}" if item.toml is None else f"say instead {in_a_line}"
    hint = f"If nothing at {' or '.join(names)} needs settling, as with a test database, {what}."
    then = "Then run its command again." if task.setup.wrapped else f"Then run: deadreckon resume {task.id}"
    hint = " ".join(filter(None, (item.hint, hint, then)))
    return replace(item, hint=hint, toml=item.toml or toml)


def _with_hint(task: Task, op: Operation, item: Item) -> Item:
    if task.setup.starts_anew and op.write is None:
        return replace(item, hint=_IF_IT_STARTS_ANEW)
    if (hint := (host_hints if op.write else contract_hints).for_unknown(task, op)) is None:
        return item
    is_bare = hint.toml is None and not op.attempts[-1].contract.declared
    return replace(item, hint=f"{bare_tool_hint(op.tool)} {hint.text}" if is_bare else hint.text, toml=hint.toml)


def resolve_command(task: Task, op: Operation, verdict: str) -> str:
    attempt = f" --attempt {len(op.attempts)}" if op.was_retried else ""
    return f'deadreckon resolve {op.owner or task.id} {op.id} --as {verdict}{attempt} --note "..."'


def _verdicts(task: Task, op: Operation) -> list[str]:
    """Those that `resolve` takes. We keep no request's body, so only a command can send one again."""
    if op.partly:
        whole = ["happened|unknown"]
    else:
        whole = ["happened|not-happened|unknown", *([] if op.write or task.setup.wrapped else ["not-happened --retry"])]
    if op.size < 2:
        return [*whole, "partly"] if op.partly else whole
    partly = f"partly --items {batches.spelt(op.done).replace(' ', '') or 'NUMBERS'}"
    return [*whole, partly, *([] if op.write else [f"{partly} --retry"])]


def _is_left_unmade(task: Task, now: float) -> bool:
    is_idle = task.leases.current is None
    return is_idle and (task.setup.run_by_user or status.standing(task, now).waits_for not in ("worker", "person"))


def _about_operation(task: Task, op: Operation, now: float) -> Item | None:
    def item(kind: OperationKind, since: float, text: str, *commands: str, hint: str | None = None) -> Item:
        return Item(
            task=task.id,
            kind=kind,
            op=op.id,
            tool=op.tool,
            args=op.args.value,
            age_seconds=round(max(0.0, now - since), 1),
            text=f"{op.id} {op.title}{'' if op.write else f'({timeline.brief(op.args, 2000)})'} {text}",
            evidence=[*_traffic(task, op), *(evidence.text for evidence in op.evidence[-8:])],
            commands=[*commands],
            hint=hint,
            parent=op.parent,
            request=traffic.request(op),
        )

    approve, deny = (f"deadreckon {name} {op.owner or task.id} {op.id}" for name in ("approve", "deny"))
    if op.request is not None and authority.awaits_approval(task, op):
        why = op.request.reason.replace(op.title, "it") if op.write else op.request.reason
        hint = _IF_IT_DIFFERS if op.write and op.repeats else None
        return item("approval", op.requested_at, f"waits: {why}", approve, deny, hint=hint)
    if authority.is_promised(op) and op.name is not None and _is_left_unmade(task, now):
        text = "is approved" if op.approval else "needs approval anew"
        hint = "Run the program again, so that it makes this call. Or deny it."
        return item("unmade", op.changed_at, f"{text}, and the program has not made it", deny, hint=hint)
    if op.state == "unknown" and op.resolved_by is not None and op.doubt_accepted:
        return None  # a person has seen it; it stays in the status
    if (question := status.question_about(task, op, now)) is not None:
        known = f" {batches.account(op)}." if op.partly else ""
        text = f"may have happened, and {question}.{known} Check, then say which:"
        commands = (resolve_command(task, op, verdict) for verdict in _verdicts(task, op))
        unknown = item("unknown", op.changed_at, text, *commands)
        if task.setup.starts_anew and op.write is not None:
            unknown.evidence.append(
                "if it happened, the command gets 200 and {}, or the JSON that you give as --receipt"
            )
        unknown = replace(unknown, items=batch_items.items(op), attempt=len(op.attempts))
        return _with_scratch(task, op, _with_hint(task, op, unknown))
    if op.duplicates > op.duplicates_seen:
        text = f"took effect {op.duplicates + 1} times. Remove the extra at the service, then take it off this list:"
        return item("duplicate", op.changed_at, text, resolve_command(task, op, "happened"))
    return None
