"""Writes the record of a tree of tasks to a signed bundle."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

from deadreckon.errors import NotFound, Refused
from deadreckon.log.task_log import check_id
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.verification import NotABundle, Verdict
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.runtime.context import Context
from deadreckon.schemas import bundle
from deadreckon.schemas.work import Attest, Attested
from deadreckon.storage.files import new_file


class Signer(NamedTuple):
    """A way to control."""

    attest: Callable[[Attest], Awaitable[Attested]]
    value: Callable[[str, str], Awaitable[bytes]]
    """By its task and its id."""


async def write(context: Context, signer: Signer, task_id: str, file: BinaryIO, under: str | None = None) -> None:
    """Control signs what it reads itself. The bulk is read here, and only fits if it is the same."""
    attested = await signer.attest(Attest(check_id(task_id), context.named_store, under))
    async with context.log.open(task_id) as live:
        if under is None and live.state.family.children:
            file.write(bundle.TREE_LINE + b"\n")
    file.write(attested.index)
    as_signed = Task(task_id)
    async for page in context.log.history(task_id):
        for stored in (each for each in page if each.seq <= attested.last_seq):
            file.write(bundle.message_line(stored.data))
            chain.accept(as_signed, stored.seq, stored.data)
    for blob_id in attested.values:
        lines = bundle.value_lines(blob_id, await signer.value(task_id, blob_id))
        await context.machine.in_thread(partial(file.writelines, lines))
    for child in as_signed.family.children:
        with suppress(NotFound):  # the check says whether it should be there
            await write(context, signer, child, file, bundle.header_signature(attested.index))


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


async def export(context: Context, signer: Signer, task_id: str, path: Path) -> Verdict:
    """What a check of the new file says."""
    with new_file(path, "someone's evidence") as file:
        await write(context, signer, task_id, file)
        file.flush()
        return await context.machine.in_thread(partial(_read_back, task_id, Path(file.name)))
