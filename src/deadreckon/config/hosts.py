"""Reads the `[hosts]` tables. A rule that could never match would be a hole, so it is refused."""

import re
from pathlib import Path

from msgspec.structs import replace

from deadreckon.config.files import as_struct, as_table
from deadreckon.errors import UsageError
from deadreckon.schemas.addresses import without_login
from deadreckon.schemas.values import Host, Policy

_NAME = re.compile(r"unix:.+|([a-z0-9*?_.-]+|\[[0-9a-f:.]+\])(:(\d{1,5}|\*))?", re.I)
_ROUTE = re.compile(r"(push|\*|get|head|options|post|put|patch|delete)|(([a-z]+|\*) +)?[/*][^\s?]*", re.I)
_PLAIN_HEADERS = ("accept", "content-type", "user-agent")


def in_policy(policy: Policy, table: object, path: Path) -> Policy:
    if policy.hosts:
        raise UsageError(f'{path}: a host has a table of its own, outside [policy]. Write [hosts."api.example.com"].')
    if not isinstance(table, dict):
        raise UsageError(f'{path}: hosts must hold a table for each host, such as [hosts."api.example.com"]')
    for name in (*policy.deny_hosts, *table):
        if not _NAME.fullmatch(name):
            raise UsageError(
                f"{path}: {without_login(name)!r} does not name a host. Write it with no scheme and no path: "
                '"api.example.com", "*.example.com", "localhost:5432" or "unix:/run/docker.sock".'
            )
    return replace(policy, hosts={name: _host(terms, f'{path} [hosts."{name}"]') for name, terms in table.items()})


def _host(terms: object, where: str) -> Host:
    if isinstance(terms, dict) and any(isinstance(each, dict) and "headers" not in key for key, each in terms.items()):
        raise UsageError(f'{where}: a name with dots needs quotes, as in [hosts."api.example.com"]')
    table = as_table(terms, Host, where)
    for name in table.keys() & {"reads", "approval"}:
        if isinstance(routes := table[name], bool | str):
            table[name] = [routes] if isinstance(routes, str) else ["*"] * routes
    host = as_struct(table, Host, where)
    if problem := _problem(host):
        raise UsageError(f"{where}: {problem}")
    return host


def _problem(host: Host) -> str | None:
    if route := next((each for each in (*host.reads, *host.approval) if not _ROUTE.fullmatch(each)), None):
        return (
            f'{route!r} is not a route. Write "POST /v1/charges", "* /admin/*", "DELETE", "push" or "*", with no query.'
        )
    if host.lookup_url is None:
        if host.settle_within is not None or host.lookup_headers or host.lookup_list:
            return "settle_within, lookup_headers and lookup_list go with lookup_url, which is not given."
        return None
    if not re.match(r"https?://[^/@]+(/|$)", host.lookup_url):
        return "lookup_url must begin with http:// or https://, and hold no login. Put that in lookup_headers."
    if host.key_header is None:
        return "a lookup finds a request by its key. Name the header that carries it, in key_header."
    for header, value in host.lookup_headers.items():
        if "${" not in value and header.lower() not in _PLAIN_HEADERS and "version" not in header.lower():
            return f'the log records this table, so write the value of {header} as "${{VARIABLE}}".'
    return None
