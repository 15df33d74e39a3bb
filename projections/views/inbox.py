"""What needs a person, with the evidence and the command to type."""

from typing import Literal

from msgspec import Struct

from deadreckon.projections.decide import authority, status
from deadreckon.projections.decide.budget import flag_to_raise
from deadreckon.projections.state import losses
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import timeline
from deadreckon.schemas.values import Payload


class Item(Struct, frozen=True, kw_only=True):
    task: str
    kind: Literal[
        "unknown",
        "approval",
        "duplicate",
        "workspace",
        "log",
        "held",
        "failure",
        "circles",
        "unattended",
        "unmade",
        "path",
        "change",
    ]
    op: str | None = None
    tool: str | None = None
    args: object = None
    age_seconds: float
    text: str
    evidence: list[str]
    commands: list[str]
    hint: str | None = None


def bare_tool_hint(tool: str) -> str:
    return f'{tool} declares no contract, so a person must settle each lost call. If it only reads, say effect="none".'


def items(task: Task, now: float) -> list[Item]:
    found = [item for op in task.ledger.operations.values() if (item := _about_operation(task, op, now))]
    return [*filter(None, (_about_task(task, now), _about_loosening(task, now))), *found]


def has_more_than_status(task: Task, now: float) -> bool:
    """Whether it has an item that its status does not show, without going through its whole ledger."""
    about_calls = (_about_operation(task, op, now) for op in task.ledger.active.values())
    return bool(task.authority.withheld) or status.is_unattended(task, now) or any(about_calls)


def _age(task: Task, now: float) -> float:
    return round(max(0.0, now - task.updated_at), 1)


def commands_to_go_on(task: Task) -> list[str]:
    """For a task that no question holds."""
    if task.chain.foreign is not None or status.is_blocked(task):
        return []
    if task.life.stage == "forking" and task.origin is not None:
        return [f"deadreckon fork {task.origin.task} --at {task.origin.at} --id {task.id}"]
    if task.setup.own_loop:
        return [task.program.command] if task.program.command else []
    if task.setup.pool is not None and task.leases.stall is not None and task.leases.stall.phase == "worker":
        return [f"deadreckon serve agent executor snapshotter --pool {task.setup.pool}"]
    return [f"deadreckon resume {task.id}{flag_to_raise(task)}"]


def _about_loosening(task: Task, now: float) -> Item | None:
    if not task.authority.withheld:
        return None
    changed = " and ".join(task.authority.withheld)
    return Item(
        task=task.id,
        kind="change",
        age_seconds=_age(task, now),
        text=f"a change to its {changed} allows more than before, and the task could have made it",
        evidence=[line for each in task.authority.withheld.values() for line in each.details],
        commands=[f'deadreckon accept {task.id} --note "..."'],
        hint="Until then only what tightens is in force. If you did not make the change, put the file back.",
    )


