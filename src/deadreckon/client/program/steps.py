"""A run's steps, turns and recorded values. This runs on our loop, unless it says otherwise."""

from typing import Any, Literal

from deadreckon import errors
from deadreckon.client.program.path import Step
from deadreckon.client.program.tenure import Tenure
from deadreckon.projections.decide import budget, wants
from deadreckon.projections.state.operation import Operation
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Snapshot, Usage
from deadreckon.services.executor import footprint
from deadreckon.services.executor.lease import Fenced, Lease
from deadreckon.services.executor.program import HostedRun
from deadreckon.services.executor.session import Session

StepKind = Literal["step", "turn", "state"]


class Steps:
    def __init__(self, tenure: Tenure, lease: Lease, program: HostedRun, session: Session) -> None:
        self._tenure, self._lease, self._program, self._session = tenure, lease, program, session
        self._context, self._state, self._path = lease.context, lease.state, tenure.path
        self._turns_cleared: set[str] = set()
        self._writers: list[Step] = []
        self.take_turns = self._state.setup.program is not None
        """At the workspace. A block's own branches may wait for each other, until it uses `gather` or `map`."""
        program.has_turn = self._has_turn

    def recall_at_hand(self, name: str, kind: StepKind | None) -> tuple[bool, Any] | None:
        """For any thread: what `recall` gives, unless that takes the store or is an error."""
        if (step := self._state.program.steps.get(name)) is not None:
            return (True, step.value.copied()) if step.value.blob is None else None
        answer = self._lease.advance(wants.Step(name, kind == "turn")).answer
        is_limited = kind == "turn" and (budget.is_limited(self._state) or self._state.family.lineage is not None)
        is_plain = answer is not None and answer.kind == "compute" and not is_limited
        return (False, None) if is_plain and self._tenure.has_task else None

    async def recall(self, name: str, kind: StepKind | None = None) -> tuple[bool, Any]:
        """If the name is that of a turn that is yet to be taken, this raises past a limit."""
        await self._tenure.ask(wants.Step(name, kind == "turn"))
        if (step := self._state.program.steps.get(name)) is not None:
            return True, await self._context.unpack(self._state.id, step.value)
        if kind == "turn":
            await self._lease.is_past_tree_limit()
        self._tenure.check()
        if kind == "turn":
            self._turns_cleared.add(name)
        return False, None

    def _writer(self) -> Step | None:
        """The step that has the workspace."""
        return next((step for step in self._writers if step.name not in self._state.program.steps), None)

    def _has_turn(self, op: Operation) -> bool:
        return (writer := self._writer()) is None or op.name in writer.inner

    async def begin_in_turn(self, step: Step) -> None:
        """ONE-COMMIT: a commit beside it would hold half of its work, which a later run would then do again."""
        writer = self._writer()
        if not self.take_turns or (writer is not None and step.name in writer.inner):
            return await self.begin(step.name)

        def is_alone() -> bool:
            self._tenure.check()
            return self._writer() is step and not self._state.calls_in_flight

        self._writers.append(step)
        await self._tenure.until(is_alone)
        await self.begin(step.name)
        return await self._tenure.until(is_alone)  # a claim may have been on its way

    async def end_turn(self, step: Step) -> None:
        if step in self._writers:
            self._writers.remove(step)
            self._program.nudge()

    async def begin(self, name: str) -> None:
        await self._tenure.record_failures(name)
        try:
            self._session.check_files()
        except errors.WorkspaceGone:
            raise self._tenure.lost() from None
        await self._tenure.append(lambda _: ev.StepStarted(name))

    async def record(self, name: str, kind: StepKind, value: Any, usage: Usage, step: Step | None) -> Any:
        """The first value under a name stands, and is what comes back."""
        lease, with_files = self._lease, kind == "step"
        if (recalled := await self.recall(name, None if name in self._turns_cleared else kind))[0]:
            return recalled[1]
        if with_files and lease.folder is not None and self._context.log.mask.finds_in(value):
            raise errors.UsageError(
                f"the value of {name!r} holds a secret. It would come back masked, and could be written over the "
                "secret. Read and write such a file within one step."
            )
        self._path.note_success(name)
        await self._tenure.record_failures(name)
        payload, covers = await lease.pack(value), self._path.covered_by(step) if step else ()

        def recorded(snapshot: Snapshot | None) -> ev.StepRecorded | None:
            self._tenure.check()
            taken = name in self._state.program.steps or name in self._state.program.calls
            began = step.began_n if step and self._state.chain.n > step.began_n + (snapshot is not None) else None
            return None if taken else ev.StepRecorded(name, kind, payload, usage, snapshot, covers, began)

        async def take() -> Snapshot | None:
            self._session.check_folder()
            return await lease.checkpoint()

        try:
            if with_files and lease.folder is not None:
                async with self._program.working:
                    await lease.commit(take, recorded)
                footprint.forget_step(lease, name)
            else:
                await lease.decide(lambda _: recorded(None))
        except (Fenced, errors.WorkspaceGone):
            raise self._tenure.lost() from None
        return (await self.recall(name))[1]
