"""Every task in brief. The projector keeps that in a file, and a reader folds only the tasks that differ from it.

LOG-IS-TRUTH: the file counts only if it is whole, was written by the same code, and names a message of this stream.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct, field
from msgspec.structs import astuple

from deadreckon.concurrency.groups import task_group
from deadreckon.config.settings import Settings
from deadreckon.host.background import server_label
from deadreckon.host.home import Home
from deadreckon.log.stream_view import Log
from deadreckon.projections.state import chain
from deadreckon.projections.state.task import Task
from deadreckon.projections.views import listing
from deadreckon.projections.views.listing import TaskBrief
from deadreckon.schemas import envelope, subjects
from deadreckon.storage import cache_files, files

FILE = "catalog"
_READERS = 8
_SHORT_TAIL = 500
# Asking for one task costs about as much as reading this many messages more.
_MESSAGES_A_REQUEST = 30


class _Position(Struct):
    seq: int = 0
    digest: str = ""
    """Of the message at `seq`."""


class Catalog(_Position):
    entries: list[TaskBrief] = field(default_factory=list)


_decode = msgspec.json.Decoder(Catalog).decode


def path_for(settings: Settings) -> Path:
    return Home(settings.home).projections.absolute() / f"stream{server_label(settings)}" / FILE


def save(path: Path, catalog: Catalog) -> None:
    body = msgspec.json.encode(catalog)
    files.write_file(path, cache_files.heading(body) + body, durable=False)


async def _read(log: Log, path: Path, decode: Callable[[bytes], Catalog]) -> Catalog:
    """An empty one, if the file does not count."""
    with suppress(msgspec.DecodeError):
        if (body := cache_files.read(path)) and (found := decode(body)).seq:
            page = await log.until_answered(lambda: log.stream.read(None, found.seq - 1, 1))
            if page and (page[0].seq, envelope.digest(page[0].data)) == (found.seq, found.digest):
                return found
    return Catalog()


async def may_have_prompt(log: Log, path: Path, prompt_hash: str) -> list[str]:
    """Every task that has it, and perhaps others."""
    short = prompt_hash[: listing.HASH_CHARS]

    def decode(body: bytes) -> Catalog:
        return _decode(body) if short.encode() in body else Catalog(*astuple(msgspec.json.decode(body, type=_Position)))

    saved = await _read(log, path, decode)
    last = await log.until_answered(lambda: log.stream.last(None))
    if last is not None and last.seq - saved.seq > _SHORT_TAIL:
        others = {each.id for each in (await _read(log, path, _decode)).entries if each.prompt_hash != short}
        return [task for task in await log.until_answered(log.stream.tasks) if task not in others]
    tail = log.history(None, saved.seq)
    later = [stored.task async for page in tail for stored in page if short.encode() in stored.data]
    known = [each.id for each in saved.entries if each.prompt_hash == short]
    return [task for task in dict.fromkeys(known + later) if subjects.is_name(task)]


async def still_true(log: Log, path: Path, sizes: dict[str, int]) -> dict[str, TaskBrief]:
    """The file's entries that neither the stream nor the time has overtaken. `sizes` is from `Stream.tasks`."""
    saved, now = await _read(log, path, _decode), log.machine.now()
    entries = {each.id: each for each in saved.entries if sizes.get(each.id) == each.messages and each.holds_at(now)}
    if entries:  # an erasure that is under way can add as many messages as it removes
        async for page in log.history(None, saved.seq):
            for stored in page:
                entries.pop(stored.task, None)
    return entries


async def current(log: Log, path: Path) -> dict[str, TaskBrief]:
    """With every event that was acknowledged before the call."""
    sizes = await log.until_answered(log.stream.tasks)
    entries = await still_true(log, path, sizes)

    def file(task: Task) -> None:
        if task.exists:
            entries[task.id] = listing.entry(task, log.machine.now())

    wanted = {task: size for task, size in sizes.items() if task not in entries}
    most = sum(wanted.values()) + _MESSAGES_A_REQUEST * len(wanted) > sum(sizes.values())
    if len(wanted) > _READERS and most and log.stream.shows_all:
        await _fold_in_one_pass(log, wanted, file)
    else:
        await fold_each(log, iter(wanted), file)
    return entries


async def to_clean(log: Log) -> list[str]:
    """In order. A task with one message has nothing stored, as a rule because that is its tombstone."""
    return sorted(task for task, size in (await log.until_answered(log.stream.tasks)).items() if size > 1)


async def fold_each(log: Log, task_ids: Iterator[str], then: Callable[[Task], None]) -> None:
    async def read() -> None:
        for task_id in task_ids:
            async with log.open(task_id, must_exist=False) as task:
                then(task.state)

    async with task_group() as group:
        for _ in range(_READERS):
            group.start_soon(read)


async def _fold_in_one_pass(log: Log, left: dict[str, int], then: Callable[[Task], None]) -> None:
    """A task is in memory only from its first message to its last."""
    begun: dict[str, Task] = {}
    async for page in log.history(None):
        for stored in page:
            if left.get(stored.task):
                task = begun.get(stored.task) or begun.setdefault(stored.task, Task(stored.task))
                chain.accept(task, stored.seq, stored.data)
                left[task.id] -= 1
                if not left[task.id]:
                    then(begun.pop(task.id))
    await fold_each(log, (task_id for task_id, missing in left.items() if missing), then)  # erased meanwhile
