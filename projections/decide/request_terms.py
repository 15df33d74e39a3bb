"""The contract of one request: its host's terms, its route's, and those of the cases that hold for it."""

import re
from typing import NamedTuple

from msgspec.structs import replace

from deadreckon.projections.decide import cases, hosts, matching, placeholders
from deadreckon.schemas.answers import ErrorRule, Sign
from deadreckon.schemas.contracts import IDEMPOTENT_SECONDS, Contract
from deadreckon.schemas.gateway import Write
from deadreckon.schemas.values import Host, HostLookup, HostRoute, Policy

VARIABLE = re.compile(r"(\$\{[^}]*\})")


class RequestTerms(NamedTuple):
    contract: Contract
    lookup: HostLookup | None
    is_idempotent: bool
    """Then `key_ttl` is for how long an identical request may be repeated, whatever its key."""
    only_reads: bool
    errors: tuple[ErrorRule, ...]
    error_if: Sign | None


def listing(lookup: HostLookup) -> matching.Listing:
    """A `${VARIABLE}` is no placeholder."""
    return matching.Listing(lookup, [VARIABLE.sub(lambda match: match[0][2:-1], lookup.url), lookup.id])


def paths_used(lookup: HostLookup, batch: str | None = None) -> set[str]:
    """By its placeholders, such as `key`, `arguments.to` and `item.sku`."""
    terms = listing(lookup).asked, matching.templates(lookup, in_batch=batch is not None)
    return {path for paths in placeholders.used(terms) for path in paths}


def needs_groundwork(lookup: HostLookup | None) -> bool:
    """Whether more than the key goes into it."""
    return lookup is not None and (lookup.match is not None or paths_used(lookup) != {"key"})


def _lookup(host: Host, route: HostRoute) -> tuple[HostLookup | None, float | None]:
    """With its lag. The host's knows nothing of a batch's items."""
    if isinstance(route.lookup, HostLookup):
        return route.lookup, route.settle_within
    return None if route.lookup is False or route.batch else host.lookup, route.settle_within or host.settle_within


def _for_cases(contract: Contract, name: str, write: Write) -> Contract:
    marked = [(hosts.mark(name, case), case) for case in contract.when]
    if all(mark in (*write.fits, *write.misfits) for mark, _ in marked):
        return cases.applied(contract, [case for mark, case in marked if mark in write.fits])
    return cases.weakest(contract)


def of(policy: Policy, write: Write) -> RequestTerms:
    """One route has the say. The rules for errors add up, the most particular first."""
    host, routes = hosts.contract(policy, write.address), hosts.routes_of(policy, write)
    name, route = next(
        (each for each in routes if hosts.apart_from_approval(each[1]) != HostRoute()), ("", HostRoute())
    )
    has_our_key = host.key_header is not None and write.key is None  # ours is not sent beside the command's own
    has_key = has_our_key or write.key is not None
    lookup, lag = _lookup(host, route)
    can_look = lookup is not None and (has_our_key or "key" not in paths_used(lookup))
    key_ttl = route.key_ttl or (IDEMPOTENT_SECONDS if route.idempotent else host.key_ttl)
    stated = Contract(key_ttl=key_ttl, lookup=can_look, settle_within=lag, batch=route.batch, when=route.when)
    contract, idempotent = _for_cases(stated, name, write), hosts.possible("idempotent", name, route, write)
    is_idempotent = idempotent == {True}
    may_repeat = is_idempotent or (has_key and True not in idempotent)
    readers: list[Host | HostRoute] = [*(each for _, each in routes), *hosts.tables(policy, write.address)]
    signs = (each.error_if for each in readers if each.error_if and not hosts.is_push(write.method, write.path))
    return RequestTerms(
        replace(contract, effect="external", approval=False, key_ttl=contract.key_ttl if may_repeat else None),
        lookup if contract.lookup else None,
        is_idempotent,
        contract.effect == "none" and not hosts.needs_approval(policy, write),
        tuple(rule for each in readers for rule in each.errors),
        next(signs, None),
    )
