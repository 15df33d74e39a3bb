"""Permissions and approvals, as of now."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from deadreckon.projections.ledger import Operation
from deadreckon.projections.task import Task
from deadreckon.schemas.values import Policy


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def may_use(policy: Policy, actor: str, tool: str) -> bool:
    if policy.permissions is None:
        return True
    return _matches(tool, policy.permissions.get(actor, policy.permissions.get("*", ())))


def may_approve(policy: Policy, actor: str) -> bool:
    return policy.approvers is None or actor in policy.approvers


def needs_approval(policy: Policy, tool: str) -> bool:
    return _matches(tool, policy.require_approval)


def lacks_permission(task: Task, op: Operation) -> str | None:
    allowed = op.revokes or may_use(task.policy, op.actor, op.tool)
    return None if allowed else f"the policy does not let {op.actor} use {op.tool}"


def lacks_approval(task: Task, op: Operation, now: float) -> str | None:
    """Why the operation needs an approval before its next attempt, or None."""
    contract = task.contracts.get(op.tool)
    required = (contract is not None and contract.approval) or needs_approval(task.policy, op.tool)
    if op.revokes or (op.undoes is not None and may_approve(task.policy, op.actor)):
        return None
    # A deploy that drops the requirement does not answer a question that was already put.
    if not required and op.request is None and op.approval is None:
        return None
    if op.approval is None:
        if op.request is not None and op.request.revision != task.revision:
            return f"{op.tool} needs approval, and {task.revision_cause}"
        return op.request.reason if op.request else f"{op.tool} needs approval"
    if op.approval.revision != task.revision:
        return f"{task.revision_cause} after {op.approval.approver} approved"
    if now >= op.approval.expires_at:
        return f"the approval by {op.approval.approver} expired"
    return None


def awaits_approval(task: Task, op: Operation) -> bool:
    return op.request is not None and op.request.revision == task.revision
