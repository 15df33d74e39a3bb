"""Reads the `[hosts]` tables. A rule that could never match would be a hole, so it is refused."""

import re
from ipaddress import IPv6Address
from itertools import product
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from deadreckon.config import contract_tables
from deadreckon.config.files import as_struct, as_table
from deadreckon.errors import UsageError
from deadreckon.projections.decide import matching, placeholders, request_terms
from deadreckon.projections.decide.hosts import NAMED_SEGMENT, as_glob, host_and_port, names, route_parts
from deadreckon.schemas.addresses import without_login
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host, HostLookup, HostRoute, Policy

_NAME = re.compile(r"unix:[/@*].*|(?P<host>[\w*?.-]+|\[[0-9a-f:.]+\])(:(?P<port>[1-9][0-9]{0,4}|\*))?", re.I)
_METHOD = (
    r"\*|get|head|options|post|put|patch|delete"
    "|query|search|report|purge|propfind|proppatch|mkcol|copy|move|lock|unlock"
)
_ROUTE = re.compile(rf"push|{_METHOD}|(({_METHOD}) +)?[/*][^\s?#]*", re.I)
_PLACEHOLDER = re.compile(r"\$?\{[^/]*\}|<[^/]*>|(?<=/)(:\w+|\[\w+\](?=/|$))")
_LOGIN_IN_QUERY = re.compile(r"[?&]([\w-]*(?:key|token|secret|password|signature|auth)|sig)=[^&{]+(&|$)", re.I)
_EXAMPLE = "POST /v1/charges"
_NO_LOOKUP = "settle_within says when an empty lookup can be believed. Add lookup, or drop it."
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")


def in_policy(policy: Policy, table: object, path: Path) -> Policy:
    if policy.hosts:
        raise UsageError(f'{path}: a host has a table of its own, outside [policy]. Write [hosts."api.example.com"].')
    if not isinstance(table, dict):
        raise UsageError(f'{path}: hosts must hold a table for each host, such as [hosts."api.example.com"]')
    for name in (*policy.deny_hosts, *table):
        _check_name(name, path)
    tables = {name: _table(terms, _where(path, name)) for name, terms in table.items()}
    found = {name: _host(terms, _where(path, name)) for name, terms in tables.items()}
    for name, other, switch in product(found, found, ("scratch", "tunnel")):
        is_off = switch in tables[name] and not getattr(found[name], switch)
        if is_off and getattr(found[other], switch) and len(name) >= len(other) and _overlap(name, other):
            raise UsageError(
                f'{_where(path, name)}: {switch} = false cannot make an exception to [hosts."{other}"]. '
                f"Set {switch} = true only in tables for the hosts and ports that need it."
            )
    return replace(policy, hosts=found)


def _where(path: Path, name: str) -> str:
    return f'{path} [hosts."{name}"]'


def _overlap(one: str, other: str) -> bool:
    (host, port), (its_host, its_port) = host_and_port(one), host_and_port(other)
    is_same_host = names(host, Address(its_host)) or names(its_host, Address(host))
    return is_same_host and len({port, its_port} - {"", "*"}) < 2


def _check_name(name: str, path: Path) -> None:
    match = _NAME.fullmatch(name)
    try:
        if not match or (match["port"] not in (None, "*") and int(match["port"]) > 65535):
            raise ValueError(name)
        host = match["host"] and _as_matched(match["host"].lower())
    except ValueError:
        raise UsageError(
            f"{path}: {without_login(name)!r} does not name a host. Write it with no scheme and no path: "
            '"api.example.com", "*.example.com", "localhost:5432" or "unix:/run/docker.sock".'
        ) from None
    if host and host != match["host"].lower():
        raise UsageError(f'{path}: {name!r} would match no host. Write "{host}{name[match.end("host") :]}".')


def _as_matched(host: str) -> str:
    """The spelling under which a command's address comes to the policy."""
    if host.startswith("."):
        return f"*{host}"
    if host in ("0.0.0.0", "[::]") or re.fullmatch(r"127\.[\d.]*[*?][\d.*?]*", host):
        return "localhost"
    if host.startswith("["):
        number = IPv6Address(host[1:-1])
        return str(number.ipv4_mapped or f"[{number}]")
    return host.encode("idna").decode()


def _table(terms: object, where: str) -> dict[str, Any]:
    inner = (key for key, each in terms.items() if isinstance(each, dict)) if isinstance(terms, dict) else ()
    if any(not re.match("(?i)look|err|rout|when", key) for key in inner):
        raise UsageError(f'{where}: a name with dots needs quotes, as in [hosts."api.example.com"]')
    if isinstance(terms, dict) and (misplaced := sorted(terms.keys() & {"idempotent", "batch", "when"})):
        raise UsageError(f"{where}: {misplaced[0]} belongs to a route. Put it in {_route_table(where, _EXAMPLE)}.")
    table = as_table(terms, Host, where)
    for name in table.keys() & {"reads", "approval"}:
        if isinstance(routes := table[name], bool | str):
            table[name] = [routes] if isinstance(routes, str) else ["*"] * routes
    return table


def _route_table(where: str, name: str) -> str:
    return f'[hosts.{where.rpartition(" [hosts.")[2][:-1]}.routes."{name}"]'


