"""The oracle's checks of files: the journal that tools and steps write, and what a person has added."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path

from deadreckon.errors import DeadreckonError
from deadreckon.projections.decide import retention
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Snapshot
from deadreckon.services.executor.footprint import SLACK_NS
from deadreckon.snapshots import archive, tree
from deadreckon.snapshots.cache import TICK_NS
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator import outside


class FileOracle:
    def __init__(self, repository: Callable[[str], Repository], breach: Callable[[str, str], None]) -> None:
        self._repository, self._breach = repository, breach
        self._added: dict[str, list[Path]] = defaultdict(list)
        """By the person, and not taken out on their word."""
        self._journals: dict[str, dict[int, str]] = defaultdict(lambda: {0: ""})
        """What each task's journal must hold, from each position on."""
        self._may_keep: dict[str, set[str]] = defaultdict(set)
        """What else a recovery may find in it and keep: on a person's word, or from a part of the log that is lost."""
        self._asked_to_replace: set[str] = set()
        self._saved: dict[str, list[Snapshot]] = defaultdict(list)
        self._pending: dict[str, ev.WorkspacePending] = {}
        self.counts = Counter[str]()
        """Of what was done while the files were pending."""

    def add(self, task: str, path: Path, root: Path) -> None:
        """A person adds a file, which holds its own name. `root` has the homes.

        File times are real. So each file is written clearly before or after whatever a recovery compares it with,
        and the seed alone decides what that recovery does.
        """
        beats = [each.stat().st_mtime_ns for each in root.rglob("*.footprint")]
        time.sleep(max(0, max(beats, default=0) + SLACK_NS + TICK_NS - time.time_ns()) / 1e9)
        path.write_text(path.name)
        written_ns, probe = path.stat().st_ctime_ns, root / "file clock"
        probe.touch()
        while probe.stat().st_ctime_ns <= written_ns:
            probe.touch()
        self._added[task].append(path)

    def _journal_at(self, task: Task, n: int) -> str:
        return next(text for at, text in reversed(self._journals[task.id].items()) if at <= n)

    def _with_unfinished(self, task: Task, journal: str) -> set[str]:
        calls = (op for op in task.ledger.operations.values() if op.tool == "append" and op.attempts)
        texts = [*(op.args.value["text"] for op in calls if op.state != "confirmed"), *task.program.steps_under_way]
        return {journal + text + end for text in texts for end in ("", "\n")}

    def on_cut(self, before: Task, left: Task) -> None:
        journals, n = self._journals[before.id], left.chain.n
        self._pending.pop(before.id, None)
        if left.files.choice == "restore":  # the log has lost that this was done, so it is done again
            self._asked_to_replace.add(left.id)
        self._may_keep[before.id] |= {self._journal_at(before, at) for at in range(n, before.chain.n + 1)}
        self._may_keep[before.id] |= self._with_unfinished(before, self._journal_at(before, before.chain.n))
        self._journals[before.id] = {at: text for at, text in journals.items() if at <= n}

    def on_event(self, task: Task, body: ev.Body | None) -> None:
        self._check_journal(task, body)
        self._check_pending(task, body)
        if isinstance(body, ev.OperationConfirmed) and body.child is not None:
            self._journals[body.receipt.text][0] = self._journal_at(task, task.chain.n)
        if isinstance(body, ev.TaskRewound) or (isinstance(body, ev.TaskResumed) and body.files == "restore"):
            self._asked_to_replace.add(task.id)
        elif isinstance(body, ev.WorkspaceSaved):
            self._saved[task.id].append(body.snapshot)
        elif isinstance(body, ev.WorkspaceRecovered):
            self._check_added(task)
            self._asked_to_replace.discard(task.id)

    def _check_pending(self, task: Task, body: ev.Body | None) -> None:
        if isinstance(body, ev.WorkspacePending):
            self._pending[task.id] = body
        elif isinstance(body, ev.WorkspaceRecovered | ev.LeaseAcquired):
            self._pending.pop(task.id, None)
        elif (pending := self._pending.get(task.id)) is None:
            return
        elif isinstance(body, ev.ModelReplied):
            self.counts[f"reply_during_{pending.work}"] += 1
        elif isinstance(body, ev.AttemptStarted) and (body.contract.effect, pending.work) == ("none", "snapshot"):
            self.counts["read_during_snapshot"] += 1
        elif isinstance(body, ev.AttemptStarted | ev.ExchangeClosed):
            self._breach("ONE-COMMIT", f"{task.id}: {body.TYPE} came during the {pending.work} of its files")

    def _check_journal(self, task: Task, body: ev.Body | None) -> None:
        expected = self._journal_at(task, task.chain.n)
        if isinstance(body, ev.TaskResumed) and body.files == "keep":
            self._may_keep[task.id] |= self._with_unfinished(task, expected)
        if isinstance(body, ev.TaskRewound):
            expected = self._journal_at(task, body.to)
        elif isinstance(body, ev.OperationConfirmed) and (op := task.ledger.operations[body.op]).tool == "append":
            expected += f"{op.args.value['text']}\n"
        elif isinstance(body, ev.StepRecorded):
            expected += f"{body.name}\n"
        elif getattr(body, "snapshot", None) is None or isinstance(body, ev.WorkspaceSaved):
            return
        held = expected if task.files.snapshot is None else self._read(task, task.files.snapshot)
        if isinstance(body, ev.WorkspaceRecovered) and held is not None and held in self._may_keep[task.id]:
            expected = held
            if min(task.files.snapshots, default=0) == task.chain.n:  # the first snapshot stands for all before it
                self._journals[task.id] = {0: held}
        self._journals[task.id][task.chain.n] = expected
        if held != expected:
            text = f"{task.id}: at event {task.chain.n} the files hold {held!r}, and the log {expected!r}"
            self._breach("ONE-COMMIT", text)

    def _check_added(self, task: Task) -> None:
        for path in [path for path in self._added[task.id] if not path.is_file() or path.read_text() != path.name]:
            self._added[task.id].remove(path)
            if task.id not in self._asked_to_replace:
                self._breach("NOTHING-DESTROYED", f"{task.id}: a person's {path.name} is gone from the folder, unasked")
            elif not any(self._read(task, each, path.name) == path.name for each in self._saved[task.id]):
                self._breach("NOTHING-DESTROYED", f"{task.id}: a person's {path.name} was removed, and not saved")

    def _read(self, task: Task, snapshot: Snapshot, name: str = outside.JOURNAL) -> str | None:
        try:
            repository = self._repository(task.id)
            root = tree.load_manifest(repository, snapshot.id).root
            entry = tree.children(repository, root).get(name.encode())
            return b"".join(archive.contents(repository, entry)).decode() if entry else ""
        except DeadreckonError:
            return None

    def check_history(self, task: Task) -> None:
        """Once all is over."""
        self._check_added(task)
        kept = set(retention.kept_ids(task))
        for n, each in task.files.snapshots.items():
            held = self._read(task, each.snapshot) if each.snapshot.id in kept else ""
            if held is None or not (each.saved or each.expired or held == self._journal_at(task, n)):
                self._breach("NOTHING-DESTROYED", f"{task.id}: the snapshot of event {n} does not come back")
