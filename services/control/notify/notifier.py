"""Keeps an outbox for each URL that is set. With none, it reads no task."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import anyio
from anyio.abc import TaskGroup, TaskStatus

from deadreckon.concurrency.backoff import Backoff
from deadreckon.concurrency.groups import task_group
from deadreckon.config import notify
from deadreckon.errors import DeadreckonError
from deadreckon.host.notify_sources import Source
from deadreckon.runtime.context import Context
from deadreckon.schemas.work import Finding
from deadreckon.services.control.notify import targets
from deadreckon.services.control.notify.open_items import OpenItems, ScheduleItems
from deadreckon.services.control.notify.outbox import POLL_SECONDS, Outbox

logger = logging.getLogger(__name__)

_LOOK_SECONDS = 2.0

Remembered = Callable[[], list[Source]]
"""What the home's commands have set, apart from control's own settings."""


class Notifier:
    _group: TaskGroup

    def __init__(self, context: Context, of_schedules: ScheduleItems, remembered: Remembered | None) -> None:
        self._remembered = remembered
        self._context, self._items = context, OpenItems(context, of_schedules)
        self._own = Source(context.settings.notify, context.machine.now())
        self._outboxes: dict[str, Outbox] = {}
        self._looking = anyio.Lock()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        if self._own.notify.urls:
            await self._context.machine.in_thread(partial(notify.check_services, self._own.notify))
        elif self._remembered is None:
            task_status.started()
            return
        backoff = Backoff(POLL_SECONDS, 60.0)
        async with task_group() as self._group:
            with self._items.following():
                task_status.started()
                while True:
                    try:
                        await self._look()
                        backoff.reset()
                    except Exception as error:  # control must go on
                        unexpected = None if isinstance(error, DeadreckonError | OSError) else error
                        logger.warning("cannot tell what to notify of: %s", error, exc_info=unexpected)
                    await backoff.sleep()

    def _sources(self) -> dict[str, Source]:
        """By URL. Of several, the one that set it first."""
        remembered = self._remembered() if self._remembered else []
        sources = sorted([self._own, *remembered], key=lambda each: -each.since)
        return {url: source for source in sources for url in source.notify.urls}

    async def _look(self) -> None:
        async with self._looking:
            wanted = self._sources()
            for url in self._outboxes.keys() - wanted.keys():
                self._outboxes.pop(url).scope.cancel()
            if not wanted:
                self._items.forget()
                return
            await self._items.update()
            for url, source in wanted.items():
                if url not in self._outboxes:
                    self._outboxes[url] = Outbox(self._context, self._items, url, source.since)
                    self._group.start_soon(self._outboxes[url].run)
                self._outboxes[url].reminders = source.notify.reminders

    async def owes(self) -> bool:
        """Whether something is still to be sent, or may come to be with no new command. In doubt, yes."""
        if not (wanted := self._sources()):
            return False
        with anyio.move_on_after(_LOOK_SECONDS), suppress(DeadreckonError):
            await self._items.hear_the_rest()
            async with self._looking:
                is_current = wanted.keys() == self._outboxes.keys()
                return not is_current or self._items.may_grow or any(each.owes for each in self._outboxes.values())
        return True

    async def findings(self) -> list[Finding]:
        """For `doctor`, which may have started us a moment ago."""
        home, wanted = self._context.home, self._sources()
        with anyio.move_on_after(_LOOK_SECONDS):
            while wanted.keys() != self._outboxes.keys():
                await anyio.sleep(0.05)
        outboxes = (self._outboxes.get(url) or Outbox(self._context, self._items, url, 0.0) for url in wanted)
        found = [outbox.finding() for outbox in outboxes]
        if any(map(notify.is_webhook, wanted)):
            try:
                await self._context.machine.in_thread(partial(targets.signing_key, home))
                found.append(Finding("webhook secret", "ok", f"it is in {targets.secret_path(home)}, on control"))
            except (DeadreckonError, OSError) as error:
                found.append(Finding("webhook secret", "broken", str(error)))
        return found