def _terms(table: dict[str, Any], where: str) -> dict[str, Any]:
    if table.get("lookup", False) is not False:
        lookup = as_struct(as_table(table["lookup"], HostLookup, f"{where} lookup"), HostLookup, f"{where} lookup")
        table = table | {"lookup": lookup}
    return contract_tables.read(table, where)


def _host(table: dict[str, Any], where: str) -> Host:
    if not isinstance(routes := table.get("routes", {}), dict):
        raise UsageError(f"{where}: routes must hold a table for each route, such as {_route_table(where, _EXAMPLE)}")
    host = as_struct(_terms(table | {"routes": {}}, where), Host, where)
    if problem := _route_problem((*host.reads, *host.approval)) or _host_problem(host, where):
        raise UsageError(f"{where}: {problem}")
    host = replace(host, routes={name: _route(host, name, terms, where) for name, terms in routes.items()})
    return msgspec.json.decode(msgspec.json.encode(host), type=Host)  # so that it equals what the log gives back


def _route(host: Host, name: str, terms: object, where: str) -> HostRoute:
    where = f"{where.rpartition(' [hosts.')[0]} {_route_table(where, name)}"
    route = as_struct(_terms(as_table(terms, HostRoute, where), where), HostRoute, where)
    if problem := _name_problem(name, host) or _terms_problem(host, route):
        raise UsageError(f"{where}: {problem}")
    return route


def _name_problem(name: str, host: Host) -> str | None:
    if not re.fullmatch(rf"({_METHOD}) +/[^\s?#]*", name, re.I):
        return f'a route with a contract is a method and a path, with no query, as in "{_EXAMPLE}".'
    if _PLACEHOLDER.search(as_glob(name)) or re.search(r"\$\{|\{\{", name):
        return 'this would match no request. Write * or a name in braces for an id, as in "POST /charges/{id}/refund".'
    if len(named := NAMED_SEGMENT.findall(name)) > len(set(named)):
        return "two of its segments have one name. Give each its own."
    if lost := sorted(set(named) - set(route_parts(name)[1::2])):
        return f'a ".." takes {{{lost[0]}}} out of its path. Write the path without "..".'
    if name in host.reads:
        return "it is among reads too, which are not recorded. Drop one of the two."
    return None


def _terms_problem(host: Host, route: HostRoute) -> str | None:
    if any(case.on_unknown is not None or case.repeatable is not None for case in route.when):
        return "on_unknown and repeatable are for tools. Drop them from when."
    if isinstance(route.lookup, HostLookup):
        return _lookup_problem(host, route.lookup, route.batch)
    has_lookup = host.lookup is not None and route.lookup is None and route.batch is None
    if not has_lookup and (route.settle_within or any(case.settle_within for case in route.when)):
        return _NO_LOOKUP
    return None


def _host_problem(host: Host, where: str) -> str | None:
    if host.lookup is None:
        return _NO_LOOKUP if host.settle_within is not None else None
    if any(path.startswith("arguments") for path in request_terms.paths_used(host.lookup)):
        return f"arguments differ from route to route. Put this lookup in {_route_table(where, _EXAMPLE)}."
    return _lookup_problem(host, host.lookup, None)


def _route_problem(routes: tuple[str, ...]) -> str | None:
    for route in routes:
        if not _ROUTE.fullmatch(route):
            examples = '"POST /v1/charges", "* /admin/*", "DELETE", "push" or "*"'
            return f"{route!r} is not a route. Write {examples}, with no query."
        if _PLACEHOLDER.search(route):
            return f'{route!r} would match no request. Write "{_PLACEHOLDER.sub("*", route)}".'
    return None


def _lookup_problem(host: Host, lookup: HostLookup, batch: str | None) -> str | None:
    if problem := _request_problem(lookup):
        return problem
    in_url = placeholders.sources_of(request_terms.listing(lookup).asked)
    if unknown := sorted(in_url - {"key", "arguments"}):
        return f"there is no {{{unknown[0]}}} in a lookup's url. Write {{key}}, {{arguments.NAME}} or ${{VARIABLE}}."
    is_by_key = lookup.match is None and batch is None and "key" in in_url
    if not is_by_key and (problem := matching.problem_with(lookup, in_batch=batch is not None)):
        return f"{problem}. A lookup with no match must have {{key}} in its url."
    if host.key_header is None and "key" in request_terms.paths_used(lookup):
        return "this lookup finds a request by its key. Name the header that carries it, in key_header."
    return None


def _request_problem(lookup: HostLookup) -> str | None:
    if not re.match(r"https?://[^/@{}?#\\]+([/?]|$)", request_terms.VARIABLE.sub("x", lookup.url)):
        return (
            "a lookup's url must begin with http:// or https://, have no placeholder before its path, "
            "and hold no login. Put that in headers."
        )
    if "#" in lookup.url:
        return "what follows a # in a lookup's url is never sent. Write %23."
    if login := _LOGIN_IN_QUERY.search(lookup.url):
        return f'the log records this table, so write the value of {login[1]} in url as "${{VARIABLE}}".'
    for header, value in lookup.headers.items():
        if placeholders.used(request_terms.VARIABLE.sub("", value)):
            return f"only ${{VARIABLE}} is filled into a lookup's headers, and {header} has a placeholder."
        if "${" not in value and header.lower() not in _PLAIN_HEADERS and "version" not in header.lower():
            return f'the log records this table, so write the value of {header} as "${{VARIABLE}}".'
    return None
