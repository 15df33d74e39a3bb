"""Checks the promises on a run of events. It keeps its own books, so that a fault in the fold cannot hide a breach."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct, field

from deadreckon.projections.decide import authority, hosts
from deadreckon.schemas import events as ev
from deadreckon.schemas import limits
from deadreckon.schemas.contracts import WRITE_TOOL, Contract
from deadreckon.schemas.envelope import Event
from deadreckon.schemas.gateway import Write
from deadreckon.schemas.values import Policy

Promise = Literal["claim-before-result", "approval-before-attempt", "one-lease-at-a-time"]
CLAIM: Promise = "claim-before-result"
APPROVAL: Promise = "approval-before-attempt"
LEASE: Promise = "one-lease-at-a-time"

_OUTCOMES = ev.OperationConfirmed, ev.OperationFailed, ev.OperationUnknown, ev.AttemptRefused
_NEED_A_CLAIM = *_OUTCOMES, ev.OperationResolved, ev.EvidenceRecorded, ev.LookupFinished, ev.CommandReached


class Breach(Struct, frozen=True):
    promise: Promise
    n: int
    text: str


class _Grant(Struct, frozen=True):
    approver: str
    entitled: bool
    expires_at: float
    revisions: int


class _Books(Struct):
    """On one operation."""

    tool: str
    undone_for: str | None = None
    revokes: bool = False
    write: Write | None = None
    owner: str | None = None
    claims: int = 0
    epoch: int | None = None
    excused: bool = False
    """Its claim may lie outside this log: in its owner's, or in a gap that the log admits."""
    closed: bool = False
    asked: bool = False
    denied: bool = False
    grant: _Grant | None = None


