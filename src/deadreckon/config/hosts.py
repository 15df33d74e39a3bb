"""Reads the `[hosts]` tables. A rule that could never match would be a hole, so it is refused."""

import re
from ipaddress import IPv6Address
from itertools import product
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from deadreckon.config.files import as_struct, as_table
from deadreckon.errors import UsageError
from deadreckon.projections.decide.hosts import host_and_port, names
from deadreckon.schemas.addresses import without_login
from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host, Policy

_NAME = re.compile(r"unix:[/@*].*|(?P<host>[\w*?.-]+|\[[0-9a-f:.]+\])(:(?P<port>[1-9][0-9]{0,4}|\*))?", re.I)
_METHOD = (
    r"\*|get|head|options|post|put|patch|delete"
    "|query|search|report|purge|propfind|proppatch|mkcol|copy|move|lock|unlock"
)
_ROUTE = re.compile(rf"push|{_METHOD}|(({_METHOD}) +)?[/*][^\s?#]*", re.I)
_PLACEHOLDER = re.compile(r"\$?\{[^/]*\}|<[^/]*>|(?<=/)(:\w+|\[\w+\](?=/|$))")
_LOGIN_IN_QUERY = re.compile(r"[?&]([\w-]*(?:key|token|secret|password|signature|auth)|sig)=[^&{]+(&|$)", re.I)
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
    if isinstance(terms, dict) and any(isinstance(each, dict) and "headers" not in key for key, each in terms.items()):
        raise UsageError(f'{where}: a name with dots needs quotes, as in [hosts."api.example.com"]')
    table = as_table(terms, Host, where)
    for name in table.keys() & {"reads", "approval"}:
        if isinstance(routes := table[name], bool | str):
            table[name] = [routes] if isinstance(routes, str) else ["*"] * routes
    return table


def _host(table: dict[str, Any], where: str) -> Host:
    host = as_struct(table, Host, where)
    if problem := _route_problem((*host.reads, *host.approval)) or _lookup_problem(host):
        raise UsageError(f"{where}: {problem}")
    return host


def _route_problem(routes: tuple[str, ...]) -> str | None:
    for route in routes:
        if not _ROUTE.fullmatch(route):
            examples = '"POST /v1/charges", "* /admin/*", "DELETE", "push" or "*"'
            return f"{route!r} is not a route. Write {examples}, with no query."
        if _PLACEHOLDER.search(route):
            return f'{route!r} would match no request. Write "{_PLACEHOLDER.sub("*", route)}".'
    return None


def _lookup_problem(host: Host) -> str | None:
    if host.lookup_url is None:
        if host.settle_within is not None or host.lookup_headers or host.lookup_list:
            return "settle_within, lookup_headers and lookup_list go with lookup_url, which is not given."
        return None
    if not re.match(r"https?://[^/@]+(/|$)", host.lookup_url):
        return "lookup_url must begin with http:// or https://, and hold no login. Put that in lookup_headers."
    if login := _LOGIN_IN_QUERY.search(host.lookup_url):
        return f'the log records this table, so write the value of {login[1]} in lookup_url as "${{VARIABLE}}".'
    if host.key_header is None:
        return "a lookup finds a request by its key. Name the header that carries it, in key_header."
    for header, value in host.lookup_headers.items():
        if "${" not in value and header.lower() not in _PLAIN_HEADERS and "version" not in header.lower():
            return f'the log records this table, so write the value of {header} as "${{VARIABLE}}".'
    return None
