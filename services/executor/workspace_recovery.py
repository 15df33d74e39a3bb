"""Brings a task's folder back: from its last commit, or else from what a person accepts in its place."""

from deadreckon.errors import Damaged, DeadreckonError
from deadreckon.projections.decide import retention, workspace
from deadreckon.projections.state import memory
from deadreckon.runtime import process_cleanup
from deadreckon.schemas import events as ev
from deadreckon.schemas import work
from deadreckon.schemas.values import FilesChoice, GitState, Snapshot, shorten
from deadreckon.services.executor.footprint import forget_step, read_footprint, step_name
from deadreckon.services.executor.head_start import HeadStart
from deadreckon.services.executor.lease import ACTOR, Lease
from deadreckon.services.executor.phases import NeedsPerson, timed
from deadreckon.snapshots import tree

_FALLBACK_CANDIDATES = 1000


class _GitFellShort(DeadreckonError):
    code = "git"


class WorkspaceRecovery:
    def __init__(self, lease: Lease, records: list[ev.PhaseRecord], head_start: HeadStart) -> None:
        self._lease, self._state, self._records, self._head_start = lease, lease.state, records, head_start
        self._changed: tuple[str, ...] = ()
        self._present = False
        self._saved: str | None = None
        self._cut_off_step = next(reversed(lease.state.program.steps_under_way), None)

    async def run(self) -> None:
        """Raises NeedsPerson if the files cannot come back without a decision."""
        try:
            with timed(self._records, "restore"):
                await self._from_last_commit()
        except (Damaged, _GitFellShort) as error:
            with timed(self._records, "fallback"):
                await self._fall_back(error)
        if self._cut_off_step is not None:
            forget_step(self._lease, self._cut_off_step)

    async def _from_last_commit(self) -> None:
        lease, state, committed = self._lease, self._state, self._state.files.snapshot
        found = (
            await lease.ask_snapshotter(work.Inspect(lease.place, committed), work.Found)
            if committed
            else work.Found(None)
        )
        step = self._cut_off_step
        cut_off = next(
            (op.id for op in state.files.uncommitted if not op.external), None if step is None else step_name(step)
        )
        footprint = read_footprint(lease, cut_off) if cut_off else None
        plan = workspace.plan(state, found, footprint, lease.mode, cut_off_step=step)
        kept = set() if plan.only is None else {change.path for change in found.changes}.difference(plan.only)
        self._changed = tree.sample(
            [
                f"{tree.shown(each.path)} ({each.kind}{memory.KEPT if each.path in kept else ')'}"
                for each in found.changes
            ]
        )
        self._present = found.snapshot is not None and not found.half_restored
        # Git would take a person's branches and ignored files, so going back uses the snapshot wherever there is one.
        mode = "enabled" if state.files.going_back else lease.mode
        if plan.action == "ask":
            raise NeedsPerson(ev.WorkspaceQuestioned(plan.reason, self._changed))
        if committed is None:
            await self._head_start.offer("copy" if plan.action == "seed" else "snapshot")
        if plan.action == "seed":
            await lease.ask_snapshotter(work.Seed(lease.place, str(state.setup.source), not lease.in_pool), type(None))
            await self._adopt("adopted")
        elif committed is None or plan.action not in ("restored", "rolled_back") or plan.only == ():
            await self._adopt(plan.action)
        elif committed.git is not None and workspace.git_decides(committed, mode):
            shadowed = committed.id if lease.mode == "shadow" and not committed.git_only else None
            await self._adopt("rebuilt", await self._rebuild(committed.git, shadowed, accept=False))
        else:
            await self._make_way(jobs_too=plan.action == "restored")
            if plan.action == "restored":  # the model has now been told of the jobs that are gone
                await self._head_start.offer("restore")
            await self._adopt(plan.action, await self._restore(committed.id, plan.only))

    async def _fall_back(self, cause: DeadreckonError) -> None:
        lease, state = self._lease, self._state
        if state.files.choice == "git" and state.files.git is not None:
            return await self._adopt(
                "fell_back", await self._rebuild(state.files.git[1], None, accept=True), state.files.git[0]
            )
        candidates = tuple(retention.kept_ids(state, commits_only=True)[:_FALLBACK_CANDIDATES])
        intact: str | None = await lease.ask_snapshotter(work.FindIntact(lease.place, candidates), str | None)
        at = max(
            (n for n, kept in state.files.snapshots.items() if kept.snapshot.id == intact and not kept.saved), default=0
        )
        if state.files.choice == "snapshot" and intact is not None:
            await self._make_way(jobs_too=True)
            return await self._adopt("fell_back", await self._restore(intact), at)
        offers: dict[FilesChoice, str] = {"keep": "the folder as it is"} if self._present else {}
        if intact is not None:
            offers["snapshot"] = f"the snapshot of event {at}, {self._loses(at)}"
        if state.files.git is not None and (state.files.git[1].is_repository or isinstance(cause, _GitFellShort)):
            offers["git"] = (
                f"what Git can rebuild as of event {state.files.git[0]}, without ignored files, "
                f"{self._loses(state.files.git[0])}"
            )
        if not offers:
            raise cause
        reason = shorten(f"the last commit of the workspace cannot be brought back: {cause}")
        raise NeedsPerson(
            ev.WorkspaceQuestioned(reason, tuple(f"{c}: {text}" for c, text in offers.items()), tuple(offers))
        )

    def _loses(self, n: int) -> str:
        later = memory.changed_files_since(self._state, n)
        return f"losing any files written by {memory.named(later)}" if later else "after which no tool ran"

    async def _make_way(self, *, jobs_too: bool) -> None:
        lease = self._lease
        for job in self._state.ledger.running_jobs if jobs_too else ():  # they work in files that are gone
            await process_cleanup.end_job(lease.context, lease.task, job, ACTOR, ev.JobEnded(job.id, "lost"))

        async def save() -> Snapshot | None:
            saved: Snapshot | None = await lease.ask_snapshotter(work.Save(lease.place), Snapshot | None)
            self._saved = saved.id if saved else None
            return saved

        def pin(saved: Snapshot | None) -> ev.WorkspaceSaved | None:
            pinned = any(
                kept.pinned and kept.snapshot.id == self._saved for kept in self._state.files.snapshots.values()
            )
            return ev.WorkspaceSaved(saved) if saved and saved.entries and not pinned else None

        await lease.commit(save, pin)  # NOTHING-DESTROYED: pinned before anything is replaced

    async def _restore(self, snapshot_id: str, only: tuple[bytes, ...] | None = None) -> tuple[str, ...]:
        lease, state = self._lease, self._state
        original = (state.files.snapshot.copied_from if state.files.snapshot else None) or state.files.path
        trusted = not lease.in_pool and lease.sandbox is None
        request = work.Restore(lease.place, snapshot_id, self._saved, only, original, trusted)
        return tuple(await lease.ask_snapshotter(request, list[str]))

    async def _rebuild(self, git: GitState, compare_with: str | None, *, accept: bool) -> tuple[str, ...]:
        lease = self._lease
        await self._make_way(jobs_too=True)
        rebuilt = await lease.ask_snapshotter(
            work.Rebuild(lease.place, git, self._saved, accept, compare_with), work.Rebuilt
        )
        if rebuilt.comparison is not None:
            await lease.append(rebuilt.comparison)
        if rebuilt.losses and not accept:
            raise _GitFellShort(f"Git would lose {'; and '.join(rebuilt.losses)}")
        return (*rebuilt.losses, *(["whatever Git ignores"] if accept else []))

    async def _adopt(
        self, action: ev.WorkspaceAction, left_out: tuple[str, ...] = (), as_of: int | None = None
    ) -> None:
        lease = self._lease

        def recovered(snapshot: Snapshot | None) -> ev.WorkspaceRecovered:
            assert snapshot is not None
            details = self._changed, left_out, as_of, lease.sandbox is not None
            return ev.WorkspaceRecovered(action, str(lease.folder), snapshot, *details)

        await lease.commit(lambda: lease.checkpoint(adopt=True, with_git=action == "adopted"), recovered)
