"""All that a service is given."""

import uuid
from collections import OrderedDict
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import msgspec

from deadreckon.host.home import Home
from deadreckon.runtime import rpc
from deadreckon.runtime.log import Log
from deadreckon.runtime.ports import Bus, Machine
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.signals import Live
from deadreckon.schemas.values import Payload
from deadreckon.schemas.work import Access, GrantAccess
from deadreckon.settings import Settings
from deadreckon.storage import payloads
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Store

_KEYS_KEPT = 1024


@dataclass
class Context:
    settings: Settings
    home: Home
    worker: str
    bus: Bus
    log: Log
    store: Store
    machine: Machine
    _keys: OrderedDict[str, bytes] = field(default_factory=OrderedDict)

    @property
    def calls(self) -> rpc.Caller:
        return rpc.Caller(self.bus, self.machine, self.settings.lease_seconds)

    def new_key(self) -> str:
        return str(uuid.UUID(bytes=self.machine.random_bytes(16), version=4))

    async def show_live(self, task: str, live: Live) -> None:
        await self.bus.publish(subjects.live(task), msgspec.json.encode(live))

    async def repository(self, task: str) -> Repository:
        if task not in self._keys:
            self._keys[task] = (await self.calls.call("control", subjects.SHARED, GrantAccess(task), Access)).key
            if len(self._keys) > _KEYS_KEPT:
                self._keys.popitem(last=False)
        return Repository(self.store, task, self._keys[task])

    async def pack(self, task: str, value: Any, limit: int = limits.INLINE_BYTES) -> Payload:
        """`value` is JSON or bytes. Whatever the payload refers to is durable when this returns."""
        if (payload := payloads.inline(value, limit)) is not None:
            return payload
        return await self.machine.in_thread(partial(payloads.spill, await self.repository(task), value, limit))

    async def unpack(self, task: str, payload: Payload) -> Any:
        if payload.blob is None:
            return payload.value
        return await self.machine.in_thread(partial(payloads.whole, await self.repository(task), payload.blob))
