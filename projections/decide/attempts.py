"""How an attempt ended, and the event that this makes."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.schemas import events as ev
from deadreckon.schemas.values import Image, Payload, Setup, Snapshot


@dataclass(frozen=True)
class Illustrated:
    """What a tool returns if its result has images. They are decoded only once the attempt is over."""

    images: tuple[bytes, ...]
    receipt: Callable[[Sequence[str]], Any]
    """Makes the receipt, given a caption for each image."""


@dataclass(frozen=True)
class Outcome:
    kind: Literal["receipt", "refusal", "error"]
    value: Any
    """A receipt as JSON or bytes, or else the reason."""
    retry_after: float | None = None
    timed_out: bool = False
    over: bool = True
    illustrated: Illustrated | None = None
    """Then `value` is the receipt for when the images are not kept."""
    child: Setup | None = None
    already_done: bool = False
    """An error by which the service says so. It proves nothing once the attempt's lease has ended."""
    raised: BaseException | None = None
    """For the contract's `errors` to read."""


def timed_out(timeout: float, *, over: bool) -> Outcome:
    return Outcome("error", f"it timed out after {timeout:g} s", timed_out=True, over=over)


class Meaning(NamedTuple):
    """What a claim records of a call's arguments."""

    fingerprint: str
    aliases: tuple[str, ...] = ()
    defaults: Payload | None = None


def fingerprint(tool: str, canonical: bytes) -> str:
    return hashlib.sha256(tool.encode() + b"\0" + canonical).hexdigest()[:32]


def result(
    state: Task,
    op: Operation,
    outcome: Outcome,
    content: Payload | None,
    snapshot: Snapshot | None,
    images: tuple[Image, ...] = (),
) -> ev.Body:
    contract = op.attempts[-1].contract
    may_retry = len(op.attempts) < contract.max_attempts and not op.halted and op.resolved_by is None
    if outcome.kind == "receipt" and content is not None:
        return ev.OperationConfirmed(op.id, content, snapshot, images=images, child=outcome.child)
    if outcome.already_done and op.external and op.size < 2:  # of a batch, one item is enough for a service to say so
        by_whom = "" if op.in_doubt else ", perhaps by someone else"
        evidence = f"the service says that it was already done{by_whom}"
        return ev.OperationConfirmed(op.id, Payload(outcome.value), snapshot, evidence, already_done=True)
    if outcome.kind == "refusal":
        if op.in_doubt or (outcome.retry_after is not None and may_retry):
            return ev.AttemptRefused(op.id, outcome.value, outcome.retry_after, snapshot)
        return ev.OperationFailed(op.id, outcome.value, snapshot)
    if op.external or (contract.effect == "none" and outcome.timed_out and may_retry):
        return ev.OperationUnknown(op.id, outcome.value, outcome.over, outcome.retry_after, snapshot)
    left_files = snapshot is not None and state.files.snapshot is not None and snapshot.id != state.files.snapshot.id
    remark = ". Its changes to files so far remain." if left_files else ""
    return ev.OperationFailed(op.id, outcome.value + remark, snapshot)
