"""What the policy says of an address, and of a route."""

import posixpath
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Literal

from msgspec.structs import asdict, replace

from deadreckon.schemas.envelope import digest
from deadreckon.schemas.gateway import CONNECT, Address, Write
from deadreckon.schemas.values import Case, Host, HostRoute, Policy

PUSH = "push"
_PUSH_PATH = "/git-receive-pack"
NAMED_SEGMENT = re.compile(r"\{([A-Za-z_]\w*)\}")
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


@lru_cache(maxsize=4096)  # each decision about a request asks this of every entry
def _fits(pattern: str, name: str) -> bool:
    (host, port), (its_host, its_port) = host_and_port(pattern), host_and_port(name)
    return fnmatchcase(_plain(its_host), _plain(host)) and port in ("", "*", its_port)


def names(pattern: str, address: Address) -> bool:
    return any(_fits(pattern, name) for name in (address.name, *address.also) if name)


def is_denied(policy: Policy, address: Address) -> bool:
    return any(names(pattern, address) for pattern in policy.deny_hosts)


def tables(policy: Policy, address: Address) -> list[Host]:
    """The entries that name it, the longest first."""
    return [policy.hosts[pattern] for pattern in sorted(policy.hosts, key=len)[::-1] if names(pattern, address)]


def contract(policy: Policy, address: Address) -> Host:
    """The longest entry has the say. `approval` has each route on which a request may need it, so none can lift one."""
    matching = tables(policy, address)[::-1]
    stated = {name: each for host in matching for name, each in asdict(host).items() if each != _NO_CONTRACT[name]}
    stated["reads"] = tuple(route for host in matching for route in host.reads)
    stated["approval"] = tuple(route for host in matching for route in _guarded_routes(host))
    return Host(**stated)


def _guarded_routes(host: Host) -> list[str]:
    asking = (name for name, route in host.routes.items() if any(each.approval for each in (route, *route.when)))  # type: ignore[attr-defined]
    return [*host.approval, *map(as_glob, asking)]


def as_glob(route: str) -> str:
    return NAMED_SEGMENT.sub("*", route)


def unescaped(path: str) -> str:
    return re.sub(r"%([2-7][0-9a-fA-F])", lambda match: chr(int(match[1], 16)), path)


def _spelt_out(path: str) -> str:
    """With the escapes of all letters undone, as a person types a route."""
    data = path.encode(errors="replace")
    return re.sub(rb"%([0-9a-fA-F]{2})", lambda match: bytes([int(match[1], 16)]), data).decode(errors="replace")


def _normalized(path: str) -> str:
    return posixpath.normpath("/" + path.lstrip("/"))


def plain_path(path: str) -> str:
    """As most servers read it: `/a//b/`, `/a/./b` and `/a/%62` are all `/a/b`."""
    return _normalized(unescaped(path))


def is_same_route(earlier: Write | None, write: Write) -> bool:
    if earlier is None or earlier.method != write.method or not earlier.address.meets(write.address):
        return False
    return plain_path(earlier.path) == plain_path(write.path)


