"""A policy or contracts that the task itself could have changed: what of the change tightens, and what does not."""

from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from msgspec.structs import asdict, replace

from deadreckon.projections.decide import authority, cases, hosts, settlement
from deadreckon.schemas.answers import ErrorRule, Sign
from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Case, Host, HostRoute, Policy, Value

T = TypeVar("T")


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
    """Cautions add up. Whatever else a host's contract says spares a person some question, so both must say it."""
    pairs = {name: (old.hosts.get(name, Host()), new.hosts.get(name, Host())) for name in (*new.hosts, *old.hosts)}
    changed = [name for name, (before, after) in pairs.items() if _promises(before) != _promises(after)]
    # A new sign of an error could take the place of one that a wider entry or route has.
    has_sign = any(each.error_if for host in old.hosts.values() for each in _readers(host))

    def tightened(name: str, before: Host, after: Host) -> Host:
        # The terms of entries that overlap stand in for each other, and each term is true only beside the others.
        is_believed = not any(_may_overlap(name, each) for each in changed)
        routes = {
            route: _route(before.routes.get(route), after.routes.get(route), is_believed, has_sign)
            for route in (*after.routes, *before.routes)
        }
        return replace(
            after if is_believed else Host(**_cautions(before, after, has_sign)),
            reads=tuple(route for route in after.reads if route in before.reads),
            approval=_united(after.approval, before.approval),
            tunnel=after.tunnel and before.tunnel,
            scratch=after.scratch and before.scratch,
            routes={route: each for route, each in routes.items() if route in after.routes or each != HostRoute()},
        )

    found = {name: tightened(name, *pair) for name, pair in pairs.items()}
    return {name: host for name, host in found.items() if name in new.hosts or host != Host()}


def _readers(host: Host) -> list[Host | HostRoute]:
    return [host, *host.routes.values()]


def _united(*parts: Iterable[T]) -> tuple[T, ...]:
    every = [each for part in parts for each in part]
    return tuple(each for n, each in enumerate(every) if each not in every[:n])


def _promises(host: Host) -> tuple[Host, list[tuple[str, HostRoute]]]:
    """The routes are in their order, which decides between two of one length."""
    routes = ((name, hosts.apart_from_approval(route)) for name, route in host.routes.items())
    rest = replace(host, reads=(), approval=(), tunnel=False, scratch=False, routes={})
    return rest, [each for each in routes if each[1] != HostRoute()]


def _may_overlap(one: str, other: str) -> bool:
    (host, port), (its_host, its_port) = hosts.host_and_port(one), hosts.host_and_port(other)
    are_globs = all({"*", "?"} & set(each) for each in (host, its_host))
    is_same_host = are_globs or hosts.names(host, Address(its_host)) or hosts.names(its_host, Address(host))
    return is_same_host and len({port, its_port} - {"", "*"}) < 2


def _cautions(before: Host | HostRoute, after: Host | HostRoute, has_sign: bool) -> dict[str, Any]:
    """The terms that make an outcome unknown which the status alone would settle."""
    rules: tuple[ErrorRule, ...] = _united(after.errors, before.errors)
    sign: Sign | None = before.error_if if has_sign else after.error_if
    return {"errors": tuple(rule for rule in rules if rule.means == "unknown"), "error_if": sign}


def _route(before: HostRoute | None, after: HostRoute | None, is_believed: bool, has_sign: bool) -> HostRoute:
    before, after = before or HostRoute(), after or HostRoute()

    def gates(route: HostRoute) -> list[Case]:
        return [
            Case(arguments=case.arguments, approval=case.approval) for case in route.when if case.approval is not None
        ]

    kept = after
    if not is_believed:
        both = (*after.when, *before.when)
        once = _united(Case(arguments=case.arguments, idempotent=False) for case in both if case.idempotent is False)
        idempotent = False if False in (before.idempotent, after.idempotent) else None
        kept = HostRoute(
            approval=after.approval, idempotent=idempotent, batch=before.batch, when=(*gates(after), *once)
        )
        kept = replace(kept, **_cautions(before, after, has_sign))
    if (before.approval, gates(before)) == (after.approval, gates(after)):
        return kept
    unexcused = (replace(case, approval=case.approval or None) for case in kept.when)
    dropped = (case for case in gates(before) if case.approval and case not in gates(after))
    when = (*(case for case in unexcused if case != Case(arguments=case.arguments)), *dropped)
    return replace(kept, approval=after.approval or before.approval, when=when)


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
