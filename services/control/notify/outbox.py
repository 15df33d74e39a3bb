"""Sends one URL what it is owed. Every control tries, and a lock on the receipts picks one at a time."""

import logging
import math
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from functools import partial
from typing import NamedTuple

import anyio
from msgspec.structs import replace

from deadreckon import fault_points
from deadreckon.concurrency.backoff import Backoff
from deadreckon.config import notify
from deadreckon.errors import DeadreckonError
from deadreckon.projections.views import notifications
from deadreckon.projections.views.inbox import Item
from deadreckon.runtime.context import Context
from deadreckon.schemas.notifications import Notification
from deadreckon.schemas.wording import counted, duration
from deadreckon.schemas.work import Finding
from deadreckon.services.control.notify import targets
from deadreckon.services.control.notify.open_items import OpenItems
from deadreckon.services.control.notify.receipts import Beginning, Outage, Receipt, Receipts

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30.0
_LONGEST_RETRY_AFTER_SECONDS = 600.0
# A control that holds the lock for longer than this is frozen, and a second delivery is better than none.
_LOCK_SECONDS = 4 * targets.TRY_SECONDS
_SWEEP_SECONDS = 3600.0
# A URL that comes back after this long begins anew, with one notification for all that it missed.
_DISUSE_SECONDS = 7 * 86_400
_BEGINNING, _OUTAGE = "beginning", "outage"


class Delivery(NamedTuple):
    due: float
    id: str
    reminder: int = 0


