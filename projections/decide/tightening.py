"""A policy or contracts that the task itself could have changed: what of the change tightens, and what does not."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from msgspec.structs import asdict, replace

from deadreckon.projections.decide import authority, settlement
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.values import Policy, Value


def policy(old: Policy, new: Policy, tools: Collection[str]) -> Policy:
    """It equals `new` unless that allows something that `old` does not."""
    dropped = (each for each in old.require_approval if not any(_covers(other, each) for other in new.require_approval))
    approvers = new.approvers
    if old.approvers is not None:  # never nobody, or no one could accept the change
        approvers = tuple(each for each in new.approvers or () if each in old.approvers) or old.approvers
    ttl = min(old.approval_ttl, new.approval_ttl)
    return Policy((*new.require_approval, *dropped), approvers, ttl, _permissions(old, new, tools))


def _covers(pattern: str, other: str) -> bool:
    return pattern == other or ("?" not in pattern and "[" not in pattern and fnmatchcase(other, pattern))


def _permissions(old: Policy, new: Policy, tools: Collection[str]) -> dict[str, tuple[str, ...]] | None:
    actors = sorted({"*", *(old.permissions or ()), *(new.permissions or ())})

    def allowed(*policies: Policy) -> dict[str, tuple[str, ...]]:
        return {
            actor: tuple(tool for tool in tools if all(authority.may_use(each, actor, tool) for each in policies))
            for actor in actors
        }

    if old.permissions is None or old.permissions == new.permissions:
        return new.permissions
    if new.permissions is None:
        return old.permissions
    return new.permissions if (both := allowed(old, new)) == allowed(new) else both


def contracts(
    old: Mapping[str, Contract], new: Mapping[str, Contract], exposed: Collection[str]
) -> dict[str, Contract]:
    """For the `exposed` tools, only what both promise. A new one may be an old one renamed, so it needs approval."""

    def tightened(before: Contract | None, after: Contract) -> Contract:
        if before is None:
            return replace(after, approval=True)
        return replace(
            settlement.weaker(after, before),
            approval=after.approval or before.approval,
            repeatable=after.repeatable and before.repeatable,
            timeout=after.timeout,
            max_attempts=after.max_attempts,
        )

    return {tool: tightened(old.get(tool), each) if tool in exposed else each for tool, each in new.items()}


def differences(kept: Value, stated: Value, subject: str = "") -> list[str]:
    ours = asdict(kept)
    return [
        f"{subject}{name} stays {ours[name]}, not {each}" for name, each in asdict(stated).items() if each != ours[name]
    ]
