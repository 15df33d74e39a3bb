"""A replay that remembers which event said what, so that a report can name its evidence."""

import re
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from deadreckon.projections import chain, memory, routes
from deadreckon.projections.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Blob, Payload, Sandbox

Place = Literal["arguments", "output"]

_MASK = re.compile(r"\[secret ([^\s\]]{1,128})\]")
_RETURNS = ("restored", "rolled_back", "rebuilt", "fell_back")


class Sighting(Struct, frozen=True):
    """A value that an operation sent or got, at this event."""

    event: int
    op: str
    place: Place


class Return(Struct, frozen=True):
    """Files came back."""

    event: Event
    body: ev.WorkspaceRecovered
    source: int | None
    """The position of the snapshot that came back."""
    saved: int | None
    """The position of the snapshot of what it replaced."""
    lost: str
    """The operations whose files no commit held."""

    @property
    def found_vacant(self) -> bool:
        return self.saved is None and not self.body.changed


class Trail:
    def __init__(self, task_id: str) -> None:
        self.task = Task(task_id)
        self.events_of: dict[str, list[int]] = defaultdict(list)
        """By operation or job."""
        self.last: dict[type[ev.Body], int] = {}
        self.returns: list[Return] = []
        self.withdrawals: list[tuple[int, int | None]] = []
        """Where `stop --all` withdrew the task's access, and where that was given back."""
        self.sandboxes: dict[str, Sandbox | None] = {}
        """By command, what it ran in."""
        self.secrets: dict[str, list[Sighting]] = defaultdict(list)
        self.unread: list[tuple[Sighting, Blob]] = []
        """Values that only the store holds whole, and that may hold a secret's mask."""
        self.sandboxed = False
        self._saved: int | None = None

    @property
    def sandbox(self) -> Sandbox | None:
        """A pool's sandbox is not in the setup. A command that it left external had a network or a shared folder."""
        return self.task.setup.sandbox or (Sandbox() if self.sandboxed else None)

    def add(self, seq: int, message: bytes) -> None:
        task = self.task
        withdrawn, cut_off = task.withdrawal is not None, list(task.uncommitted)
        if (event := chain.accept(task, seq, message)) is None or (body := event.body) is None:
            return
        self.last[type(body)] = n = task.n
        if task.withdrawal is not None and not withdrawn:
            self.withdrawals.append((n, None))
        elif task.withdrawal is None and withdrawn:
            self.withdrawals[-1] = self.withdrawals[-1][0], n
        match body:
            case ev.OperationEvent() if body.op in task.operations:
                self.events_of[body.op].append(n)
                self._watch(body)
            case ev.UndoRequested() | ev.RevokeRequested():
                self.events_of[body.op].append(n)
            case ev.JobStarted() | ev.JobEnded():
                self.events_of[body.job].append(n)
            case ev.WorkspaceSaved():
                self._saved = n
            case ev.WorkspaceRecovered():
                self.sandboxed = body.sandboxed
                if body.action in _RETURNS:
                    later = cut_off if body.as_of is None else memory.changed_files_since(task, body.as_of)
                    source = body.as_of or task.snapshot_position(n - 1 if self._saved is None else self._saved - 1)
                    self.returns.append(Return(event, body, source, self._saved, memory.named(later)))
                self._saved = None

    def search(self, sighting: Sighting, text: str) -> None:
        for name in dict.fromkeys(_MASK.findall(text)):
            if sighting not in self.secrets[name][-1:]:
                self.secrets[name].append(sighting)

    def _watch(self, body: ev.OperationEvent) -> None:
        op = self.task.operations[body.op]
        match body:
            case ev.AttemptStarted():
                if op.tool in routes.COMMAND_TOOLS:
                    self.sandboxes[op.id] = self.sandbox
                if body.attempt == 1 and body.contract.effect != "workspace":
                    self._look(op.id, "arguments", op.args)
            case ev.OperationConfirmed():
                self._look(op.id, "output", body.receipt)
            case ev.EvidenceRecorded():
                self._look(op.id, "output", body.content)
            case ev.LookupFinished():
                for receipt in (*body.receipts, Payload(body.error)):
                    self._look(op.id, "output", receipt)
            case ev.OperationFailed() | ev.OperationUnknown() | ev.AttemptRefused():
                self._look(op.id, "output", Payload(body.reason))

    def _look(self, op: str, place: Place, payload: Payload) -> None:
        sighting = Sighting(self.task.n, op, place)
        self.search(sighting, payload.text)
        if payload.blob is not None:
            self.unread.append((sighting, payload.blob))
