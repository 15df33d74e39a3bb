"""How a process proves itself to the NATS server, and how it checks the server."""

import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deadreckon.config.files import read_text
from deadreckon.config.settings import Settings
from deadreckon.errors import Unauthenticated, UsageError
from deadreckon.schemas import subjects

_TOKEN = re.compile(r"dr_([0-9a-f]{12})_[A-Za-z0-9_-]{43}")
_SEED = re.compile(r"SU[A-Z2-7]{56}")
_CREDENTIAL_SUFFIXES = (".nk", ".creds")


@dataclass(frozen=True)
class Login:
    options: dict[str, Any] = field(default_factory=dict, repr=False)
    """For nats-py's `connect`."""
    remedy: str = "Check the user and password in DEADRECKON_NATS_URL, or set DEADRECKON_TOKEN."


def token_id(token: str) -> str:
    """The part of a token that is no secret."""
    if (match := _TOKEN.fullmatch(token)) is None:
        raise Unauthenticated("that is not a token. One begins with dr_, and comes from: deadreckon token create")
    return match[1]


def has_user_for_each_service(settings: Settings) -> bool:
    return settings.nats_credentials is not None and Path(settings.nats_credentials).is_dir()


def _credentials_file(settings: Settings, user: str | None) -> Path:
    path = Path(settings.nats_credentials or "")
    if not path.is_dir():
        return path
    if user is None:
        raise UsageError(f"{path} holds the logins of services. For this command, unset it and set DEADRECKON_TOKEN.")
    candidates = [path / f"{user}{suffix}" for suffix in _CREDENTIAL_SUFFIXES]
    return next((candidate for candidate in candidates if candidate.exists()), candidates[0])


def _from_file(path: Path) -> dict[str, Any]:
    text = read_text(path).strip()
    if "BEGIN NATS USER JWT" in text:
        return {"user_credentials": str(path)}
    if _SEED.fullmatch(text):
        return {"nkeys_seed_str": text}
    raise UsageError(f"{path} is neither a NATS .creds file nor a user's nkey seed, which begins with SU")


def _tls(settings: Settings) -> dict[str, Any]:
    if not (settings.nats_ca or settings.nats_cert):
        return {}
    try:
        context = ssl.create_default_context(cafile=settings.nats_ca)
        if settings.nats_cert:
            context.load_cert_chain(settings.nats_cert, settings.nats_key)
    except OSError as error:
        named = ", ".join(filter(None, (settings.nats_ca, settings.nats_cert, settings.nats_key)))
        raise UsageError(f"the TLS files cannot be used ({named}): {error.strerror}. They must be PEM.") from error
    return {"tls": context}


def login(settings: Settings, user: str | None = None) -> Login:
    """`user` is the service whose file to take, if there is a folder of them."""
    if not settings.nats_url:
        return Login()
    if settings.is_outside_client and settings.token:
        inbox = subjects.inbox(token_id(settings.token))
        # The server waits for control's verdict, and turns us away if there is none.
        options = {"token": settings.token, "inbox_prefix": inbox, "connect_timeout": 5}
        return Login(options | _tls(settings), "The token is unknown, expired or revoked, or else no control runs.")
    if settings.nats_credentials is None:
        return Login(_tls(settings))
    path = _credentials_file(settings, user)
    options = _from_file(path) | _tls(settings) | {"inbox_prefix": subjects.inbox(re.sub(r"\W", "_", path.stem))}
    return Login(options, f"Check that {path} is for this server.")
