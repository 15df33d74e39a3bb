"""Permissions and approvals, as of now."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from deadreckon.projections.decide import cases, hosts
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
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
    allowed = op.revokes or op.write is not None or may_use(task.authority.policy, op.actor, op.tool)
    return None if allowed else f"the policy does not let {op.actor} use {op.tool}"


def lacks_approval(task: Task, op: Operation, now: float) -> str | None:
    """Why the operation needs an approval before its next attempt, or None."""
    contract, policy, subject = cases.contract_of(task, op), task.authority.policy, op.tool
    if op.write is not None:
        required, subject = hosts.needs_approval(policy, op.write), op.title
    else:
        required = (contract is not None and contract.approval) or needs_approval(policy, op.tool)
    if op.revokes or (op.undoes is not None and may_approve(task.authority.policy, op.actor)):
        return None
    # A deploy that drops the requirement does not answer a question that was already put.
    if not required and op.request is None and op.approval is None:
        return None
    if (approval := op.approval) is None:
        if op.request is not None and (cause := _revised_since(task, op, op.request.revision)):
            return f"{subject} needs approval, and {cause}"
        return op.request.reason if op.request else f"{subject} needs approval"
    if cause := _revised_since(task, op, approval.revision):
        return f"{cause} after {approval.approver} approved"
    if not may_approve(task.authority.policy, approval.approver):
        return f"the policy changed, and no longer names {approval.approver}, who approved"
    if now >= min(approval.expires_at, approval.granted_at + task.authority.policy.approval_ttl):
        return f"the approval by {approval.approver} expired"
    return None


def _revised_since(task: Task, op: Operation, revision: int) -> str | None:
    """The change since then that bears on this operation, if any."""
    changes = (task.authority.revised.get(op.tool), task.authority.revised.get(None))
    return next((change.cause for change in changes if change is not None and change.number > revision), None)


def awaits_approval(task: Task, op: Operation) -> bool:
    return op.request is not None and _revised_since(task, op, op.request.revision) is None


def is_promised(op: Operation) -> bool:
    """Whether a person has been asked about a call that is yet to be made. Only a person may drop it."""
    return op.state == "intended" and (op.request is not None or op.approval is not None)


def tools_affected(before: Policy, after: Policy, tools: Iterable[str]) -> list[str]:
    """Those that have come to need approval, or that other actors may use than before."""
    actors = {"*", *(before.permissions or ()), *(after.permissions or ())}
    return [
        tool
        for tool in tools
        if needs_approval(after, tool) > needs_approval(before, tool)
        or any(may_use(before, actor, tool) != may_use(after, actor, tool) for actor in actors)
    ]
