"""A process's access to tasks' repositories, as control grants it."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import anyio

from deadreckon.bus.ports import Machine
from deadreckon.bus.rpc import RpcClient
from deadreckon.concurrency.groups import background_tasks
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError
from deadreckon.schemas import subjects
from deadreckon.schemas.work import Access, Credentials, GrantAccess, Role, Shared
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Confined, Store

OpenStore = Callable[[str, Credentials | None], Store]

_GRANTS_KEPT = 256
_CHECK_SECONDS = 30.0


@dataclass
class _Grant:
    key: bytes
    shared: Shared | None
    store: Confined
    renew_at: float


class Grants:
    def __init__(self, calls: RpcClient, machine: Machine, open_store: OpenStore, settings: Settings) -> None:
        self._calls, self._machine, self._open_store, self._token = calls, machine, open_store, settings.token
        self._expected = locations.normalized(settings.store, settings.home) if settings.store else None
        self._grants: OrderedDict[tuple[str, Role, int], _Grant] = OrderedDict()
        self._own_stores: dict[str, Store] = {}

    async def _store(self, access: Access) -> Store:
        if access.credentials is None and access.store in self._own_stores:
            return self._own_stores[access.store]
        store = await self._machine.in_thread(partial(self._open_store, access.store, access.credentials))
        return store if access.credentials else self._own_stores.setdefault(access.store, store)

    async def _renewed(self, asked: tuple[str, Role, int], grant: _Grant | None) -> _Grant:
        if grant is not None and self._machine.now() < grant.renew_at:
            return grant
        # Each role of a worker's has a subject of its own, so that the NATS server decides who may ask for it.
        role = asked[1]
        request = GrantAccess(*asked, self._expected, token=self._token if role == "read" else None)
        access = await self._calls.call("control" if role == "read" else role, subjects.SHARED, request, Access)
        renew_at = self._machine.now() + (access.credentials.seconds / 2 if access.credentials else float("inf"))
        store = await self._store(access)
        if grant is None:
            rights = locations.rights(*asked[:2], access.shared, access.fills_base)
            return _Grant(access.key, access.shared, Confined(store, *rights), renew_at)
        grant.store.inner, grant.renew_at = store, renew_at  # work in progress goes on with the new credentials
        return grant

    @asynccontextmanager
    async def repository(self, task: str, role: Role, epoch: int = 0) -> AsyncIterator[Repository]:
        """Its credentials are renewed for as long as the block lasts."""
        asked = task, role, epoch
        grant = self._grants[asked] = await self._renewed(asked, self._grants.get(asked))
        self._grants.move_to_end(asked)
        if len(self._grants) > _GRANTS_KEPT:
            self._grants.popitem(last=False)

        async def renew() -> None:
            while True:
                await anyio.sleep(_CHECK_SECONDS)
                with suppress(DeadreckonError):  # half of their life is left in which to try again
                    await self._renewed(asked, grant)

        async with background_tasks() as group:
            group.start_soon(renew)
            yield Repository(grant.store, task, grant.key, grant.shared)