class Outbox:
    def __init__(self, context: Context, items: OpenItems, url: str, since: float) -> None:
        """`since` is when the URL was set. It counts only if the URL is new."""
        self._context, self._items, self._url, self._since = context, items, url, since
        self._now, self._label = context.machine.now, notify.label(url)
        self.reminders: tuple[float, ...] = ()
        self.scope = anyio.CancelScope()
        self._receipts = Receipts(context.home, url)
        self._sent: dict[str, Receipt] = {}
        """As far as we know. Another control may have sent more."""
        self._beginning: Beginning | None = None
        self._failed_at: dict[str, float] = {}
        self._backoff, self._retry_at, self._sweep_at = Backoff(1.0, _LONGEST_PAUSE_SECONDS), 0.0, 0.0
        self._trouble: str | None = None

    @property
    def owes(self) -> bool:
        """Now or later."""
        return self._beginning is None or any(True for _ in self._deliveries())

    def _backlog(self) -> tuple[str, list[Item]]:
        assert self._beginning is not None
        items = [each.item for its_id, each in self._items.by_id.items() if its_id in self._beginning.backlog]
        return notifications.id_of("backlog", self._beginning.at), items

    def _deliveries(self) -> Iterator[Delivery]:
        if self._beginning is None:
            return
        backlog_id, backlog = self._backlog()
        if backlog and backlog_id not in self._sent:
            yield Delivery(0.0, backlog_id)
        for its_id in self._items.by_id.keys() - self._beginning.backlog:
            each, receipt = self._items.by_id[its_id], self._sent.get(its_id)
            if receipt is None:
                yield Delivery(each.due, its_id)
            elif receipt.reminders < len(self.reminders) and each.item.kind != "failure":  # that asks nothing
                passed = sum(receipt.at + after <= self._now() for after in self.reminders)
                number = max(passed, receipt.reminders + 1)  # after a long sleep, only the last
                yield Delivery(receipt.at + self.reminders[number - 1], its_id, number)

    def _next(self) -> Delivery | None:
        """What has failed goes last, and in turn, so that one which the receiver refuses holds up no other."""
        now, failed = self._now(), self._failed_at
        is_paused = anyio.current_time() < self._retry_at
        due = (each for each in self._deliveries() if each.due <= now and not (is_paused and each.id in failed))
        return min(due, key=lambda each: (failed.get(each.id, -math.inf), each), default=None)

    async def run(self) -> None:
        with self.scope:
            while True:
                try:
                    if anyio.current_time() >= self._sweep_at:
                        await self._take_stock()
                    await (self._deliver(due) if (due := self._next()) else anyio.sleep(POLL_SECONDS))
                    self._trouble = None
                except Exception as error:  # such as a full disk. Control must go on.
                    if self._trouble != str(error):
                        unexpected = None if isinstance(error, DeadreckonError | OSError) else error
                        logger.warning("cannot notify %s: %s", self._label, error, exc_info=unexpected)
                    self._trouble = str(error)
                    await self._backoff.sleep()

    @asynccontextmanager
    async def _as_only_sender(self) -> AsyncIterator[None]:
        with self._receipts.lock() as lock:
            with anyio.move_on_after(_LOCK_SECONDS):
                while not lock.acquire():
                    await anyio.sleep(0.1)
            yield

    async def _take_stock(self) -> None:
        receipts, now, in_thread = self._receipts, self._now(), self._context.machine.in_thread
        async with self._as_only_sender():
            beginning = self._beginning or receipts.read(_BEGINNING, Beginning)
            if beginning is None or self._since - beginning.used_at > _DISUSE_SECONDS:
                older = (its_id for its_id, each in self._items.by_id.items() if each.asked_at < self._since)
                beginning = Beginning(now, frozenset(each for each in older if not receipts.read(each, Receipt)), now)
            await in_thread(partial(receipts.write, _BEGINNING, replace(beginning, used_at=now)))
        kept = {*self._items.by_id, notifications.id_of("backlog", beginning.at)}
        await in_thread(partial(receipts.sweep, kept, now))
        found = await in_thread(lambda: {its_id: receipts.read(its_id, Receipt) for its_id in kept})
        self._sent = {its_id: found_one for its_id in kept if (found_one := found[its_id] or self._sent.get(its_id))}
        self._failed_at = {its_id: at for its_id, at in self._failed_at.items() if its_id in kept}
        self._beginning, self._sweep_at = beginning, anyio.current_time() + _SWEEP_SECONDS

    async def _notification(self, delivery: Delivery) -> Notification | None:
        assert self._beginning is not None
        backlog_id, backlog = self._backlog()
        if delivery.id == backlog_id:
            return notifications.backlog(self._masked(backlog), backlog_id, self._beginning.at) if backlog else None
        if (each := await self._items.confirm(delivery.id)) is None:
            return None
        return notifications.about(self._masked([each.item])[0], delivery.id, each.asked_at, delivery.reminder)

    def _masked(self, items: list[Item]) -> list[Item]:
        """The writers have masked what they knew of. We may know of more."""
        mask = self._context.log.mask
        fields = "text", "args", "evidence", "commands", "hint"
        return [replace(item, **{name: mask.value(getattr(item, name)) for name in fields}) for item in items]

    async def _deliver(self, delivery: Delivery) -> None:
        context, receipts = self._context, self._receipts
        async with self._as_only_sender():
            earlier = receipts.read(delivery.id, Receipt) or self._sent.get(delivery.id)
            if earlier is not None and earlier.reminders >= delivery.reminder:
                self._sent[delivery.id] = earlier
                return
            if (notification := await self._notification(delivery)) is None:
                return
            # A receiver that drops what it has seen must not drop a reminder.
            delivery_id = f"{delivery.id}_r{delivery.reminder}" if delivery.reminder else delivery.id
            with fault_points.around("notification"):
                failure = await targets.send(context.home, context.machine, self._url, delivery_id, notification)
            if failure is None:
                receipt = self._sent[delivery.id] = Receipt(earlier.at if earlier else self._now(), delivery.reminder)
                self._failed_at.pop(delivery.id, None)
                self._backoff.reset()
                await context.machine.in_thread(partial(receipts.write, delivery.id, receipt))
                receipts.remove(_OUTAGE)
                return
        await self._note_failure(delivery, failure)

    async def _note_failure(self, delivery: Delivery, failure: targets.Failure) -> None:
        self._failed_at[delivery.id] = anyio.current_time()
        self._retry_at = anyio.current_time() + self._backoff.take()
        outage = self._receipts.read(_OUTAGE, Outage)
        if outage is None or outage.reason != failure.reason:
            logger.warning("cannot notify %s, and will try again: %s", self._label, failure.reason)
            outage = Outage(outage.since if outage else self._now(), failure.reason)
            await self._context.machine.in_thread(partial(self._receipts.write, _OUTAGE, outage))
        await anyio.sleep(min(max(POLL_SECONDS, failure.retry_after), _LONGEST_RETRY_AFTER_SECONDS))

    def finding(self) -> Finding:
        now = self._now()
        late, outage = sum(each.due <= now for each in self._deliveries()), self._receipts.read(_OUTAGE, Outage)
        if self._trouble is not None:
            return Finding("notifications", "broken", f"{self._label}: {self._trouble}")
        if outage is None:
            return Finding("notifications", "ok", f"{self._label}: no delivery has failed")
        facts = f"{self._label}: {outage.reason.rstrip('.')}. It began to fail {duration(now - outage.since)} ago"
        if late or self._beginning is None:
            return Finding("notifications", "broken", f"{facts}. Still to send: {counted(late, 'notification')}.")
        return Finding("notifications", "not enforced", f"{facts}, and there is nothing to try it with now.")
