"""Which line of `[hosts]` would have spared a question about a command's request."""

import re

import msgspec

from deadreckon.projections.decide import error_meanings, hosts, request_terms
from deadreckon.projections.decide.error_meanings import Reply
from deadreckon.projections.state.operation import Operation
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import contract_hints, toml_text
from deadreckon.projections.views.contract_hints import Advice, Hint
from deadreckon.schemas.gateway import KEY_HEADER, Write
from deadreckon.schemas.values import HostRoute, Policy

_KEY_SECONDS = 86_400
_RULES = {
    "status 503": (503, "try-later", "nothing happened"),
    "status 409": (409, "already-done", "this very thing has been done"),
}


def _route(policy: Policy, write: Write) -> tuple[str, str, HostRoute]:
    """The host and the route whose table has the say, or else those of a new one. `*` stands for what may be an id."""
    for name, route in hosts.routes_of(policy, write):
        if hosts.apart_from_approval(route) != HostRoute():
            return next(host for host, its in policy.hosts.items() if its.routes.get(name) is route), name, route
    segments = (each if re.fullmatch(r"[A-Za-z_.-]*|v\d+", each) else "*" for each in write.path.split("/"))
    return write.address.name, f"{write.method} {'/'.join(segments) or '/'}", HostRoute()


def _for_error(op: Operation, terms: request_terms.RequestTerms, route: HostRoute) -> Advice | None:
    """A 409 counts only as the answer to a repeat."""
    last = op.attempts[-1]
    if last.reason not in _RULES or op.size or (last.outcome == "lost" and op.lost_attempts[1:]):
        return None
    status, means, claim = _RULES[last.reason]
    if error_meanings.outcome_of(terms.errors, Reply("", status=status)) is not None:
        return None
    rules = [*msgspec.json.decode(msgspec.json.encode(route.errors)), {"status": status, "means": means}]
    return Advice(f"If the status {status} always means that {claim}", {"errors": rules})


def for_unknown(task: Task, op: Operation) -> Hint | None:
    policy, write = task.authority.policy, op.write
    if write is None or write.method not in ("POST", "PUT", "PATCH", "DELETE") or op.owner or write.refs:
        return None
    terms, (host, name, route) = request_terms.of(policy, write), _route(policy, write)
    if terms.contract != op.attempts[0].contract:  # it has been changed since
        return None
    advice = _for_error(op, terms, route)
    if advice is None and terms.contract.lookup:
        advice = contract_hints.for_lookup(task, op, terms.contract)
    if advice is not None and (advice.terms or advice.lookup):
        return contract_hints.in_toml(task, ("hosts", host, "routes", name), advice)
    if advice is not None or terms.contract.lookup:
        return None if advice is None else Hint(advice.condition)
    lookup = f"a `lookup` under `{toml_text.header('hosts', host, 'routes', name)}` can settle such a request."
    if terms.contract.key_ttl is not None:
        return Hint(f"Next time, {lookup}")
    key = {"key_header": hosts.contract(policy, write.address).key_header or KEY_HEADER, "key_ttl": _KEY_SECONDS}
    lines = " and ".join(f"`{line}`" for line in toml_text.lines(key))
    where = toml_text.header("hosts", write.address.name)
    return Hint(f"If the service drops a repeat by its key for a day, {lines} under `{where}` allow one. Or {lookup}")
