"""Writes the record of a tree of tasks to a signed bundle, and checks one. A check needs no server and no home."""

import os
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, BinaryIO, TypeVar

import anyio

from deadreckon.client.control import ControlClient
from deadreckon.config.files import decoded
from deadreckon.config.settings import absolute
from deadreckon.errors import Damaged, NotFound, Overloaded, Refused, UsageError
from deadreckon.log.task_log import check_id
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.verification import NotABundle, Verdict
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.schemas import bundle
from deadreckon.schemas.work import Attest, Attested, ShowAuditKey
from deadreckon.storage.files import new_file
from deadreckon.storage.repository import Repository

T = TypeVar("T")

_KEY = re.compile(f"(?:{bundle.KEY_PREFIX})?([0-9a-f]{{64}})")
_KEY_FILE_BYTES = 1024


async def _within_rate(request: Callable[[], Awaitable[T]]) -> T:
    """A tree may take more requests than control allows one actor at once."""
    while True:
        try:
            return await request()
        except Overloaded as error:
            if error.retry_after is None:
                raise
            await anyio.sleep(error.retry_after)


async def write(client: ControlClient, task_id: str, file: BinaryIO, under: str | None = None) -> None:
    """Control signs what it reads itself. The bulk is read here, and only fits if it is the same."""
    context, request = client.context, Attest(check_id(task_id), client.context.named_store, under)
    attested = await _within_rate(partial(client.ask_control, request, Attested))
    async with context.log.open(task_id) as live:
        if under is None and live.state.family.children:
            file.write(bundle.TREE_LINE + b"\n")
    file.write(attested.index)
    as_signed = Task(task_id)
    async for page in context.log.history(task_id):
        for stored in (each for each in page if each.seq <= attested.last_seq):
            file.write(bundle.message_line(stored.data))
            chain.accept(as_signed, stored.seq, stored.data)

    def copy(blob_id: str, repository: Repository) -> None:
        file.writelines(bundle.value_lines(blob_id, repository.get_blob(blob_id)))

    for blob_id in attested.values:
        await _within_rate(partial(context.with_repository, task_id, "read", partial(copy, blob_id)))
    for child in as_signed.family.children:
        with suppress(NotFound):  # the check says whether it should be there
            await write(client, child, file, bundle.header_signature(attested.index))


def _read_back(task_id: str, path: Path) -> Verdict:
    try:
        with open(path, "rb") as file:
            verdict = verification.verify(file.readline)
    except NotABundle as error:
        raise Refused(f"{task_id} does not fit a bundle: {error}. Save it unsigned: deadreckon events --json") from None
    if changed := next((each for each in (verdict, *verdict.descendants) if each.events is None), None):
        why = changed.problems[0].text
        raise Refused(f"{changed.task} changed during the export, as by an erasure: {why}. Try again.")
    return verdict


async def export(client: ControlClient, task_id: str, to: str) -> Verdict:
    """What a check of the new file says."""
    with new_file(absolute(to), "someone's evidence") as file:
        await write(client, task_id, file)
        file.flush()
        return await client.context.machine.in_thread(partial(_read_back, task_id, Path(file.name)))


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
