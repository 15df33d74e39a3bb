"""A task's log as spans, named by OpenTelemetry's GenAI conventions.

Ids and times come from the log alone, so a crash loses no span, and one that is sent again is the same span.
"""

import hashlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from msgspec import Struct, field

from deadreckon.projections.state import chain
from deadreckon.projections.state.operation import Attempt, Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import span_attributes as about
from deadreckon.projections.views.span_attributes import Attributes
from deadreckon.schemas import events as ev
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.values import Payload, Snapshot, Usage, shorten

_NAME_CHARS = 128
_FIRST_EXCHANGE = "event/1"
_AT_WORK = "working", "ending"
# These may begin or settle operations that they do not name.
_SWEEPING = ev.ModelReplied, ev.StopRequested, ev.ExchangeClosed, ev.TaskRewound, ev.TaskHeld, ev.ChainRepaired


class Place(NamedTuple):
    """Where a task's spans go."""

    trace: bytes
    parent: bytes | None = None
    """The span of the operation that started it, if it is a child."""
    origin: tuple[bytes, bytes] | None = None
    """The trace and the first span of the task that it is a fork of."""


class Span(Struct, frozen=True):
    task: str
    trace: bytes
    id: bytes
    parent: bytes | None
    name: str
    start: float
    end: float
    attributes: Attributes
    content: Attributes = field(default_factory=dict)
    """Whatever may quote a prompt, a reply, arguments or a result. It is sent only if the user asks."""
    error: str | None = None
    """A word of our own for the kind of failure."""
    is_request: bool = False
    link: tuple[bytes, bytes] | None = None


def trace_id(first: Event) -> bytes:
    """Of the tree whose root begins with this event. Another home may have a task of the same id."""
    return hashlib.sha256(f"{first.envelope.task}/{first.envelope.id}".encode()).digest()[:16]


def span_id(trace: bytes, task: str, label: str = _FIRST_EXCHANGE) -> bytes:
    return hashlib.sha256(trace + f"{task}/{label}".encode()).digest()[:8]


