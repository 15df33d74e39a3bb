"""Holds a simulated run to the promises, after each stored event, each call of a tool and each effect."""

import random
from collections import Counter, defaultdict
from collections.abc import Callable

import anyio

from deadreckon.bus.ports import Stored
from deadreckon.projections.audit import promises
from deadreckon.projections.state import chain
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.storage.repository import Repository
from deadreckon.testing.simulator import awkward, outside
from deadreckon.testing.simulator.command_oracle import CommandOracle
from deadreckon.testing.simulator.faults import FaultyConnection
from deadreckon.testing.simulator.file_oracle import FileOracle
from deadreckon.tools.definition import Call

_NAMES = {promises.CLAIM: "CLAIM-FIRST", promises.APPROVAL: "NO-BLIND-REPEAT", promises.LEASE: "FENCED"}
_SPINNING_EVENTS = 400
_COMMANDS = "shell", "start_job"  # they need have no effect of their own
_NEED_NO_LEASE = ev.LeaseAcquired, ev.LeaseRegained, ev.EvidenceRecorded, ev.WorkerEnded, ev.JobEnded, ev.ChildChanged


def holder_of(task: Task) -> str | None:
    """The process. Each run of a program adds a number to its id."""
    return task.leases.current.worker.partition("_")[0] if task.leases.current else None


