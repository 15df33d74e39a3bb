"""Holds a simulated run to the promises, after each stored event, each call of a tool and each effect."""

from collections import defaultdict
from collections.abc import Callable

import anyio

from deadreckon.errors import DeadreckonError
from deadreckon.projections import chain, promises, retention
from deadreckon.projections.task import Task
from deadreckon.runtime.ports import Stored
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Snapshot
from deadreckon.sim import outside
from deadreckon.sim.faults import FaultyConnection
from deadreckon.snapshots import archive, tree
from deadreckon.storage.repository import Repository
from deadreckon.tools import Call

_NAMES = {promises.CLAIM: "CLAIM-FIRST", promises.APPROVAL: "NO-BLIND-REPEAT", promises.LEASE: "FENCED"}
_SPINNING_EVENTS = 400
_NEED_NO_LEASE = ev.LeaseAcquired, ev.EvidenceRecorded, ev.WorkerEnded, ev.JobEnded


class Oracle:
    def __init__(self, repository: Callable[[str], Repository]) -> None:
        self.service: outside.Outside
        self.tasks: dict[str, Task] = {}
        self.breaches: list[str] = []
        self.stored: list[tuple[float, Event]] = []
        self._repository = repository
        self._checkers: dict[str, promises.Checker] = defaultdict(promises.Checker)
        self._journals: dict[str, dict[int, str]] = defaultdict(lambda: {0: ""})
        """What each task's journal must hold, from each position on."""
        self._invoked: set[tuple[str, int]] = set()

    def breach(self, promise: str, text: str) -> None:
        self.breaches.append(f"{promise} at {anyio.current_time():.3f} s: {text}")

    def on_call(self, call: Call) -> None:
        op = self.tasks[call.task].operations.get(call.op)
        if op is None or len(op.attempts) < call.attempt or op.key != call.key:
            self.breach("CLAIM-FIRST", f"{call.task} {call.op} was invoked with no claim for attempt {call.attempt}")
        if (call.key, call.attempt) in self._invoked:
            self.breach("CLAIM-FIRST", f"{call.task} {call.op} was invoked twice under one claim")
        self._invoked.add((call.key, call.attempt))

    def on_effect(self) -> None:
        texts = [effect.text for effect in self.service.effects]
        action = texts[-1].removeprefix(outside.UNDO)
        if texts.count(action) - texts.count(outside.UNDO + action) not in (0, 1):  # once undone, it may be done anew
            self.breach("NO-BLIND-REPEAT", f"{texts[-1]!r} took effect twice")
        for task in self.tasks.values():
            self._check_ledger(task)

    def on_store(self, writer: FaultyConnection, stored: Stored) -> None:
        task = self.tasks.setdefault(stored.task, Task(stored.task))
        holder = task.lease.worker if task.lease else None
        if (event := chain.accept(task, stored.seq, stored.data)) is None:
            return self.breach("LOG-IS-TRUTH", f"{task.id} has a stray: {task.strays[-1].reason}")
        body, checker = event.body, self._checkers[task.id]
        self.stored.append((anyio.current_time(), event))
        checker.see(event)
        if task.n == _SPINNING_EVENTS:
            self.breach("NEVER-STUCK", f"{task.id} spins: it has {task.n} events")
        while checker.breaches:
            found = checker.breaches.pop()
            self.breach(_NAMES[found.promise], f"{task.id}: {found.text}")
        if event.envelope.actor == "executor" and writer.worker != holder and not isinstance(body, _NEED_NO_LEASE):
            self.breach("FENCED", f"{task.id}: {event.envelope.type} was written by a worker with no lease")
        if isinstance(body, ev.OperationEvent):
            self._check_ledger(task)
        if isinstance(body, ev.ExchangeClosed) and body.status == "completed":
            for op in task.operations.values():
                if op.state != "confirmed" and self.service.took_effect(op.key):
                    self.breach("HONEST-STATUS", f"{task.id} completed, and {op.id} is {op.state} though it happened")
        if task.setup.has_workspace:
            self._check_files(task, event)
        return None

    def _check_ledger(self, task: Task) -> None:
        for op in task.operations.values():
            happened = self.service.took_effect(op.key)
            if op.state in ("failed", "cancelled", "intended") and happened:
                self.breach("UNKNOWN-STAYS", f"{task.id} {op.id} ({op.tool}) is {op.state}, and happened")
            if op.state == "confirmed" and op.external and not happened:
                self.breach("UNKNOWN-STAYS", f"{task.id} {op.id} ({op.tool}) is confirmed, and did not happen")

    def _journal_at(self, task: Task, n: int) -> str:
        return next(text for at, text in reversed(self._journals[task.id].items()) if at <= n)

    def _check_files(self, task: Task, event: Event) -> None:
        body, expected = event.body, self._journal_at(task, task.n)
        if isinstance(body, ev.TaskRewound):
            expected = self._journal_at(task, body.to)
        elif isinstance(body, ev.OperationConfirmed) and (op := task.operations[body.op]).tool == "append":
            expected += f"{op.args.value['text']}\n"
        elif getattr(body, "snapshot", None) is None or isinstance(body, ev.WorkspaceSaved):
            return
        self._journals[task.id][task.n] = expected
        if task.snapshot is not None and (held := self._read_journal(task, task.snapshot)) != expected:
            self.breach("ONE-COMMIT", f"{task.id}: at event {task.n} the files hold {held!r}, and the log {expected!r}")

    def _read_journal(self, task: Task, snapshot: Snapshot) -> str | None:
        try:
            repository = self._repository(task.id)
            root = tree.load_manifest(repository, snapshot.id).root
            entry = dict(tree.read_nodes(repository, [root]))[root.content[0]].get(outside.JOURNAL.encode())
            return b"".join(archive.contents(repository, entry)).decode() if entry else ""
        except DeadreckonError:
            return None

    def check_history(self) -> None:
        """Once all is over."""
        for task in self.tasks.values():
            kept = set(retention.kept_ids(task))
            for n, each in task.snapshots.items():
                held = self._read_journal(task, each.snapshot) if each.snapshot.id in kept else ""
                if held is None or not (each.saved or each.expired or held == self._journal_at(task, n)):
                    self.breach("NOTHING-DESTROYED", f"{task.id}: the snapshot of event {n} does not come back")

    def check_view(self, view: Task) -> None:
        """A process's own fold, once it has caught up."""
        truth = self.tasks[view.id]
        if view.seq == truth.seq and (view.hash, view.operations) != (truth.hash, truth.operations):
            self.breach("LOG-IS-TRUTH", f"a process holds another state of {view.id} than the log gives")
