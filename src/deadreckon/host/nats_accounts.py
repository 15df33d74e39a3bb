"""The accounts and users of a NATS server: who may publish and subscribe to what.

The server does not check reply subjects against permissions, so whoever shares an account with the stream can aim
a reply at its API. In a fleet the stream therefore has an account of its own, in which only the janitor logs in.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from deadreckon.schemas import subjects
from deadreckon.schemas.subjects import EVERY

LOG, SERVICES, CLIENTS, SYSTEM = "DEADRECKON", "SERVICES", "CLIENTS", "SYS"
OWNERS = "OWNERS"
"""The account of tokens that see only their own tasks."""
OWNER = "deadreckon"
JANITOR = "janitor"
ISSUER_FILE = "nats.issuer"

Config = dict[str, Any]


class Rights(NamedTuple):
    publish: tuple[str, ...]
    subscribe: tuple[str, ...] = ()


def _work(*services: str) -> tuple[str, ...]:
    return tuple(subjects.work(service, EVERY) for service in services)


_ENDPOINTS = "STREAM.INFO", "STREAM.MSG.GET", "DIRECT.GET"
_READ_AS = {subjects.stream_api(endpoint): subjects.stream_api(endpoint, imported=True) for endpoint in _ENDPOINTS}
_OWN_READ_AS = {subjects.own_read(endpoint): subjects.stream_api(endpoint, imported=True) for endpoint in _ENDPOINTS}
_OWN_FEEDS = f"{subjects.own_feeds(EVERY)}.>"
_READ = (*_READ_AS, *_READ_AS.values())
_EVENTS, _COMMITTED, _LIVE = subjects.events(EVERY), subjects.committed(EVERY), subjects.live(EVERY)
_NOTICES, _COMMANDS, _HEARTBEATS = subjects.notice(EVERY, EVERY), subjects.command(EVERY), subjects.heartbeat(EVERY)
_OUTSIDE_HEARTBEATS = subjects.heartbeat(subjects.outside_worker(EVERY, EVERY))
_APPEND = _EVENTS, _NOTICES
_OVERSEE = subjects.SERVER_REPORT, subjects.CONNECTION_REPORT, subjects.kick(EVERY)
_DISCOVERY = "$SRV.>"
_ANSWERED_MANY_TIMES = subjects.stream_api("DIRECT.GET"), subjects.own_read("DIRECT.GET"), _DISCOVERY, *_OVERSEE[:2]

_EVERY_SERVICE = Rights(
    (*_READ, subjects.PRESENCE, f"{subjects.INBOX_PREFIX}>", f"{subjects.IMPORTED_REPLY_PREFIX}>"),
    (_COMMITTED, subjects.PRESENCE, _DISCOVERY),
)
SERVICE_RIGHTS = {
    "control": Rights(
        (
            *_APPEND,
            *_work("projector", "reconciler", "executor"),
            *_OVERSEE,
            f"{subjects.AUTH_REPLY_PREFIX}>",
            _OWN_FEEDS,
        ),
        (
            _COMMANDS,
            *_work("control", *subjects.GRANTS),
            subjects.AUTH_CALLOUT,
            _NOTICES,
            _LIVE,
            subjects.own_read(">"),
        ),
    ),
    "agent": Rights((*_APPEND, _LIVE, *_work("values")), _work("agent")),
    "executor": Rights((*_APPEND, _LIVE, *_work("agent", "snapshotter", "values")), (_HEARTBEATS, *_work("executor"))),
    "snapshotter": Rights((_LIVE, *_work("snapshots")), _work("snapshotter")),
    "reconciler": Rights((*_APPEND, _HEARTBEATS, _OUTSIDE_HEARTBEATS), _work("reconciler")),
    "projector": Rights((), _work("projector")),
}
_JANITOR_RIGHTS = Rights((*_READ, _EVENTS, *map(subjects.stream_api, ("STREAM.CREATE", "STREAM.MSG.DELETE"))))
_FRONT_DOOR = (_COMMANDS, *_work("control", "reconciler"))


def client_rights(token_id: str, account: str) -> Rights:
    """It hears the heartbeats of its own workers alone, and so can keep no other lease alive."""
    heartbeats = subjects.heartbeat(subjects.outside_worker(token_id, EVERY))
    if account == OWNERS:
        return Rights((*_READ, *_FRONT_DOOR), (f"{subjects.own_feeds(token_id)}.>", heartbeats))
    return Rights((*_READ, *_FRONT_DOOR, _DISCOVERY), (_COMMITTED, _NOTICES, _LIVE, heartbeats))


def new_seed(kind: Literal["user", "account"]) -> bytes:
    import nkeys

    prefix = nkeys.PREFIX_BYTE_USER if kind == "user" else nkeys.PREFIX_BYTE_ACCOUNT
    return bytes(nkeys.encode_seed(os.urandom(32), prefix))


def public_key(seed: bytes) -> str:
    import nkeys

    return str(nkeys.from_seed(seed.strip()).public_key.decode())


def permissions(user: str, *rights: Rights) -> tuple[Config, Config]:
    """What the user may publish, and what it may subscribe to."""
    publish = [subject for each in rights for subject in each.publish]
    subscribe = [subject for each in rights for subject in each.subscribe]
    return {"allow": publish}, {"allow": [*subscribe, f"{subjects.inbox(user)}.>"]}


def _user(name: str, nkey: str, *rights: Rights) -> Config:
    publish, subscribe = permissions(name, *rights)
    return {"nkey": nkey, "permissions": {"publish": publish, "subscribe": subscribe}}


def _share(accounts: Config, owner: str, guest: str, requests: Sequence[str], feeds: Sequence[str] = ()) -> None:
    """Let the guest account send these requests to the owner's, and hear these subjects from it."""
    exports, imports = accounts[owner].setdefault("exports", []), accounts[guest].setdefault("imports", [])
    for kind, shared in (("service", requests), ("stream", feeds)):
        for subject in shared:
            export = {kind: subject}
            if subject in _ANSWERED_MANY_TIMES:
                export |= {"response_type": "stream", "response_threshold": "10s"}
            exports += [export] if export not in exports else []
            renamed: Config = {"to": _READ_AS[subject]} if subject in _READ_AS else {}
            if subject in _OWN_READ_AS:  # `share` has the server tell control who asks
                renamed = {"to": _OWN_READ_AS[subject], "share": True}
            imports.append({kind: {"account": owner, "subject": subject}, **renamed})


