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
from deadreckon.services.control.store.pruning import Pruner
from deadreckon.storage.repository import is_shared


class Administration:
    def __init__(
        self, context: Context, store: StoreAccess, tokens: Tokens, connections: ConnectionAuth, janitors_stream: Stream
    ) -> None:
        self._context, self._store, self._tokens, self._connections = context, store, tokens, connections
        self._janitors_stream, self._cleaning = janitors_stream, anyio.Lock()
        self.pruner = Pruner(context, janitors_stream, store, self.as_only_janitor)

    async def serve(self, caller: Sender, request: work.ControlRequest) -> object:
        if isinstance(request, work.Identify):
            return caller.actor, caller.roles
        owner = None
        if isinstance(request, work.GrantAccess | work.Fork):
            async with self._context.log.open(request.task) as task:
                owner = task.state.owner
        caller.require(request, owner)
        if isinstance(request, work.GrantAccess) and request.role != "read":
            raise Denied(f"only a worker may have the role {request.role}")
        self._store.check_store(getattr(request, "store", None))
        if isinstance(request, work.Fork):
            await self._fork(caller, request)
            return None
        return await self._administer(caller.actor, request)

    async def _fork(self, caller: Sender, request: work.Fork) -> None:
        log = self._context.log

        async with (
            self.as_only_janitor(),
            log.open(request.task) as parent,
            log.open(request.new, must_exist=False) as child,
        ):
            caller.require_free_or_own(child.state)
            await forks.fork(self._context, parent.state, child, request, caller.actor, self._store)

    async def _administer(self, actor: str, request: work.ControlRequest) -> object:
        context, machine, tokens, access = self._context, self._context.machine, self._tokens, self._store
        match request:
            case work.GrantAccess():
                async with context.log.open(request.task, fresh=False) as task:
                    return await access.access(request, task.state)
            case work.Query():
                query = work.Query(request.sql, request.task, request.parquet)  # without the token
                return await context.calls.call("projector", subjects.SHARED, query, work.Rows)
            case work.Attest():
                return await audit_signing.attest(context, request, actor, access.repository)
            case work.ShowAuditKey():
                key = await machine.in_thread(partial(audit_signing.signing_key, context.home))
                return audit_signing.public_key(key)
            case work.Reproject():
                return await context.calls.call("projector", subjects.SHARED, work.Reproject(), work.Reprojected)
            case work.RotateKey():
                return await machine.in_thread(access.keys.rotate)
            case work.Probe():
                findings = await machine.in_thread(lambda: checks.probe(access.store, access.location, access.issuer))
                return [*await server_checks.check(context), *findings]
            case work.Clean():
                return await self.clean(request)
            case work.Erase():
                return await erasure.erase(context, request, actor, self._janitors_stream, access, self.as_only_janitor)
            case work.Prune():
                return await self.pruner.prune(actor, request)
            case work.CreateToken():
                return tokens.create(request.holder, request.roles, request.expires_in, actor, machine.now())
            case work.RevokeTokens():
                revoked = tokens.revoke(request.id_or_holder, actor, machine.now())
                await self._connections.cut_off_lapsed()
                return revoked
            case work.ListTokens():
                return tokens.all()
        raise AssertionError(request)

    @asynccontextmanager
    async def as_only_janitor(self) -> AsyncIterator[None]:
        async with self._cleaning:
            with Lock(self._context.home.keys / ".janitor") as among_controls:
                while not among_controls.acquire():
                    await anyio.sleep(0.1)
                yield

    async def clean(self, request: work.Clean) -> work.Cleaned:
        context = self._context
        async with self.as_only_janitor(), context.log.open(request.task) as task:
            if task.state.life.erasure is not None:
                first = await context.log.until_answered(lambda: context.log.stream.read(request.task, 0, 1))
                unfinished = bool(first) and first[0].data != task.state.life.erasure.data
                again = f"its erasure was cut off. Finish it: deadreckon erase {request.task}"
                return work.Cleaned(request.task, damage=(again,) if unfinished else ())
            repository = await context.machine.in_thread(partial(self._store.repository, request.task))
            cleaned = await janitor.Cleanup(context, task, repository, request).run()
            if any(map(is_shared, task.state.files.retired)):
                await context.machine.in_thread(partial(self._store.bases.hand_on_no_more, repository.shared))
            return cleaned
