"""What `backup create` and `backup restore` do. They run where control's keys are, with the janitor's login."""

import re
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from msgspec import Struct

from deadreckon.bus import logins
from deadreckon.bus.ports import Conflict
from deadreckon.concurrency.groups import background_tasks, task_group
from deadreckon.config.settings import Settings
from deadreckon.errors import Damaged, Refused, UsageError
from deadreckon.fleet import backup_file
from deadreckon.fleet.backup_file import End, Header, Key, Message
from deadreckon.host.locks import Lock
from deadreckon.host.nats_accounts import JANITOR
from deadreckon.log import outages
from deadreckon.log.stream_view import Log
from deadreckon.runtime import survey
from deadreckon.runtime.connection import connect
from deadreckon.runtime.context import Context
from deadreckon.schemas import envelope, subjects
from deadreckon.schemas import events as ev
from deadreckon.schemas.subjects import RESTORE_MARK
from deadreckon.snapshots.tree import shown
from deadreckon.storage import files

# The server's own password and issuer stay out: the server that a backup is restored to has others.
_KEPT_KEYS = re.compile(r"[a-z]+\.key|(tasks|tokens)/[A-Za-z0-9_-]+")
_MESSAGES_AT_ONCE = 2000
_SERVER_SECONDS = 30.0


class BackupMade(Struct, frozen=True):
    file: str
    taken: datetime
    tasks: int
    events: int


class BackupRestored(Struct, frozen=True):
    taken: datetime
    tasks: int
    held: list[str]
    schedules: int


@asynccontextmanager
async def _connected(settings: Settings) -> AsyncIterator[Context]:
    if settings.is_outside_client:
        raise UsageError("a backup holds the keys, so it is made and restored on control's host, with its login")
    user = JANITOR if logins.has_user_for_each_service(settings) else None
    async with connect(settings, user=user, patience=_SERVER_SECONDS) as context, background_tasks() as group:
        group.start_soon(outages.give_up_on_outage, context.log, settings.home, _SERVER_SECONDS)
        yield context


async def create(settings: Settings, path: Path) -> BackupMade:
    """Safe while tasks run. A task's key is made before its first event, so the keys are read last."""
    async with _connected(settings) as context:
        await outages.refuse_half_restored(context.log)
        await survey.survey(context.log)  # or the backup would hide a loss
        taken, keys, tasks, events = datetime.fromtimestamp(context.machine.now(), UTC), context.home.keys, set(), 0
        with backup_file.writing(path) as add:
            add(Header(backup_file.VERSION, taken))
            async for page in context.log.history(None):
                for stored in (stored for stored in page if subjects.has_log(stored.task)):
                    add(Message(stored.task, stored.data))
                    tasks.add(stored.task)
                    events += 1
            tasks.discard(subjects.SCHEDULES)
            if tasks and not (keys / "master.key").exists():
                raise Refused(f"{keys} lacks the keys of these tasks. Run this with control's DEADRECKON_HOME.")
            with Lock(keys / ".lock") as no_rotation:
                no_rotation.acquire(shared=True, wait=True)
                for name in sorted(str(each.relative_to(keys)) for each in keys.rglob("*")):
                    if _KEPT_KEYS.fullmatch(name):
                        add(Key(name, (keys / name).read_bytes()))
    return BackupMade(shown(path), taken, len(tasks), events)