def _assembled(accounts: Config, services: str, issuer: str, known: Sequence[str]) -> Config:
    """Whoever is not `known` is sent to control, which admits a valid token to one of the clients' accounts."""
    accounts |= {CLIENTS: {}, OWNERS: {}, SYSTEM: {}}
    accounts[LOG]["jetstream"] = "enabled"
    _share(accounts, LOG, CLIENTS, [*_READ_AS], [_COMMITTED])
    _share(accounts, services, CLIENTS, [*_FRONT_DOOR, _DISCOVERY], [_NOTICES, _LIVE])
    _share(accounts, services, OWNERS, [*_FRONT_DOOR, *_OWN_READ_AS], [_OWN_FEEDS])
    for clients in (CLIENTS, OWNERS):
        _share(accounts, clients, services, [_OUTSIDE_HEARTBEATS])
    _share(accounts, SYSTEM, services, _OVERSEE)
    callout = {"issuer": issuer, "account": services, "auth_users": list(known)}
    return {"accounts": accounts, "system_account": SYSTEM, "authorization": {"timeout": 3, "auth_callout": callout}}


def for_one_machine(password: str, issuer: str) -> Config:
    """Its owner can read every key anyway, so all services share one user."""
    return _assembled({LOG: {"users": [{"user": OWNER, "password": password}]}}, LOG, issuer, [OWNER])


def for_a_fleet(nkeys: Mapping[str, str], issuer: str) -> Config:
    """`nkeys` has the public key of each service and of the janitor."""
    accounts = {
        LOG: {"users": [_user(JANITOR, nkeys[JANITOR], _JANITOR_RIGHTS)]},
        SERVICES: {"users": [_user(name, nkeys[name], _EVERY_SERVICE, own) for name, own in SERVICE_RIGHTS.items()]},
    }
    _share(accounts, LOG, SERVICES, [*_READ_AS, _EVENTS], [_COMMITTED])
    return _assembled(accounts, SERVICES, issuer, list(nkeys.values()))