class SpanFold:
    """Folds one task, and gives the spans that each event ends."""

    def __init__(self, task_id: str, place: Place) -> None:
        self.task, self._place = Task(task_id), place
        self._exchange = _FIRST_EXCHANGE
        self._began: float | None = None
        """Of the exchange, while it lasts."""
        self._spent_before, self._asked = Usage(), Payload("")
        self._times: dict[int, float] = {}
        """By position, since the last request to the model."""
        self._outage_until = self._leased_at = self._heard_at = self._pending_at = 0.0
        self._lost_worker = self._recovers = False
        self._open: dict[str, Operation] = {}
        self._call_ids: dict[str, str] = {}
        self._attempts: dict[str, Attempt] = {}
        self._approvals: dict[str, tuple[str, float]] = {}
        self._waits: dict[str, float] = {}

    @property
    def is_done(self) -> bool:
        """Whether no span is to come unless someone takes the task up again."""
        return self._began is None and self.task.leases.current is None and not self.task.ledger.unchecked

    def accept(self, seq: int, data: bytes) -> list[Span]:
        task = self.task
        before, spent, was_at_work = task.files.snapshot, task.memory.spent, task.life.stage in _AT_WORK
        if (event := chain.accept(task, seq, data)) is None or (body := event.body) is None:
            return []
        if task.life.erasure is not None:
            self._began = None
            return []
        wakes = isinstance(body, ev.LeaseAcquired) or not was_at_work
        if isinstance(body, ev.TaskSubmitted) or (self._began is None and wakes and task.life.stage in _AT_WORK):
            self._exchange, self._began, self._spent_before = f"event/{task.chain.n}", event.at, spent
            self._asked = body.text if isinstance(body, ev.MessageSent) else task.program.args or task.prompt
        spans = [
            *self._of_thinking(body, event.at),
            *self._of_worker(body, event.at),
            *self._of_files(body, event.at, before),
            *self._of_operations(body, event),
        ]
        is_left_open = isinstance(body, ev.PathClosed) and body.left_open
        if self._began is not None and (is_left_open or isinstance(body, ev.ExchangeClosed)):
            spans.append(self._of_exchange(self._began, body, event.at))
            self._began = None
        self._times[task.chain.n] = self._heard_at = event.at
        return spans

    def _id(self, label: str) -> bytes:
        return span_id(self._place.trace, self.task.id, label)

    def _span(
        self,
        name: str,
        times: tuple[float, float],
        attributes: Mapping[str, about.Attribute | None],
        content: Attributes | None = None,
        error: str | None = None,
        *,
        label: str | None = None,
        under: str | None = None,
        is_request: bool = False,
    ) -> Span:
        """Its label is by default that of the event which ends it, and its parent the exchange."""
        label = label or f"{name}/{self.task.chain.n}"
        is_first = label == _FIRST_EXCHANGE
        known = {"deadreckon.task.id": self.task.id, "error.type": error, **attributes}
        return Span(
            self.task.id,
            self._place.trace,
            self._id(label),
            self._place.parent if is_first else self._id(under or self._exchange),
            shorten(name, _NAME_CHARS),
            min(times),  # two hosts' clocks may differ
            times[1],
            {key: value for key, value in known.items() if value is not None},
            content or {},
            error,
            is_request,
            self._place.origin if is_first else None,
        )

    def _of_exchange(self, began: float, body: ev.Body, at: float) -> Span:
        task = self.task
        status = body.status if isinstance(body, ev.ExchangeClosed) else "waiting"
        content = about.messages(self._asked, task.life.answer)
        content |= about.reason(task.life.failure.reason if task.life.failure else "")
        attributes = about.agent(task) | about.usage(task.memory.spent, less=self._spent_before)
        error = (task.life.failure.phase if task.life.failure else "failed") if status == "failed" else None
        return self._span(
            f"invoke_agent {attributes['gen_ai.agent.name']}",
            (began, at),
            attributes | {"deadreckon.task.status": status},
            content,
            error,
            label=self._exchange,
            under=_FIRST_EXCHANGE,
        )

    def _since(self, n: int | None) -> float:
        """When something began that was built from the log up to this position, or else up to the last event."""
        return self._times.get(n or 0, self._heard_at)

    def _chat(
        self, times: tuple[float, float], attributes: Attributes, content: Attributes, error: str | None = None
    ) -> Span:
        attributes = about.chat(self.task) | attributes
        name = f"chat {attributes.get('gen_ai.request.model', '')}".strip()
        start, self._outage_until = max(times[0], self._outage_until), 0.0
        return self._span(name, (start, times[1]), attributes, content, error, is_request=True)

    def _of_thinking(self, body: ev.Body, at: float) -> Iterator[Span]:
        """A model's turns, and a program's steps and waits."""
        match body:
            case ev.ModelReplied():
                self._call_ids |= {intent.op: intent.call_id for intent in body.intents}
                yield self._chat((self._since(body.seen), at), about.reply(body), about.turn(self.task, body))
                self._times.clear()
            case ev.ReplyDiscarded():
                yield self._chat((self._heard_at, at), about.usage(body.usage), about.reason(body.reason), body.cause)
            case ev.ModelUnavailable():
                yield self._chat((self._heard_at, at), {}, about.reason(body.reason), "unavailable")
                self._outage_until = body.until.timestamp()
            case ev.MemoryCompacted():
                attributes = about.usage(body.usage) | {"deadreckon.compaction": body.cause}
                yield self._chat((self._since(body.seen), at), attributes, about.messages(None, body.summary))
            case ev.StepRecorded(kind="turn"):
                content = about.messages(None, body.value)
                yield self._chat((self._since(body.began), at), about.usage(body.usage), content)
            case ev.StepRecorded(kind="step"):
                content = {"deadreckon.step.value": body.value.text}
                yield self._span("step", (self._since(body.began), at), {"deadreckon.name": body.name}, content)
            case ev.StepFailed():
                content = about.reason(body.reason)
                yield self._span("step", (self._heard_at, at), {"deadreckon.name": body.name}, content, "failed")
            case ev.WaitStarted():
                self._waits[body.name] = at
            case ev.WaitEnded():
                ending: Attributes = {"deadreckon.name": body.name, "deadreckon.wait.timed_out": body.timed_out}
                yield self._span("wait", (self._waits.pop(body.name, at), at), ending)

    def _of_worker(self, body: ev.Body, at: float) -> Iterator[Span]:
        leases = self.task.leases
        lease: Attributes = {"deadreckon.worker": leases.last_worker, "deadreckon.lease": leases.epoch}
        match body:
            case ev.LeaseAcquired():
                self._leased_at, self._recovers, self._lost_worker = at, self._lost_worker, False
                self._pending_at = 0.0
            case ev.LeaseRegained():
                self._lost_worker = False
            case ev.LeaseExpired():
                self._lost_worker = True
                yield self._span("worker_lost", (self._heard_at, at), lease, about.reason(body.reason), "worker_lost")
            case ev.RecoveryFinished() | ev.PhasesRecorded() if body.phases:
                failed = next((each for each in body.phases if each.failure), None)
                seconds = body.seconds if isinstance(body, ev.RecoveryFinished) else sum(p.seconds for p in body.phases)
                lease |= {f"deadreckon.{each.phase}.seconds": each.seconds for each in body.phases}
                name = "recovery" if self._recovers else "start"
                yield self._span(
                    "reconcile" if body.phases[0].phase == "reconcile" else name,
                    (max(self._leased_at, at - seconds), at),
                    lease,
                    about.reason(failed.reason or "" if failed else ""),
                    failed.failure if failed else None,
                )

    def _of_files(self, body: ev.Body, at: float, before: Snapshot | None) -> Iterator[Span]:
        snapshot: Snapshot | None = getattr(body, "snapshot", None)
        if isinstance(body, ev.CheckpointFailed):
            yield self._span("snapshot", (at, at), {}, about.reason(body.reason), body.kind)
        elif isinstance(body, ev.WorkspacePending):
            self._pending_at = at
        elif isinstance(body, ev.WorkspaceRecovered) and body.action != "adopted":
            attributes = about.snapshot(body.snapshot) | {"deadreckon.workspace.action": body.action}
            began, self._pending_at = self._pending_at or self._heard_at, 0.0
            yield self._span("restore", (began, at), attributes)
        elif snapshot is not None and (before is None or snapshot.id != before.id):
            yield self._span(
                "snapshot", (at - snapshot.seconds, at), about.snapshot(snapshot), under=getattr(body, "op", None)
            )

    def _of_operations(self, body: ev.Body, event: Event) -> Iterator[Span]:
        ledger = self.task.ledger
        named = [intent.op for intent in body.intents] if isinstance(body, ev.ModelReplied) else []
        named += [body.op] if hasattr(body, "op") else []
        touched = [ledger.operations[op] for op in named if op in ledger.operations]
        self._open |= {op.id: op for op in touched if op.intended_n == self.task.chain.n}
        if isinstance(body, _SWEEPING):
            touched = list(self._open.values())
        for op in touched:
            yield from self._within(op, body, event)
            is_left = op.state == "unknown" and isinstance(body, ev.ExchangeClosed)
            if op.id in self._open and (op.id not in ledger.open or is_left):
                yield self._of_operation(self._open.pop(op.id), event.at)

    def _of_operation(self, op: Operation, at: float) -> Span:
        return self._span(
            f"execute_tool {op.tool}",
            (op.intended_at, at),
            about.call(op, self._call_ids.pop(op.id, op.id)),
            about.call_content(op),
            None if op.state == "confirmed" else op.state,
            label=op.id,
            under=op.parent,
        )

    def _within(self, op: Operation, body: ev.Body, event: Event) -> Iterator[Span]:
        """An operation's waits for approval, attempts, lookups and verdicts."""
        at, actor = event.at, event.envelope.actor
        if op.id in self._approvals and (op.request is None or isinstance(body, ev.ApprovalRequested)):
            label, since = self._approvals.pop(op.id)
            outcome = {ev.ApprovalGranted: "granted", ev.ApprovalDenied: "denied"}.get(type(body))
            decision = {"deadreckon.outcome": outcome or "withdrawn", "deadreckon.actor": actor if outcome else None}
            note = about.reason(getattr(body, "note", ""))
            yield self._span("approval", (since, at), decision, note, label=label, under=op.id)
        if (attempt := self._attempts.get(op.id)) is not None and attempt.outcome != "open":
            del self._attempts[op.id]
            yield self._of_attempt(op, attempt, at)
        match body:
            case ev.ApprovalRequested():
                self._approvals[op.id] = f"approval/{self.task.chain.n}", at
            case ev.AttemptStarted():
                self._attempts[op.id] = op.attempts[-1]
            case ev.LookupFinished():
                times, found = (body.started.timestamp(), at), {"deadreckon.lookup.found": body.found}
                error = "failed" if body.error else None
                yield self._span("lookup", times, found, about.reason(body.error or ""), error, under=op.id)
            case ev.OperationResolved():
                verdict = {"deadreckon.outcome": body.verdict, "deadreckon.actor": actor}
                yield self._span("verdict", (at, at), verdict, about.reason(body.note), under=op.id)

    def _of_attempt(self, op: Operation, attempt: Attempt, at: float) -> Span:
        error = None if op.state == "confirmed" else "unknown" if attempt.outcome == "lost" else "refused"
        return self._span(
            "attempt",
            (attempt.started_at, at),
            {"deadreckon.attempt": attempt.number, "deadreckon.worker": attempt.worker},
            about.reason(attempt.reason),
            "cut_off" if error == "unknown" and not self.task.holds(attempt.epoch) else error,
            label=f"{op.id}/{attempt.number}",
            under=op.id,
        )