async def restore(settings: Settings, path: Path) -> BackupRestored:
    """Between two marks in the stream, which keep every service away. If it is cut off, run it again."""
    parts = [record for record in backup_file.records(path) if not isinstance(record, Message)]
    header, end = parts[0], parts[-1]
    if not isinstance(header, Header) or not isinstance(end, End):
        raise Damaged(f"{path} is not a whole backup. Use another.")
    keys = {key.name: key.data for key in parts if isinstance(key, Key) and _KEPT_KEYS.fullmatch(key.name)}
    async with _connected(settings) as context:
        log, begun, master = context.log, f"begun {end.digest}".encode(), context.home.keys / "master.key"
        mark = await log.until_answered(partial(log.stream.last, RESTORE_MARK))
        if mark.data != begun if mark else not await _has_only_stand_ins(log):
            raise Refused(
                "this server has events already, and a restore destroys nothing. Use a new home or cluster, "
                "or stop the server and move its data (nats/ in the home) away."
            )
        if master.exists() and master.read_bytes() != keys.get("master.key") and any(master.parent.glob("tasks/*")):
            raise Refused(f"{master} is not the backup's, and a restore destroys nothing. Move that folder away.")
        begun_at = mark.seq if mark else await _copy(log, RESTORE_MARK, begun, 0)
        while (page := await log.until_answered(partial(log.stream.read, None, 0, 1))) and page[0].seq < begun_at:
            await log.until_answered(partial(log.stream.remove, page[0].seq))
        for name, data in keys.items():
            # A token that was revoked here stays revoked.
            files.write_file(context.home.keys / name, data, replace=not name.startswith("tokens/"))
        tasks = await _copy_messages(log, path) - {subjects.SCHEDULES}
        schedules = await survey.note_restored_schedules(log)
        marked = log.marks.tasks() if log.marks else ()  # this home may know of tasks that the backup lacks
        held = [task for task in sorted({*tasks, *marked}) if await _hold(context, task, header.taken)]
        await _copy(log, RESTORE_MARK, outages.RESTORE_FINISHED, begun_at)
    return BackupRestored(header.taken, len(tasks), held, schedules)


async def _has_only_stand_ins(log: Log) -> bool:
    """Whether it is empty, but for what this home's marks have put in place of tasks that vanished, and will again."""
    unheld: set[str] = set()
    async for page in log.history(None):
        for stored in page:
            if log.marks is None or (kept := log.marks.kept(stored.task)) is None:
                return False
            if stored.data == kept.data:
                unheld |= {stored.task} if isinstance(kept.body, ev.TaskSubmitted) else set()
            elif _type_of(stored.data) in (ev.TaskHeld.TYPE, ev.StepOrdered.TYPE):
                unheld.discard(stored.task)
            else:
                return False
    return not unheld


def _type_of(data: bytes) -> str:
    with suppress(envelope.Unreadable):
        return re.sub(r"\W", "_", envelope.decode(data).envelope.type, flags=re.ASCII)[:64]
    return "unreadable"


async def _copy(log: Log, task: str, data: bytes, expected: int) -> int:
    event_type = _type_of(data)
    while True:
        with suppress(Conflict):
            return await log.until_answered(partial(log.stream.append, task, data, event_type, expected))
        # It is there already, from a try whose answer was lost or from a restore that was cut off.
        async for page in log.history(task, expected):
            if page[0].data != data:
                raise Refused(f"something else has written to {task} during the restore. Use a new home or cluster.")
            return page[0].seq


async def _copy_messages(log: Log, path: Path) -> set[str]:
    """Each task's in order, and the tasks side by side."""
    last: dict[str, int] = defaultdict(int)
    waiting: dict[str, list[bytes]] = defaultdict(list)

    async def copy(task: str) -> None:
        for data in waiting.pop(task):
            last[task] = await _copy(log, task, data, last[task])

    for count, record in enumerate(backup_file.records(path), 1):
        if isinstance(record, Message):
            waiting[record.task].append(record.data)
        if count % _MESSAGES_AT_ONCE == 0 or isinstance(record, End):
            async with task_group() as group:
                for task in list(waiting):
                    group.start_soon(copy, task)
    return set(last)


async def _hold(context: Context, task_id: str, taken: datetime) -> bool:
    async with context.log.open(task_id, must_exist=False) as task:
        await task.append(JANITOR, lambda state: survey.hold_if_live(state, context.machine.now(), taken))
        return task.state.chain.hold is not None
