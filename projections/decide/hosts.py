"""What the policy says of an address."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from msgspec.structs import asdict

from deadreckon.schemas.contracts import Contract
from deadreckon.schemas.gateway import CONNECT, Address, Write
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


def unescaped(path: str) -> str:
    return re.sub(r"%([2-7][0-9a-fA-F])", lambda match: chr(int(match[1], 16)), path)


def _spelt_out(path: str) -> str:
    """With the escapes of all letters undone, as a person types a route."""
    data = path.encode(errors="replace")
    return re.sub(rb"%([0-9a-fA-F]{2})", lambda match: bytes([int(match[1], 16)]), data).decode(errors="replace")


def plain_path(path: str) -> str:
    """As most servers read it: `/a//b/`, `/a/./b` and `/a/%62` are all `/a/b`."""
    return posixpath.normpath("/" + unescaped(path).lstrip("/"))


def is_same_route(earlier: Write | None, write: Write) -> bool:
    if earlier is None or earlier.method != write.method or not earlier.address.meets(write.address):
        return False
    return plain_path(earlier.path) == plain_path(write.path)


def is_push(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(_PUSH_PATH)


def on_route(routes: Iterable[str], method: str, path: str) -> bool:
    asked = _spelt_out(plain_path(path)).lower()

    def matches(route: str) -> bool:
        if route.lower() == PUSH:
            return is_push(method, path)
        its_method, its_path = ("*", route) if re.match(r"\S*/", route) else (*route.split(None, 1), "*")[:2]
        its_path = re.sub("/+", "/", _spelt_out(its_path)).lower().rstrip("/") or "/"
        return fnmatchcase(method.upper(), its_method.upper()) and fnmatchcase(asked, its_path)

    return any(map(matches, routes))


def is_scratch(policy: Policy, address: Address) -> bool:
    return bool(policy.hosts) and contract(policy, address).scratch


def are_all_scratch(policy: Policy, addresses: Iterable[Address]) -> bool:
    """Whether connections to these leave nothing to settle, as is so of none at all."""
    return all(is_scratch(policy, address) for address in addresses)


def needs_approval(policy: Policy, write: Write) -> bool:
    """Nobody can tell what goes through a plain connection, so any route that needs approval may."""
    routes = contract(policy, write.address).approval
    return write.needs_approval or (
        bool(routes) if write.method == CONNECT else on_route(routes, write.method, write.path)
    )


def is_guarded(policy: Policy) -> bool:
    """Whether it has a rule that only the watch and the gateway can keep."""
    return bool(policy.deny_hosts) or any(host.approval for host in policy.hosts.values())


def request_contract(policy: Policy, write: Write) -> Contract:
    """A lookup goes by our key, which is not sent beside the command's own."""
    host = contract(policy, write.address)
    has_our_key = host.key_header is not None and write.key is None
    lookup = has_our_key and host.lookup_url is not None
    key_ttl = host.key_ttl if has_our_key or write.key is not None else None
    return Contract(key_ttl=key_ttl, lookup=lookup, settle_within=host.settle_within if lookup else None)


def is_idempotent(write: Write) -> bool:
    """A push names the commit that it replaces, so it cannot take effect twice either."""
    return write.method in ("PUT", "DELETE") or is_push(write.method, write.path)