def is_push(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(_PUSH_PATH)


def _as_routers_read(path: str) -> list[str]:
    """Escaped dots are a name. To some an escaped slash ends a segment, and to others it is a part: a NUL here."""
    spellings = re.sub("(?i)%2f", "\0", path), path
    return [_spelt_out(_normalized(each)) for each in spellings]


def on_route(routes: Iterable[str], method: str, path: str) -> bool:
    return _on_route(routes, method, path, [_spelt_out(plain_path(path))])


def may_be_on_route(routes: Iterable[str], method: str, path: str) -> bool:
    """However a server reads the path. This is the question for routes that need approval."""
    readings = [each.replace("\0", "/") for each in _as_routers_read(path)]
    return _on_route(routes, method, path, [_spelt_out(plain_path(path)), *readings])


def _on_route(routes: Iterable[str], method: str, path: str, readings: list[str]) -> bool:
    def matches(route: str) -> bool:
        if route.lower() == PUSH:
            return is_push(method, path)
        its_method, its_path = ("*", route) if re.match(r"\S*/", route) else (*route.split(None, 1), "*")[:2]
        its_path = _spelt_out(plain_path(its_path)).lower().removeprefix("" if its_path.startswith("/") else "/")
        is_its_path = any(fnmatchcase(each.lower(), its_path) for each in readings)
        return is_its_path and fnmatchcase(method.upper(), its_method.upper())

    return any(map(matches, routes))


def route_parts(route: str) -> list[str]:
    """The path of a route with a contract, as it is matched: text and names by turns."""
    return NAMED_SEGMENT.split(_spelt_out(_normalized(route.split(None, 1)[1])))


def segments(route: str, method: str, path: str) -> dict[str, str] | None:
    """What stands in a path for the `{names}` of a route with a contract. None if it is not on that route."""
    if not NAMED_SEGMENT.search(route):
        return {} if on_route([route], method, path) else None
    its_method, parts = route.split()[0], route_parts(route)
    pattern = "([^/]+)".join(re.escape(part).replace(r"\*", ".*") for part in parts[::2])
    for reading in _as_routers_read(path):
        match = re.fullmatch(pattern, reading, re.I | re.S)
        if match and fnmatchcase(method.upper(), its_method.upper()):
            return {name: each.replace("\0", "/") for name, each in zip(parts[1::2], match.groups(), strict=True)}
    return None


def routes_of(policy: Policy, write: Write) -> list[tuple[str, HostRoute]]:
    """The routes with a contract that it is on, the longest first."""
    stated = (each for host in tables(policy, write.address) for each in host.routes.items())
    on = (each for each in stated if each[0] in write.routes or segments(each[0], write.method, write.path) is not None)
    return [] if write.method == CONNECT else sorted(on, key=lambda each: -len(as_glob(each[0])))


def apart_from_approval(route: HostRoute) -> HostRoute:
    cases = (replace(case, approval=None) for case in route.when)
    return replace(route, approval=False, when=tuple(case for case in cases if case != Case(arguments=case.arguments)))


def mark(route: str, case: Case) -> str:
    """Names what a case asks of a request. It is a digest of the policy, and of nothing that was sent."""
    return digest(ascii((route, sorted(case.arguments.items()))).encode())[:12]


def possible(term: Literal["approval", "idempotent"], name: str, route: HostRoute, write: Write) -> set[bool | None]:
    """What a route may say of this request. There are several only if it is not known which cases hold."""
    values = {getattr(route, term)}
    for case in route.when:
        if (stated := getattr(case, term)) is not None and mark(name, case) not in write.misfits:
            values = {stated} if mark(name, case) in write.fits else {stated, *values}
    return values


def is_scratch(policy: Policy, address: Address) -> bool:
    return bool(policy.hosts) and contract(policy, address).scratch


def are_all_scratch(policy: Policy, addresses: Iterable[Address]) -> bool:
    """Whether connections to these leave nothing to settle, as is so of none at all."""
    return all(is_scratch(policy, address) for address in addresses)


def needs_approval(policy: Policy, write: Write) -> bool:
    """Nobody can tell what goes through a plain connection, so any route that needs approval may."""
    if write.needs_approval or write.method == CONNECT:
        return write.needs_approval or bool(contract(policy, write.address).approval)
    is_listed = any(may_be_on_route(host.approval, write.method, write.path) for host in tables(policy, write.address))
    return is_listed or any(True in possible("approval", *each, write) for each in routes_of(policy, write))


def is_guarded(policy: Policy) -> bool:
    """Whether it has a rule that only the watch and the gateway can keep."""
    return bool(policy.deny_hosts) or any(map(_guarded_routes, policy.hosts.values()))


def is_idempotent(policy: Policy, write: Write) -> bool:
    """By its method. A push names the commit that it replaces, so it cannot take effect twice either."""
    is_by_nature = write.method in ("PUT", "DELETE") or is_push(write.method, write.path)
    return is_by_nature and not any(False in possible("idempotent", *each, write) for each in routes_of(policy, write))
