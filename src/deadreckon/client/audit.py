"""Writes the record of a tree of tasks to a signed bundle, and checks one. A check needs no server and no home."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import IO, TypeVar

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.config.files import decoded
from deadreckon.config.settings import absolute
from deadreckon.errors import Damaged, Overloaded, UsageError
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.verification import NotABundle, Verdict
from deadreckon.runtime import bundles
from deadreckon.schemas import bundle
from deadreckon.schemas.work import Attest, Attested, ShowAuditKey

T = TypeVar("T")

_KEY = re.compile(f"(?:{bundle.KEY_PREFIX})?([0-9a-f]{{64}})")
_KEY_FILE_BYTES = 1024


async def within_rate(request: Callable[[], Awaitable[T]]) -> T:
    """A tree may take more requests than control allows one actor at once."""
    while True:
        try:
            return await request()
        except Overloaded as error:
            if error.retry_after is None:
                raise
            await anyio.sleep(error.retry_after)


def signer(client: ControlClient) -> bundles.Signer:
    async def attest(request: Attest) -> Attested:
        return await within_rate(partial(client.ask_control, request, Attested))

    async def value(task: str, blob: str) -> bytes:
        return await within_rate(partial(client.context.with_repository, task, "read", lambda own: own.get_blob(blob)))

    return bundles.Signer(attest, value)


async def export(client: ControlClient, task_id: str, to: str | Path) -> Verdict:
    """What a check of the new file says."""
    return await bundles.export(client.context, signer(client), task_id, absolute(to))


async def public_key(client: ControlClient) -> str:
    return await client.ask_control(ShowAuditKey(), str)


def _key(given: str) -> str:
    match = _KEY.fullmatch(given.strip().lower())
    if match is None and os.path.exists(given):
        with open(given, "rb") as file:
            match = _KEY.fullmatch(decoded(file.read(_KEY_FILE_BYTES), given).strip().lower())
    if match is None:
        raise UsageError(
            f"--key {given!r} is neither a key ({bundle.KEY_PREFIX} and 64 hex digits) nor a file that holds one. "
            "Ask the deployment's operator for the output of: deadreckon audit key"
        )
    return bundle.KEY_PREFIX + match[1]


def verify(file: IO[bytes], name: str, keys: Sequence[str] = ()) -> Verdict:
    """Each of `keys` is a public key, or a file that holds one."""
    try:
        return verification.verify(file.readline, [*map(_key, keys)])
    except NotABundle as error:
        raise Damaged(f"{name} cannot be read as an audit bundle: {error}.") from None