class Checker(Struct):
    """Give `see` each event of one task's chain, in order."""

    breaches: list[Breach] = field(default_factory=list)
    blind_from: int | None = None
    """The first event of a later release. It may have claimed, approved or leased, so judging ends there."""
    _operations: dict[str, _Books] = field(default_factory=dict)
    _lease: int | None = None
    _epoch: int = 0
    _held: bool = False
    _policy: Policy = Policy()
    _contracts: dict[str, Contract] | None = None
    _shapes: dict[str, str] = field(default_factory=dict)
    _revisions: Counter[str | None] = field(default_factory=Counter)
    """By tool, and under None those that bear on all."""

    def see(self, event: Event) -> None:
        if event.body is None and self.blind_from is None:
            self.blind_from = event.envelope.n
        if self.blind_from is None:
            self.breaches += [Breach(promise, event.envelope.n, text) for promise, text in self._judge(event)]
        self._learn(event)

    def _judge(self, event: Event) -> Iterable[tuple[Promise, str]]:
        match body := event.body:
            case ev.LeaseAcquired() if self._lease is not None:
                yield LEASE, f"lease {body.epoch} was taken while lease {self._lease} lasted"
            case ev.LeaseAcquired() if body.epoch <= self._epoch:
                yield LEASE, f"lease {body.epoch} was taken after lease {self._epoch}"
            case ev.LeaseAcquired() if self._held:
                yield LEASE, f"lease {body.epoch} was taken while the task was held"
            case ev.LeaseRegained() if self._lease is not None or body.epoch != self._epoch or self._held:
                yield LEASE, f"lease {body.epoch} was regained after another was taken, or while the task was held"
            case ev.LeaseReleased() | ev.LeaseExpired() | ev.RecoveryFinished() | ev.WorkspacePending() if (
                body.epoch != self._lease
            ):
                yield LEASE, f"{body.TYPE} names lease {body.epoch}, which is not the current one"
            case ev.AttemptStarted():
                yield from self._judge_claim(body, event.at)
            case ev.OperationEvent() if isinstance(body, _NEED_A_CLAIM):
                yield from self._judge_result(body)

    def _judge_claim(self, claim: ev.AttemptStarted, at: float) -> Iterable[tuple[Promise, str]]:
        if claim.epoch != self._lease:
            yield LEASE, f"{claim.op} was attempted under lease {claim.epoch}, which is not the current one"
        if (op := self._operations.get(claim.op)) is None:
            yield CLAIM, f"{claim.op} was attempted, and never intended"
            return
        if op.owner is not None:
            yield CLAIM, f"{claim.op} was attempted here, and only {op.owner} may attempt it"
        elif op.closed:
            yield CLAIM, f"{claim.op} was attempted after its result"
        if (lack := self._lack_of_approval(op, claim, at)) is not None:
            yield APPROVAL, f"{claim.op} ({op.tool}) was attempted {lack}"

    def _lack_of_approval(self, op: _Books, claim: ev.AttemptStarted, at: float) -> str | None:
        if op.denied:
            return "after it was denied"
        if op.revokes or (op.undone_for is not None and self._may_approve(op.undone_for)):
            return None
        if op.grant is None:
            loaded = (self._contracts or {}).get(op.tool, Contract())
            has_exception = any(case.approval is False for case in loaded.when)
            declared = claim.contract.approval or (loaded.approval and not has_exception)
            by_policy = any(fnmatchcase(op.tool, pattern) for pattern in self._policy.require_approval)
            by_policy = hosts.needs_approval(self._policy, op.write) if op.write else by_policy
            return "without the approval that it needs" if declared or by_policy or op.asked else None
        if not op.grant.entitled or not self._may_approve(op.grant.approver):
            return f"on the approval of {op.grant.approver}, whom the policy does not name"
        if op.grant.revisions != self._revisions_of(op.tool):
            return "on an approval from before its tool or its policy changed, or the task was rewound"
        # The gate reads the clock a moment before the claim is stamped.
        return "after its approval expired" if at > op.grant.expires_at + limits.CLOCK_SKEW_SECONDS else None

    def _judge_result(self, body: ev.OperationEvent) -> Iterable[tuple[Promise, str]]:
        op = self._operations.get(body.op)
        needed = body.attempt if isinstance(body, ev.EvidenceRecorded) else 1
        if op is None or (op.claims < needed and not op.excused):
            yield CLAIM, f"{body.op} has {body.TYPE} with no claim before it"
            return
        # Evidence and verdicts may come late. An attempt's own return, and its files, may not.
        own = isinstance(body, ev.AttemptRefused) or (isinstance(body, ev.OperationConfirmed) and body.evidence is None)
        commits = own or (isinstance(body, _OUTCOMES) and body.snapshot is not None)
        if commits and op.owner is None and (self._lease is None or op.epoch != self._lease):
            yield LEASE, f"the result of {body.op} was committed after the lease of its attempt had ended"

    def _revisions_of(self, tool: str) -> int:
        return self._revisions[tool] + self._revisions[None]

    def _may_approve(self, actor: str) -> bool:
        return self._policy.approvers is None or actor in self._policy.approvers

    def salvage(self, event: Event) -> None:
        """Take in, without judging, an event from past a break that a repair is about to close."""
        # A result there may have lost its claim, and then settles nothing.
        if not isinstance(event.body, (*_OUTCOMES, ev.OperationResolved, ev.OperationCancelled)):
            self._learn(event)

    def _learn(self, event: Event) -> None:
        match body := event.body:
            case ev.LeaseAcquired() | ev.LeaseRegained():
                self._lease, self._epoch = body.epoch, max(self._epoch, body.epoch)
            case ev.LeaseReleased() | ev.LeaseExpired() if body.epoch == self._lease:
                self._lease = None
            case ev.TaskHeld():
                for lost in body.attempts:
                    self._operations.setdefault(lost.op, _Books(lost.tool))
                self._admit_gap()
                self._held, self._epoch = True, max(self._epoch, body.epoch)
            case ev.HoldReleased():
                self._held = False
            case ev.ChainRepaired():
                self._admit_gap()
                self._held = False  # the break may hide the release
            case ev.ToolsLoaded():
                for tool, contract in (self._contracts or {}).items():
                    reshaped = self._shapes.get(tool) not in (None, body.shapes.get(tool))
                    self._revisions[tool] += body.contracts.get(tool) != contract or reshaped
                self._contracts, self._shapes = body.contracts, body.shapes
            case ev.TaskSubmitted() if body.lineage is not None:
                self._policy = body.lineage.policy
            case ev.PolicyLoaded():
                self._revisions.update(authority.tools_affected(self._policy, body.policy, self._contracts or ()))
                self._policy = body.policy
            case ev.TaskRewound():
                self._revisions[None] += 1
                self._withdraw_questions()
            case ev.StopRequested() if body.scope != "job":
                self._withdraw_questions()
            case _:
                self._learn_of_ledger(event)

    def _learn_of_ledger(self, event: Event) -> None:
        match body := event.body:
            case ev.ModelReplied():
                for intent in body.intents:
                    self._operations.setdefault(intent.op, _Books(intent.tool))
            case ev.CallIntended():
                self._operations.setdefault(body.op, _Books(body.tool))
            case ev.RequestIntended():
                self._operations.setdefault(body.op, _Books(WRITE_TOOL, write=body.write))
            case ev.UndoRequested() if body.undoes in self._operations:
                tool = self._operations[body.undoes].tool
                self._operations.setdefault(body.op, _Books(tool, undone_for=event.envelope.actor))
            case ev.RevokeRequested():
                self._operations.setdefault(body.op, _Books(body.tool, revokes=True))
            case ev.HistoryInherited():
                for given in body.operations:
                    self._operations[given.op] = _Books(given.tool, owner=given.owner, excused=bool(given.attempts))
            case ev.OperationEvent() if body.op in self._operations:
                self._learn_of(self._operations[body.op], body, event.envelope.actor)

    def _learn_of(self, op: _Books, body: ev.OperationEvent, actor: str) -> None:
        match body:
            case ev.AttemptStarted():
                op.claims, op.epoch, op.asked = op.claims + 1, body.epoch, False
            case ev.OperationConfirmed() | ev.OperationFailed() | ev.OperationCancelled():
                op.closed = True
            case ev.OperationResolved():
                op.asked, op.denied = False, op.denied and not body.retry
                op.closed = op.closed or (body.verdict != "unknown" and not body.retry)
            case ev.ApprovalRequested():
                op.asked, op.grant = True, None
            case ev.ApprovalGranted():
                grant = _Grant(actor, self._may_approve(actor), body.expires.timestamp(), self._revisions_of(op.tool))
                op.asked, op.denied, op.grant = False, False, grant
            case ev.ApprovalDenied():
                op.asked, op.denied, op.grant = False, True, None

    def _withdraw_questions(self) -> None:
        for op in self._operations.values():
            op.asked = False

    def _admit_gap(self) -> None:
        self._lease = None
        self._withdraw_questions()
        for op in self._operations.values():
            op.excused = op.excused or not op.closed
