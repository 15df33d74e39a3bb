"""Keeps trees of tasks whole: makes the children that parents' logs name, and carries stops down and news up."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from functools import partial

import msgspec

from deadreckon.bus.ports import Stored
from deadreckon.errors import Damaged
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import tree
from deadreckon.projections.state.family import Child, child_id, may_be_child
from deadreckon.projections.state.task import Task
from deadreckon.runtime import ancestry
from deadreckon.runtime.context import Context
from deadreckon.runtime.supervision import Supervisor, says_dormant
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import digest
from deadreckon.schemas.values import Blob, Payload
from deadreckon.schemas.wording import call_line
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.storage import payloads

ACTOR = "control"
_OF_PARENTS = {kind.TYPE for kind in (ev.StopRequested, ev.MessageSent, ev.TaskResumed, ev.TaskRewound)}
_OF_LOSSES = {kind.TYPE for kind in (ev.TaskHeld, ev.HoldReleased, ev.ChainRepaired, ev.OperationResolved)}
# These leave a child at work.
_ROUTINE = {kind.TYPE for kind in (ev.AttemptStarted, ev.StepStarted, ev.CallIntended, ev.LeaseAcquired)}


class _Heading(msgspec.Struct):
    type: str


def _concerns_a_tree(stored: Stored) -> bool:
    """By a look at the bytes, so that other tasks need not be folded."""
    with suppress(msgspec.DecodeError, RecursionError, UnicodeError):
        kind = msgspec.json.decode(stored.data, type=_Heading).type
        if may_be_child(stored.task):
            return kind not in _ROUTINE
        return kind in _OF_PARENTS or kind in _OF_LOSSES or b'"child":' in stored.data
    return True


def _needs_no_look(last: ev.Body | None) -> bool:
    return says_dormant(last) or (isinstance(last, ev.LeaseReleased) and not last.in_tree)


def _still_has(parent: Task, child: Child) -> bool:
    """A log that has lost events is folded anew, and may then lack the child's arguments and its own policy."""
    return parent.family.children.get(child.id) is child


class Families:
    def __init__(
        self,
        context: Context,
        store: StoreAccess,
        is_ours: Callable[[str], bool],
        with_no_cleanup: Callable[[], AbstractAsyncContextManager[None]],
    ) -> None:
        self._context, self._log, self._store, self._with_no_cleanup = context, context.log, store, with_no_cleanup

        def wakes(stored: Stored) -> bool:
            return is_ours(stored.task) and _concerns_a_tree(stored)

        self.supervisor = Supervisor(context.log, self.bring_up_to_date, wakes=wakes, skips=_needs_no_look)
        self._scans = 0
        self._gone_through: dict[str, object] = {}
        """For each parent with children at work: how its stop stood, and the scan, when we last went through them."""

    def rescan(self) -> None:
        """Of every tree, whoever has it. A child that ended under a dead control is found only through its parent."""
        self._scans += 1
        self.supervisor.rescan()

    async def bring_up_to_date(self, task: TaskLog) -> None:
        state = task.state
        if state.family.lineage is not None:
            async with self._log.open(state.family.lineage.parent, must_exist=False, fresh=False) as parent:
                if state.id not in parent.state.family.children:
                    await self._find_lost_children(parent)
                await self._pass_order(task, parent)
        await self._find_lost_children(task)
        if state.readable and state.family.children:
            await self._go_through_children(task)
        if state.family.lineage is not None:
            await ancestry.tell_ancestors(self._log, state, ACTOR, self._copy_blob)

    async def _find_lost_children(self, parent: TaskLog) -> None:
        """A child may outlast its parent's record of it. It would be in no tree, and might be started again."""
        for op in tree.starts_in_doubt(parent.state):
            async with self._log.open(child_id(parent.state.id, op.key), must_exist=False) as child:
                if child.state.exists:
                    await parent.append(ACTOR, partial(tree.proof_of_start, child.state.id))

    async def _pass_order(self, child: TaskLog, parent: TaskLog) -> None:
        if tree.order_for(child.state, parent.state) is not None:
            await parent.refresh()
            await child.append(ACTOR, lambda state: tree.order_for(state, parent.state))

    async def _go_through_children(self, parent: TaskLog) -> None:
        state, family = parent.state, parent.state.family
        stop = family.stop and (family.stop[0], state.life.stopped, state.leases.withdrawal is not None)
        standing = stop, self._scans
        if self._gone_through.get(state.id) == standing:
            children = [child for child in family.unfinished.values() if child.news is None]
        else:
            children = list((family.children if state.leases.withdrawal else family.unfinished).values())
        for child in children:
            async with self._log.open(child.id, must_exist=False) as task:
                if not task.state.exists and child.news is None:
                    await self._make(state, child, task)
                if not _still_has(state, child):
                    return await self._go_through_children(parent)
                if task.state.family.lineage is not None:
                    await self.bring_up_to_date(task)
                elif not child.has_ended:
                    await self._give_up_on(parent, child, "its task does not exist, or was erased")
        self._gone_through[state.id] = standing
        if not family.unfinished:
            self._gone_through.pop(state.id)
        return None

    async def _give_up_on(self, parent: TaskLog, child: Child, reason: str) -> None:
        news = tree.given_up(child, reason)
        await parent.append(ACTOR, lambda state: news if state.readable and not child.has_ended else None)

    async def _make(self, parent: Task, child: Child, task: TaskLog) -> None:
        if child.setup is None or not _still_has(parent, child):
            return
        setup, op, in_thread = child.setup, parent.ledger.operations[child.op], self._context.machine.in_thread
        original = child.snapshot if setup.has_workspace else None
        await in_thread(partial(self._store.keys.create, child.id))
        args = op.args.value
        if (blob := op.args.blob) is not None:
            args = await in_thread(lambda: payloads.whole(self._store.repository(parent.id), blob))
        prompt = call_line(setup.program, args) if setup.program else args["prompt"]
        lineage, given = tree.lineage(parent, child), Payload(args) if setup.program else None
        async with self._with_no_cleanup() if original else nullcontext():
            try:
                snapshot = original and await in_thread(
                    partial(self._store.hand_over, original, parent, child.id, parent.owner)
                )
            except Damaged:
                return  # which its parent then hears
            body = ev.TaskSubmitted(Payload(prompt), digest(prompt.encode()), setup, None, given, lineage, snapshot)
            await task.append(
                parent.owner, lambda state: body if not state.exists and _still_has(parent, child) else None
            )

    async def _copy_blob(self, blob: Blob, source: str, target: str) -> None:
        repository = self._store.repository
        await self._context.machine.in_thread(
            lambda: repository(target).put_blob(repository(source).get_blob(blob.id), blob.id)
        )
