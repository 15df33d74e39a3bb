"""What the policy says of an address."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec.structs import asdict

from deadreckon.schemas.gateway import Address
from deadreckon.schemas.values import Host, Policy

PUSH = "push"
_PUSH_PATH = "/git-receive-pack"
_NO_CONTRACT = asdict(Host())


def host_and_port(name: str) -> tuple[str, str]:
    """The port is empty if there is none."""
    match = None if name.startswith("unix:") else re.fullmatch(r"(\[.*\]|[^:]*):(\d+|\*)", name)
    return (match[1], match[2]) if match else (name, "")


def _plain(host: str) -> str:
    if host.startswith("unix:"):
        return host
    host = host.lower().strip("[]").removesuffix(".")
    return "localhost" if re.fullmatch(r"127(\.\d+){3}|::1", host) else host


def names(pattern: str, address: Address) -> bool:
    host, port = host_and_port(pattern)
    return any(
        fnmatchcase(_plain(its_host), _plain(host)) and port in ("", "*", its_port)
        for its_host, its_port in map(host_and_port, filter(None, (address.name, *address.also)))
    )


def is_denied(policy: Policy, address: Address) -> bool:
    return any(names(pattern, address) for pattern in policy.deny_hosts)


def contract(policy: Policy, address: Address) -> Host:
    """Of all entries that name it, the longest has the say. Routes add up, so no entry can lift an approval."""
    matching = [policy.hosts[pattern] for pattern in sorted(policy.hosts, key=len) if names(pattern, address)]
    stated = {name: each for host in matching for name, each in asdict(host).items() if each != _NO_CONTRACT[name]}
    stated["reads"] = tuple(route for host in matching for route in host.reads)
    stated["approval"] = tuple(route for host in matching for route in host.approval)
    return Host(**stated)


def plain_path(path: str) -> str:
    """As most servers read it: `/a//b/`, `/a/./b` and `/a/%62` are all `/a/b`."""
    unescaped = re.sub(r"%([2-7][0-9a-fA-F])", lambda match: chr(int(match[1], 16)), path)
    return posixpath.normpath("/" + unescaped.lstrip("/"))


def is_push(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(_PUSH_PATH)


def on_route(routes: Iterable[str], method: str, path: str) -> bool:
    def matches(route: str) -> bool:
        if route.lower() == PUSH:
            return is_push(method, path)
        its_method, its_path = ("*", route) if route.startswith("/") else (*route.split(None, 1), "*")[:2]
        its_path = its_path.lower().rstrip("/") or "/"
        return fnmatchcase(method.upper(), its_method.upper()) and fnmatchcase(plain_path(path).lower(), its_path)

    return any(map(matches, routes))
