"""Actors' tokens. Only a digest of each is kept, beside the keys, so that every control sees a revocation at once."""

import base64
import hashlib
import hmac
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from deadreckon.bus.logins import token_id
from deadreckon.errors import NotFound, Refused, Unauthenticated, UsageError
from deadreckon.schemas import subjects
from deadreckon.schemas.values import ActorRole, as_time
from deadreckon.schemas.work import Token
from deadreckon.storage import files

_VERSION = 1
_SERVICE_ACTORS = ("agent", "executor", "reconciler", "janitor")


class _Record(Struct, frozen=True):
    v: int
    token: Token
    digest: str


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()


class Tokens:
    def __init__(self, keys: Path) -> None:
        self._folder = keys / "tokens"

    def _read(self, path: Path) -> _Record:
        return msgspec.json.decode(files.read_versioned(path, _VERSION), type=_Record)

    def _write(self, record: _Record) -> None:
        files.write_file(self._folder / record.token.id, msgspec.json.encode(record))

    def _records(self) -> list[_Record]:
        return sorted(map(self._read, self._folder.glob("[!.]*")), key=lambda record: record.token.created)

    def create(
        self, actor: str, roles: tuple[ActorRole, ...], expires_in: float | None, by: str, now: float
    ) -> tuple[Token, str]:
        """The token's description, and the token itself."""
        if actor.lower() in _SERVICE_ACTORS or not actor.isprintable() or actor != actor.strip():
            raise UsageError(f"{actor!r} cannot name an actor. Use printable text that is not a service's name.")
        expires = as_time(now + expires_in) if expires_in else None
        token = Token(os.urandom(6).hex(), actor, tuple(dict.fromkeys(roles)), as_time(now), by, expires)
        secret = f"dr_{token.id}_{base64.urlsafe_b64encode(os.urandom(32)).decode().rstrip('=')}"
        self._write(_Record(_VERSION, token, _digest(secret)))
        return token, secret

    def check(self, secret: str, now: float) -> Token:
        path = self._folder / token_id(secret)
        if not path.exists() or not hmac.compare_digest((record := self._read(path)).digest, _digest(secret)):
            raise Unauthenticated("control does not know this token. Ask an administrator for one.")
        return _unless_lapsed(record.token, now)

    def by_id(self, login: str, now: float) -> Token:
        """For a connection that the door has let in."""
        if not subjects.is_name(login) or not (self._folder / login).exists():
            raise Unauthenticated("control does not know this token. Ask an administrator for one.")
        return _unless_lapsed(self._read(self._folder / login).token, now)

    def all(self) -> list[Token]:
        return [record.token for record in self._records()]

    def _readable(self) -> Iterator[Token]:
        """A later release's record is left to that release's control, and must not shield the others."""
        for path in self._folder.glob("[!.]*"):
            with suppress(Refused, msgspec.DecodeError):
                yield self._read(path).token

    def valid(self, now: float) -> list[Token]:
        return [token for token in self._readable() if not lapsed(token, now)]

    def lapsed_ids(self, now: float) -> set[str]:
        return {token.id for token in self._readable() if lapsed(token, now)}

    def revoke(self, id_or_actor: str, by: str, now: float) -> list[Token]:
        records = [each for each in self._records() if id_or_actor in (each.token.id, each.token.actor)]
        if not records:
            raise NotFound(f"no token has the id or actor {id_or_actor!r}. See them with: deadreckon token list")
        for record in records:
            if record.token.revoked is None:
                self._write(replace(record, token=replace(record.token, revoked=as_time(now), revoked_by=by)))
        return [token for token in self.all() if id_or_actor in (token.id, token.actor)]


def _unless_lapsed(token: Token, now: float) -> Token:
    if (why := lapsed(token, now)) is not None:
        raise Unauthenticated(f"this token {why}. Ask an administrator for a new one.")
    return token


def lapsed(token: Token, now: float) -> str | None:
    if token.revoked is not None:
        return f"was revoked on {token.revoked:%Y-%m-%d}"
    if token.expires is not None and now >= token.expires.timestamp():
        return f"expired on {token.expires:%Y-%m-%d}"
    return None
