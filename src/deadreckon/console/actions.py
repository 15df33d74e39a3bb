"""What a person can do to a task from the page. None can name an actor: that is the console's own."""

from typing import Any, ClassVar

import msgspec
from msgspec import Struct

from deadreckon.client import decisions, history, runs, workers
from deadreckon.client.control import ControlClient
from deadreckon.console.person import Person
from deadreckon.errors import UsageError
from deadreckon.projections.decide import status
from deadreckon.projections.state import rewinding
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import inbox, traffic
from deadreckon.schemas import commands, work
from deadreckon.schemas.values import Count, Name, Note, StopScope, Verdict


class Action(Struct, forbid_unknown_fields=True):
    """By default it is the command of the same name, with the same fields."""

    COMMAND: ClassVar[type[commands.Command]]
    LEAVES_WORK: ClassVar[bool] = True
    """It starts no worker, so the task may then wait for one."""

    async def carry_out(self, client: ControlClient, task_id: str) -> bool:
        """Whether that changed anything. Remarks go to `client.notify`."""
        return (await client.command(self.COMMAND, task_id, **msgspec.structs.asdict(self))).changed


class _Approve(Action):
    COMMAND: ClassVar[type[commands.Command]] = commands.Approve
    op: Name
    note: Note = ""


class _Deny(_Approve):
    COMMAND = commands.Deny


class _Undo(_Approve):
    COMMAND = commands.Undo


class _UndoByHand(_Approve):
    COMMAND = commands.UndoByHand


class _Resolve(Action):
    COMMAND = commands.Resolve
    op: Name
    verdict: Verdict
    note: commands.Reason
    retry: bool = False
    receipt: Any = None
    items: tuple[int, ...] = ()
    attempt: Count | None = None


class _Send(Action):
    COMMAND = commands.Send
    text: commands.Text
    topic: Name | None = None


class _Stop(Action):
    scope: StopScope
    job: Name | None = None
    note: Note = ""

    async def carry_out(self, client: ControlClient, task_id: str) -> bool:
        stopping, has_ended = await decisions.stop(client, task_id, self.scope, self.job, self.note)
        for each in (stopping, *stopping.descendants):
            for op in (op for op in each.in_flight if not op.cut_off):
                fate = "is still under way, and cannot be called back" if op.state == "attempted" else f"is {op.state}"
                client.notify(f"{each.id} {op.id} was in flight, and {fate}.")
            for job in each.still_running:
                client.notify(f"{each.id} {job.id} is still running.")
        if not has_ended:
            client.notify("Not everything has ended yet.")
        return True


class _Resume(Action):
    LEAVES_WORK = False

    async def carry_out(self, client: ControlClient, task_id: str) -> bool:
        task = await decisions.topmost_waiting(client, await client.task(task_id))
        await runs.resume(client, task.id, {})
        workers.detach(client, task)
        return True


async def _went_back(client: ControlClient, task_id: str, standing: list[history.OutsideAction]) -> bool:
    if not client.context.settings.is_outside_client:
        workers.detach(client, await client.task(task_id))  # it brings the files back, and ends
    elif (await client.task(task_id)).setup.pool is None:
        client.notify(f"The files come back where the task ran, with: deadreckon resume {task_id}")
    for action in standing:
        client.notify(f"Not taken back: {action.text}")
    return True


class _Rewind(Action):
    LEAVES_WORK = False
    to: Count
    note: Note = ""

    async def carry_out(self, client: ControlClient, task_id: str) -> bool:
        return await _went_back(client, task_id, await history.rewind(client, task_id, self.to, self.note))


class _Fork(Action):
    LEAVES_WORK = False
    id: str
    at: Count | None = None
    note: Note = ""

    async def carry_out(self, client: ControlClient, task_id: str) -> bool:
        _, standing = await history.fork(client, task_id, self.id, self.at, note=self.note)
        return await _went_back(client, self.id, standing)


KINDS: dict[str, type[Action]] = {
    **{kind.COMMAND.NAME: kind for kind in (_Approve, _Deny, _Resolve, _Undo, _UndoByHand, _Send)},
    "stop": _Stop,
    "resume": _Resume,
    "rewind": _Rewind,
    "fork": _Fork,
}


def decode(name: str, body: bytes) -> Action:
    try:
        return msgspec.json.decode(body, type=KINDS[name])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"this is no valid {name}: {error}") from error


_REQUESTS: dict[str, type] = {
    "resume": commands.Resume,
    "send": commands.Send,
    "rewind": commands.Rewind,
    "fork": work.Fork,
    **dict.fromkeys(("stop", "stop_all", "stop_job"), commands.Stop),
}


def offered(task: Task, now: float, person: Person) -> list[str]:
    """The buttons that make sense now, and that this person may use."""
    if not task.readable or task.life.erasure is not None:
        return []
    is_finished = status.standing(task, now).status in status.FINISHED
    is_halted = task.life.stage == "paused" or any(asks_for_resume(item) for item in inbox.items(task, now))
    is_wanted = {
        "resume": is_halted and (person.can_host or task.setup.pool is not None),
        "send": task.setup.program is None or task.life.answer is None or task.life.stopped,
        "rewind": not task.setup.own_loop,
        "fork": not task.setup.own_loop and task.family.parent is None,
        "stop": not is_finished or task.life.failure is not None,
        "stop_all": task.leases.withdrawal is None,
        "stop_job": bool(task.ledger.running_jobs),
    }
    return [name for name, wanted in is_wanted.items() if wanted and person.may(_REQUESTS[name], task.owner)]


def asks_for_resume(item: inbox.Item) -> bool:
    return f"deadreckon resume {item.task}" in item.commands


def undo_for(task: Task, op: Operation, person: Person) -> str | None:
    """The action that would take it back."""
    is_own_effect = op.state == "confirmed" and op.external and op.owner is None and not traffic.is_contained(op)
    if not is_own_effect or op.by_person or op.undone_by or any(o.undoes == op.id for o in task.ledger.open.values()):
        return None
    kind = commands.Undo if rewinding.can_undo(task, op) else commands.UndoByHand
    return kind.NAME if person.refusal(kind, task) is None else None