class Oracle:
    def __init__(self, repository: Callable[[str], Repository], chance: random.Random) -> None:
        self.service = outside.OutsideService(chance, self.on_call, self.on_effect)
        self.tasks: dict[str, Task] = {}
        self.breaches: list[str] = []
        self.stored: list[tuple[float, Task, Event]] = []
        self.files = FileOracle(repository, self.breach)
        self.commands = CommandOracle(self.service, self.breach)
        self.reached = Counter[str]()
        """The furthest position that each log has had."""
        self.on_event: list[Callable[[Task, ev.Body | None], None]] = [self.commands.on_event]
        self._checkers: dict[str, promises.Checker] = defaultdict(promises.Checker)
        self._claims, self._invoked = Counter[tuple[str, int]](), Counter[tuple[str, int]]()
        self._not_yet_held: set[str] = set()
        """Tasks whose log was cut. Until a hold or a claim, their ledger is that of an earlier time."""

    def breach(self, promise: str, text: str) -> None:
        self.breaches.append(f"{promise} at {anyio.current_time():.3f} s: {text}")

    def on_call(self, call: Call) -> None:
        claim = call.key, call.attempt
        self._invoked[claim] += 1
        if not self._claims[claim]:
            self.breach("CLAIM-FIRST", f"{call.task} {call.op} was invoked with no claim for attempt {call.attempt}")
        elif self._invoked[claim] > self._claims[claim]:
            self.breach("CLAIM-FIRST", f"{call.task} {call.op} was invoked twice under one claim")

    def on_effect(self) -> None:
        texts = [effect.text for effect in self.service.effects]
        action = texts[-1].removeprefix(outside.UNDO)
        if texts.count(action) - texts.count(outside.UNDO + action) not in (0, 1):  # once undone, it may be done anew
            self.breach("NO-BLIND-REPEAT", f"{texts[-1]!r} took effect twice")
        if all(action.rpartition(" ")[0] + side in texts for side in outside.SIDES) and action.endswith(outside.SIDES):
            self.breach("SAME-PATH", f"{action!r} took effect, and so has the other branch")
        for task in self.tasks.values():
            self._check_ledger(task)

    def on_cut(self, left: dict[str | None, list[Stored]]) -> None:
        for before in list(self.tasks.values()):
            task, checker = Task(before.id), promises.Checker()
            for stored in left.get(task.id, ()):
                if (event := chain.accept(task, stored.seq, stored.data)) is not None:
                    checker.see(event)
            if task.chain.n < before.chain.n:
                self.tasks[task.id], self._checkers[task.id] = task, checker
                self._not_yet_held.add(task.id)
                self.files.on_cut(before, task)

    def on_store(self, writer: FaultyConnection, stored: Stored) -> None:
        task = self.tasks.setdefault(stored.task, Task(stored.task))
        holder = holder_of(task)
        if (event := chain.accept(task, stored.seq, stored.data)) is None:
            return self.breach("LOG-IS-TRUTH", f"{task.id} has a stray: {task.chain.strays[-1].reason}")
        body, checker = event.body, self._checkers[task.id]
        self.stored.append((anyio.current_time(), task, event))
        checker.see(event)
        self.reached[task.id] = max(self.reached[task.id], task.chain.n)
        if isinstance(body, ev.AttemptStarted):
            self._claims[task.ledger.operations[body.op].key, body.attempt] += 1
        if isinstance(body, ev.TaskHeld | ev.AttemptStarted):
            self._not_yet_held.discard(task.id)
        if task.chain.n == _SPINNING_EVENTS:
            self.breach("NEVER-STUCK", f"{task.id} spins: it has {task.chain.n} events")
        while checker.breaches:
            found = checker.breaches.pop()
            self.breach(_NAMES[found.promise], f"{task.id}: {found.text}")
        is_last_check = isinstance(body, ev.StepOrdered | ev.LookupFinished) and body.op not in task.ledger.open
        needs_lease = event.envelope.actor == "executor" and not (is_last_check or isinstance(body, _NEED_NO_LEASE))
        if needs_lease and writer.worker != holder:
            self.breach("FENCED", f"{task.id}: {event.envelope.type} was written by a worker with no lease")
        if isinstance(body, ev.OperationEvent | ev.TaskHeld | ev.HoldReleased):
            self._check_ledger(task)
        if isinstance(body, ev.ExchangeClosed) and body.status == "completed":
            confirmed = {op.key for op in task.ledger.operations.values() if op.has_acted}
            for effect in self.service.effects:
                if effect.task == task.id and effect.key not in confirmed:
                    self.breach("HONEST-STATUS", f"{task.id} completed, and does not confirm {effect.text!r}")
        for listener in self.on_event:
            listener(task, body)
        if task.setup.has_workspace:
            self.files.on_event(task, body)
        return None

    def _check_ledger(self, task: Task) -> None:
        for op in task.ledger.operations.values():
            happened = self.service.took_effect(op.key)
            denies = (
                op.state in ("failed", "cancelled", "intended") and not op.partly and task.id not in self._not_yet_held
            )
            may_be_told = op.state == "cancelled" and task.chain.hold is not None  # by the home that made its claim
            if denies and happened and not may_be_told:
                self.breach("UNKNOWN-STAYS", f"{task.id} {op.id} ({op.tool}) is {op.state}, and happened")
            if op.tool == awkward.batched.name or op.duplicates:
                self._check_counts(task, op)
            needs_effect = op.external and op.tool not in _COMMANDS and not op.starts_child
            if op.state == "confirmed" and needs_effect and not (happened or self.commands.has_pushed(task, op)):
                self.breach("UNKNOWN-STAYS", f"{task.id} {op.id} ({op.tool}) is confirmed, and did not happen")

    def _check_counts(self, task: Task, op: Operation) -> None:
        items, subject = self.service.items_of(op.key), f"{task.id} {op.id} ({op.tool})"
        if op.duplicates and op.write is None:
            self.breach("HONEST-STATUS", f"{subject} is said to have a duplicate")
        elif op.done - items or (op.state == "confirmed" and len(items) < len(awkward.PARTS)):
            self.breach("UNKNOWN-STAYS", f"{subject} counts an item that did not happen")
        elif op.state == "failed" and op.size and items - op.done and task.id not in self._not_yet_held:
            self.breach("UNKNOWN-STAYS", f"{subject} denies an item that happened")

    def check_view(self, view: Task) -> None:
        """A process's own fold, once it has caught up."""
        truth = self.tasks[view.id]
        agrees = view.chain.hash == truth.chain.hash and view.ledger.operations == truth.ledger.operations
        if view.chain.seq == truth.chain.seq and not agrees:
            self.breach("LOG-IS-TRUTH", f"a process holds another state of {view.id} than the log gives")
