"""One try at one URL: a signed webhook, or a service of Apprise's."""

import base64
import hmac
import os
from pathlib import Path
from typing import NamedTuple

import anyio
import msgspec

from deadreckon.bus.ports import Machine
from deadreckon.config import notify
from deadreckon.errors import Damaged, UsageError
from deadreckon.host.home import Home
from deadreckon.projections.views import notifications
from deadreckon.schemas.notifications import Notification
from deadreckon.storage import files

TRY_SECONDS = 15.0
_SECRET_PREFIX = b"whsec_"
_SHORTEST_KEY_BYTES = 24
_MAIL = ("mailto://", "mailtos://")


class Failure(NamedTuple):
    reason: str
    """In our own words: a library's error, or an answer's body, may quote the URL."""
    retry_after: float = 0.0


def secret_path(home: Home) -> Path:
    return home.keys / "webhook.key"


def signing_key(home: Home) -> bytes:
    """The file has it as a receiver's library takes it."""
    text = files.read_or_create(secret_path(home), _SECRET_PREFIX + base64.b64encode(os.urandom(32)) + b"\n")
    try:
        key = base64.b64decode(text.strip().removeprefix(_SECRET_PREFIX), validate=True)
    except ValueError:
        key = b""
    if len(key) < _SHORTEST_KEY_BYTES:
        raise Damaged(
            f"{secret_path(home)} must hold whsec_ and the base64 of {_SHORTEST_KEY_BYTES} bytes or more. "
            "Correct it, or remove it to get a new one."
        )
    return key


async def _post(url: str, key: bytes, delivery_id: str, now: float, notification: Notification) -> Failure | None:
    import httpx2

    from deadreckon.toolbox.web import seconds_to_wait

    body, timestamp = msgspec.json.encode(notification), str(int(now))
    signature = base64.b64encode(hmac.digest(key, f"{delivery_id}.{timestamp}.".encode() + body, "sha256")).decode()
    headers = {"webhook-id": delivery_id, "webhook-timestamp": timestamp, "webhook-signature": f"v1,{signature}"}
    headers |= {"content-type": "application/json", "user-agent": "deadreckon"}
    async with (
        httpx2.AsyncClient(timeout=None) as client,
        client.stream("POST", url, content=body, headers=headers) as answer,
    ):
        if answer.is_success:
            return None
        remedy = ", and we follow no redirect" if 300 <= answer.status_code < 400 else ""
        return Failure(f"it answered {answer.status_code}{remedy}", seconds_to_wait(answer.headers) or 0.0)


def _through_apprise(url: str, notification: Notification) -> Failure | None:
    service, matter = notify.apprise_service(url), notification.data
    from apprise import Apprise

    title = notifications.title(matter)
    room = service.body_maxlen - (0 if service.title_maxlen else len(title) + 2)
    body = notifications.words(matter, room, for_chat=not url.lower().startswith(_MAIL))
    kind = "failure" if matter.kind == "failure" else "warning"
    with notify.apprise_silenced():
        if Apprise(service).notify(body, title, kind, body_format="text", interpret_escapes=False):
            return None
    return Failure("Apprise could not deliver it. To see why, run: apprise -vv -b test URL")


def _cause(error: BaseException) -> str:
    """The innermost one says most, such as ConnectionRefusedError or SSLCertVerificationError."""
    while (inner := error.__cause__ or error.__context__) is not None:
        error = inner
    return type(error.exceptions[0] if isinstance(error, BaseExceptionGroup) else error).__name__


async def send(home: Home, machine: Machine, url: str, delivery_id: str, notification: Notification) -> Failure | None:
    key = await machine.in_thread(lambda: signing_key(home)) if notify.is_webhook(url) else None
    try:
        if key is None:  # Apprise has its own time limits
            return await machine.in_thread(lambda: _through_apprise(url, notification))
        with anyio.move_on_after(TRY_SECONDS):
            return await _post(url, key, delivery_id, machine.now(), notification)
        return Failure(f"it gave no answer in {TRY_SECONDS:g} s")
    except UsageError as error:
        return Failure(str(error))
    except Exception as error:
        return Failure(f"it could not be reached ({_cause(error)})")
