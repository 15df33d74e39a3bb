"""A person's requests that are more than one event: forks, clean-up, erasure, audits, keys and tokens."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio

from deadreckon.bus.ports import Stream
from deadreckon.errors import Denied
from deadreckon.host.locks import Lock
from deadreckon.runtime.context import Context
from deadreckon.schemas import subjects, work
from deadreckon.services.control import audit_signing, forks, server_checks
from deadreckon.services.control.auth.admission import Sender
from deadreckon.services.control.auth.connections import ConnectionAuth
from deadreckon.services.control.auth.tokens import Tokens
from deadreckon.services.control.store import checks, erasure, janitor
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.storage.repository import Repository


class Administration:
    def __init__(
        self, context: Context, store: StoreAccess, tokens: Tokens, connections: ConnectionAuth, janitors_stream: Stream
    ) -> None:
        self._context, self._store, self._tokens, self._connections = context, store, tokens, connections
        self._janitors_stream, self._cleaning = janitors_stream, anyio.Lock()

    async def serve(self, caller: Sender, request: work.ControlRequest) -> object:
        if isinstance(request, work.GrantAccess):
            return await self._grant_reading(caller, request)
        if isinstance(request, work.Fork):
            await self._fork(caller, request)
            return None
        caller.require(request)
        self._store.check_store(getattr(request, "store", None))
        return await self._administer(caller.actor, request)

    async def _grant_reading(self, caller: Sender, request: work.GrantAccess) -> work.Access:
        async with self._context.log.open(request.task) as task:
            caller.require(request, task.state.owner)
        if request.role != "read":
            raise Denied(f"only a worker may have the role {request.role}")
        self._store.check_store(request.store)
        return await self._store.access(request)

    async def _fork(self, caller: Sender, request: work.Fork) -> None:
        log = self._context.log
        async with log.open(request.task) as parent:
            caller.require(request, parent.state.owner)
        self._store.check_store(request.store)

        def repository(task: str) -> Repository:
            if task == request.new:
                self._store.keys.create(task)
            return self._store.repository(task)

        async with (
            self._as_only_janitor(),
            log.open(request.task) as parent,
            log.open(request.new, must_exist=False) as child,
        ):
            caller.require_free_or_own(child.state)
            await forks.fork(self._context, parent.state, child, request, caller.actor, repository)

    async def _administer(self, actor: str, request: work.ControlRequest) -> object:
        context, machine, tokens = self._context, self._context.machine, self._tokens
        match request:
            case work.Query():
                query = work.Query(request.sql, request.task, request.parquet)  # without the token
                return await context.calls.call("projector", subjects.SHARED, query, work.Rows)
            case work.Attest():
                return await audit_signing.attest(context, request.task, actor, partial(self._read_value, request.task))
            case work.ShowAuditKey():
                return audit_signing.public_key(
                    await machine.in_thread(partial(audit_signing.signing_key, context.home))
                )
            case work.Reproject():
                return await context.calls.call("projector", subjects.SHARED, work.Reproject(), work.Reprojected)
            case work.RotateKey():
                return await machine.in_thread(self._store.keys.rotate)
            case work.Probe():
                store = await machine.in_thread(
                    lambda: checks.probe(self._store.store, self._store.location, self._store.issuer)
                )
                return [*await server_checks.check(context), *store]
            case work.Clean():
                return await self.clean(request)
            case work.Erase():
                async with self._as_only_janitor(), context.log.open(request.task) as task:
                    means = (
                        self._janitors_stream,
                        await machine.in_thread(lambda: self._store.store),
                        self._store.keys,
                    )
                    return await erasure.erase(context, task, request, actor, *means)
            case work.CreateToken():
                return tokens.create(request.holder, request.roles, request.expires_in, actor, machine.now())
            case work.RevokeTokens():
                revoked = tokens.revoke(request.id_or_holder, actor, machine.now())
                await self._connections.cut_off_lapsed()
                return revoked
            case work.ListTokens():
                return tokens.all()
        raise AssertionError(request)

    def _read_value(self, task: str, blob_id: str) -> bytes:
        return self._store.repository(task).get_blob(blob_id)

    @asynccontextmanager
    async def _as_only_janitor(self) -> AsyncIterator[None]:
        async with self._cleaning:
            with Lock(self._context.home.keys / ".janitor") as among_controls:
                while not among_controls.acquire():
                    await anyio.sleep(0.1)
                yield

    async def clean(self, request: work.Clean) -> work.Cleaned:
        context = self._context
        async with self._as_only_janitor(), context.log.open(request.task) as task:
            if task.state.life.erasure is not None:
                first = await context.log.until_answered(lambda: context.log.stream.read(request.task, 0, 1))
                unfinished = bool(first) and first[0].data != task.state.life.erasure.data
                again = f"its erasure was cut off. Finish it: deadreckon erase {request.task}"
                return work.Cleaned(request.task, damage=(again,) if unfinished else ())
            repository = await context.machine.in_thread(partial(self._store.repository, request.task))
            return await janitor.Cleanup(context, task, repository, request).run()
