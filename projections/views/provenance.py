"""A replay that remembers which event said what, so that a report can name its evidence."""

import re
from collections import defaultdict
from typing import Literal

from msgspec import Struct

from deadreckon.projections.state import chain, memory, rewinding
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import routes
from deadreckon.schemas import events as ev
from deadreckon.schemas.contracts import Contract, Reach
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


class HandUndo(Struct, frozen=True):
    actor: str
    note: str
    duplicates: int
    """Those that were known then. It does not answer for one that comes to light later."""


class Rewind(Struct, frozen=True):
    event: Event
    to: int
    source: int | None
    """The position of the snapshot that is to come back."""
    outlived: list[str]
    """The outside actions that memory at `to` has no news of."""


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
    rewind: Rewind | None

    @property
    def found_vacant(self) -> bool:
        return self.saved is None and not self.body.changed and self.body.action in _RETURNS


class Provenance:
    def __init__(self, task_id: str) -> None:
        self.task = Task(task_id)
        self._begin()

    def _begin(self) -> None:
        self.events_of: dict[str, list[int]] = defaultdict(list)
        """By operation or job."""
        self._last: dict[type[ev.Body], int] = {}
        self.contracts: dict[str, Contract] = {}
        self.reach: dict[str, Reach] = {}
        """These two keep the tools that the task no longer has."""
        self.returns: list[Return] = []
        self.rewinds: list[Rewind] = []
        self.awaited: Rewind | None = None
        """A rewind whose files no worker has put back yet."""
        self.withdrawals: list[tuple[int, int | None]] = []
        """Where `stop --all` withdrew the task's access, and where that was given back."""
        self.hand_undos: dict[str, HandUndo] = {}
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

    def position(self, *kinds: type[ev.Body]) -> list[int]:
        """Of the last event of each kind."""
        return sorted(self._last[kind] for kind in kinds if kind in self._last)

    def add(self, seq: int, message: bytes) -> None:
        task = self.task
        withdrawn, cut_off = task.leases.withdrawal is not None, [op for op in task.files.uncommitted if op.external]
        is_new_child = task.family.lineage is not None and task.files.path is None  # its first files are no return
        if (event := chain.accept(task, seq, message)) is None or (body := event.body) is None:
            return
        if task.life.erasure is not None:  # one that was cut off has left events before it
            self._begin()
            return
        self._last[type(body)] = n = task.chain.n
        if task.leases.withdrawal is not None and not withdrawn:
            self.withdrawals.append((n, None))
        elif task.leases.withdrawal is None and withdrawn:
            self.withdrawals[-1] = self.withdrawals[-1][0], n
        match body:
            case ev.OperationEvent() if body.op in task.ledger.operations:
                self.events_of[body.op].append(n)
                self._watch(body, event.envelope.actor)
            case ev.UndoRequested() | ev.RevokeRequested() | ev.RequestIntended():
                self.events_of[body.op].append(n)
            case ev.JobStarted() | ev.JobEnded():
                self.events_of[body.job].append(n)
            case ev.ToolsLoaded():
                self.contracts |= body.contracts
                self.reach |= {name: body.reach.get(name, Reach()) for name in body.contracts}
            case ev.WorkspaceSaved() if n in task.files.snapshots:  # one after a break in the log may be left out
                self._saved = n
            case ev.WorkspaceRecovered():
                self.sandboxed = body.sandboxed
                if (body.action in _RETURNS and not is_new_child) or self.awaited is not None:
                    self._note_return(event, body, cut_off)
                self._saved = self.awaited = None
            case ev.TaskRewound():
                source = rewinding.files_position(task, body.to)
                outlived = [op.id for op in rewinding.outside_since(task, body.to)]
                self.rewinds.append(Rewind(event, body.to, source, outlived))
                self.awaited = self.rewinds[-1] if source is not None else None
            case ev.HistoryInherited():
                self.events_of.update({given.op: [n] for given in body.operations})

    def _note_return(self, event: Event, body: ev.WorkspaceRecovered, cut_off: list[Operation]) -> None:
        task, rewind = self.task, self.awaited
        source = body.as_of or (rewind.source if rewind else rewinding.files_position(task, task.chain.n - 1))
        lost = cut_off if body.as_of is None else memory.changed_files_since(task, body.as_of)
        since = " after that snapshot" if lost and task.setup.wrapped else ""
        writers = "" if rewind else memory.named(lost) + since
        self.returns.append(Return(event, body, source, self._saved, writers, rewind))

    def search(self, sighting: Sighting, text: str) -> None:
        for name in dict.fromkeys(_MASK.findall(text)):
            if sighting not in self.secrets[name][-1:]:
                self.secrets[name].append(sighting)

    def _watch(self, body: ev.OperationEvent, actor: str) -> None:
        op = self.task.ledger.operations[body.op]
        match body:
            case ev.AttemptStarted():
                if op.tool in routes.COMMAND_TOOLS:
                    self.sandboxes[op.id] = self.sandbox
                if body.attempt == 1 and body.contract.effect != "workspace":
                    self._look(op.id, "arguments", op.args)
            case ev.UndoneByHand():
                self.hand_undos[op.id] = HandUndo(actor, body.note, op.duplicates)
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
        sighting = Sighting(self.task.chain.n, op, place)
        self.search(sighting, payload.text)
        if (blob := payload.without_reply.blob) is not None:
            self.unread.append((sighting, blob))
