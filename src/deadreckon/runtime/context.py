"""All that a service is given."""

import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import msgspec

from deadreckon.bus import rpc
from deadreckon.bus.ports import Bus, Machine, Message
from deadreckon.config.settings import Settings
from deadreckon.host.home import Home
from deadreckon.log.stream_view import Log
from deadreckon.runtime.access import Grants, OpenStore
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.signals import Live
from deadreckon.schemas.values import Payload
from deadreckon.schemas.work import Role
from deadreckon.storage import locations, payloads
from deadreckon.storage.repository import Repository

T = TypeVar("T")


@dataclass
class Context:
    settings: Settings
    home: Home
    worker: str
    bus: Bus
    log: Log
    open_store: OpenStore
    machine: Machine

    @property
    def calls(self) -> rpc.RpcClient:
        return rpc.RpcClient(self.bus, self.machine, self.settings.lease_seconds)

    def server(
        self, service: str, shared: Sequence[str], requests: Any, handle: Callable[[Any, Message], Awaitable[object]]
    ) -> rpc.Server:
        return rpc.Server(self.bus, self.worker, service, shared, requests, handle)

    def ailment(self) -> str | None:
        """Why this process cannot do its work just now."""
        if not self.bus.connected:
            return "the connection to NATS is down"
        return str(self.log.trouble.error) if self.log.trouble else None

    def new_key(self) -> str:
        return str(uuid.UUID(bytes=self.machine.random_bytes(16), version=4))

    async def show_live(self, task: str, live: Live) -> None:
        await self.bus.publish(subjects.live(task), msgspec.json.encode(live))

    @property
    def store_location(self) -> str:
        return locations.normalized(self.settings.store, self.home.path)

    @property
    def named_store(self) -> str | None:
        """The store that this process was told to use. If none, it uses control's."""
        return self.store_location if self.settings.store else None

    @cached_property
    def grants(self) -> Grants:
        return Grants(self.calls, self.machine, self.open_store, self.settings)

    async def with_repository(self, task: str, role: Role, function: Callable[[Repository], T]) -> T:
        async with self.grants.repository(task, role) as repository:
            return await self.machine.in_thread(partial(function, repository))

    def inline(self, value: Any, limit: int = limits.INLINE_BYTES) -> Payload | None:
        """The payload, if it fits in an event."""
        return payloads.inline(self.log.mask.value(value), limit)

    async def pack(self, task: str, value: Any, limit: int = limits.INLINE_BYTES) -> Payload:
        """`value` is JSON or bytes. Whatever the payload refers to is durable when this returns."""
        if (payload := self.inline(value, limit)) is not None:
            return payload
        value = self.log.mask.value(value)
        return await self.with_repository(task, "values", lambda repository: payloads.spill(repository, value, limit))

    def excerpt(self, value: Any, limit: int = limits.INLINE_BYTES) -> Payload:
        """What `pack` can do with no store."""
        return payloads.bounded(self.log.mask.value(value), limit)

    async def unpack(self, task: str, payload: Payload, role: Role = "values") -> Any:
        if (blob := payload.blob) is None:
            return payload.copied()
        return await self.with_repository(task, role, lambda repository: payloads.whole(repository, blob))

    async def unpack_bytes(self, task: str, payload: Payload, role: Role = "values") -> bytes:
        if (blob := payload.blob) is None:
            return payload.text.encode()
        return await self.with_repository(task, role, lambda repository: repository.get_blob(blob.id))
