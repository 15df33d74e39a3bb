"""What `audit export` and `audit key` do."""

from functools import partial
from pathlib import Path
from typing import BinaryIO

from deadreckon.cli.outputs import new_file, shown
from deadreckon.cli.terminal import inform, print_json, print_text
from deadreckon.client.control import ControlClient
from deadreckon.config.settings import absolute
from deadreckon.errors import Refused
from deadreckon.log.task_log import check_id
from deadreckon.projections.audit import verification
from deadreckon.projections.audit.verification import NotABundle, Verdict
from deadreckon.schemas import bundle
from deadreckon.schemas.work import Attest, Attested, ShowAuditKey
from deadreckon.storage.repository import Repository


async def write(client: ControlClient, task_id: str, file: BinaryIO) -> None:
    """Control signs what it reads itself. The bulk is read here, and only fits if it is the same."""
    context = client.context
    attested = await client.ask_control(Attest(check_id(task_id), context.named_store), Attested)
    file.write(attested.index)
    async for page in context.log.history(task_id):
        file.writelines(bundle.message_line(stored.data) for stored in page if stored.seq <= attested.last_seq)

    def copy(blob_id: str, repository: Repository) -> None:
        file.writelines(bundle.value_lines(blob_id, repository.get_blob(blob_id)))

    for blob_id in attested.values:
        await context.with_repository(task_id, "read", partial(copy, blob_id))


def _read_back(task_id: str, path: Path) -> Verdict:
    try:
        with open(path, "rb") as file:
            verdict = verification.verify(file.readline)
    except NotABundle as error:
        raise Refused(f"{task_id} does not fit a bundle: {error}. Save it unsigned: deadreckon events --json") from None
    if verdict.events is None:
        raise Refused(f"{task_id} changed during the export, as by an erasure: {verdict.problems[0].text}. Try again.")
    return verdict


async def export(client: ControlClient, task_id: str, given: str, as_json: bool) -> None:
    target = absolute(given)
    with new_file(target, "someone's evidence") as file:
        await write(client, task_id, file)
        file.flush()
        verdict = await client.context.machine.in_thread(partial(_read_back, task_id, Path(file.name)))
    for problem in verdict.problems:
        inform(f"It will not verify: {problem.text}")
    for note in verdict.notes:
        inform(f"Note: {note}")
    if as_json:
        facts = {name: getattr(verdict, name) for name in ("task", "events", "values", "head", "key", "ok")}
        print_json({"file": shown(target), **facts})
    else:
        print_text(f"{target} holds {task_id} up to event {verdict.events}, signed with the key {verdict.key}")


async def show_key(client: ControlClient, as_json: bool) -> None:
    key = await client.ask_control(ShowAuditKey(), str)
    print_json({"key": key}) if as_json else print_text(key)
