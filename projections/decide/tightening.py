"""A policy or contracts that the task itself could have changed: what of the change tightens, and what does not."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase

from msgspec.structs import asdict, replace

from deadreckon.projections.decide import authority, cases, hosts, settlement
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host, Policy, Value

# Each is true only beside the others.
_KEY_TERMS = "key_header", "key_ttl", "lookup_url", "lookup_headers", "lookup_list", "settle_within"


def policy(old: Policy, new: Policy, tools: Collection[str]) -> Policy:
    """It equals `new` unless that allows something that `old` does not."""
    dropped = (each for each in old.require_approval if not any(_covers(other, each) for other in new.require_approval))
    approvers = new.approvers
    if old.approvers is not None:  # never nobody, or no one could accept the change
        approvers = tuple(each for each in new.approvers or () if each in old.approvers) or old.approvers
    ttl = min(old.approval_ttl, new.approval_ttl)
    denied = tuple(dict.fromkeys((*new.deny_hosts, *old.deny_hosts)))
    return Policy(
        (*new.require_approval, *dropped), approvers, ttl, _permissions(old, new, tools), denied, _hosts(old, new)
    )


def _hosts(old: Policy, new: Policy) -> dict[str, Host]:
    """Approvals add up. Whatever else a host's contract says spares a person some question, so both must say it."""

    def key_terms(policy: Policy, pattern: str) -> list[object]:
        return [getattr(policy.hosts.get(pattern, Host()), name) for name in _KEY_TERMS]

    changed = [pattern for pattern in {*old.hosts, *new.hosts} if key_terms(old, pattern) != key_terms(new, pattern)]

    def tightened(pattern: str) -> Host:
        before, after = old.hosts.get(pattern, Host()), new.hosts.get(pattern, Host())
        agreed = {name: each for name, each in asdict(after).items() if each == getattr(before, name)}
        # A wider entry's terms would take the place of those that a narrower one has lost.
        if pattern in changed or any(each in old.hosts and hosts.names(pattern, Address(each)) for each in changed):
            agreed = {name: each for name, each in agreed.items() if name not in _KEY_TERMS}
        agreed["approval"] = tuple(dict.fromkeys((*after.approval, *before.approval)))
        agreed["reads"] = tuple(route for route in after.reads if route in before.reads)
        return Host(**agreed)

    kept = (*new.hosts, *(pattern for pattern, host in old.hosts.items() if host.approval))
    return {pattern: tightened(pattern) for pattern in kept}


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
            return replace(cases.weakest(after), approval=True)
        if before != after:
            before, after = cases.weakest(before), cases.weakest(after)
        return replace(
            settlement.weaker(after, before),
            approval=after.approval or before.approval,
            repeatable=after.repeatable and before.repeatable,
            timeout=after.timeout,
            batch=after.batch or before.batch,
            max_attempts=after.max_attempts,
        )

    return {tool: tightened(old.get(tool), each) if tool in exposed else each for tool, each in new.items()}


def differences(kept: Value, stated: Value, subject: str = "") -> list[str]:
    ours = asdict(kept)
    return [
        f"{subject}{name} stays {ours[name]}, not {each}" for name, each in asdict(stated).items() if each != ours[name]
    ]