def _about_task(task: Task, now: float) -> Item | None:
    age = _age(task, now)
    if task.chain.strays:
        return Item(
            task=task.id,
            kind="log",
            age_seconds=age,
            text="the log is broken, and the break may hide an outside action",
            evidence=[f"stream message {stray.seq}: {stray.reason}" for stray in task.chain.strays[:5]],
            commands=[f'deadreckon repair {task.id} --note "..."'],
        )
    if task.chain.hold is not None:
        return Item(
            task=task.id,
            kind="held",
            age_seconds=age,
            text=status.standing(task, now).reason,
            evidence=losses.evidence(task)
            or [f"its tools that act outside: {', '.join(_outside_tools(task)) or 'none'}"],
            commands=[losses.command(task.id, task.chain.hold), f"deadreckon stop {task.id}"],
            hint="Check those services first. The model will take its lost turns again, and it gets your note.",
        )
    if task.files.question is not None:
        return Item(
            task=task.id,
            kind="workspace",
            age_seconds=age,
            text=task.files.question.reason,
            evidence=list(task.files.question.details),
            commands=[f"deadreckon resume {task.id} --files {'|'.join(task.files.question.choices)}"],
            hint="Whatever is replaced is saved first, and the command that brings it back is printed.",
        )
    if task.life.failure is not None:
        reason, commands = task.life.failure.reason, commands_to_go_on(task)
        return Item(task=task.id, kind="failure", age_seconds=age, text=reason, evidence=[], commands=commands)
    if task.program.left is not None and not task.life.stopped:
        return Item(
            task=task.id,
            kind="path",
            age_seconds=age,
            text=task.program.left.reason,
            evidence=[],
            commands=[f'deadreckon accept {task.id} --note "..."', *commands_to_go_on(task)],
            hint="Accept only a change of code that was meant. Otherwise make it take the same path, and run it again.",
        )
    if task.memory.asking.needs_person and not task.life.stopped:
        return Item(
            task=task.id,
            kind="circles",
            age_seconds=age,
            text=status.standing(task, now).reason,
            evidence=[f"{op.id} gave: {timeline.brief(Payload(op.told), 300)}" for op in task.ledger.batch[:5]],
            commands=[
                f"deadreckon send {task.id} TEXT --resume",
                f"deadreckon resume {task.id}",
                f"deadreckon stop {task.id}",
            ],
            hint="Tell it how to go on, or remove the cause and resume it.",
        )
    if status.is_unattended(task, now):
        text = f"it will not go on by itself: {status.standing(task, now).reason or 'an undo or a revoke is to be run'}"
        ending = [f"deadreckon stop {task.id}"] if task.readable and not task.life.stopped else []
        commands = [*commands_to_go_on(task), *ending]
        hint = "To go on, run the program again." if task.setup.own_loop and not task.program.command else None
        return Item(
            task=task.id, kind="unattended", age_seconds=age, text=text, evidence=[], commands=commands, hint=hint
        )
    return None


def _outside_tools(task: Task) -> list[str]:
    return [name for name, contract in task.authority.contracts.items() if contract.effect == "external"]


def _about_operation(task: Task, op: Operation, now: float) -> Item | None:
    def item(
        kind: Literal["unknown", "approval", "duplicate", "unmade"],
        since: float,
        text: str,
        *commands: str,
        hint: str | None = None,
    ) -> Item:
        return Item(
            task=task.id,
            kind=kind,
            op=op.id,
            tool=op.tool,
            args=op.args.value,
            age_seconds=round(max(0.0, now - since), 1),
            text=f"{op.id} {op.title}({timeline.brief(op.args, 2000)}) {text}",
            evidence=[evidence.text for evidence in op.evidence[-8:]],
            commands=[f"deadreckon {command}" for command in commands],
            hint=hint,
        )

    subject = f"{op.owner or task.id} {op.id}"
    if op.request is not None and authority.awaits_approval(task, op):
        return item("approval", op.requested_at, f"waits: {op.request.reason}", f"approve {subject}", f"deny {subject}")
    if authority.is_promised(op) and op.name is not None and task.leases.current is None:
        text = "is approved" if op.approval else "needs approval anew"
        hint = "Run the program again, so that it makes this call. Or deny it."
        return item("unmade", op.changed_at, f"{text}, and the program has not made it", f"deny {subject}", hint=hint)
    if op.state == "unknown" and op.resolved_by is not None and op.doubt_accepted:
        return None  # a person has seen it; it stays in the status
    if (question := status.question_about(task, op, now)) is not None:
        return item(
            "unknown",
            op.changed_at,
            f"may have happened, and {question}. Check, then say which:",
            f'resolve {subject} --as happened|not-happened|unknown --note "..."',
            f'resolve {subject} --as not-happened --retry --note "..."',
            hint=None if op.attempts[-1].contract.declared else bare_tool_hint(op.tool),
        )
    if op.duplicates > op.duplicates_seen:
        text = f"took effect {op.duplicates + 1} times. Remove the extra at the service, then take it off this list:"
        return item("duplicate", op.changed_at, text, f'resolve {subject} --as happened --note "..."')
    return None
