"""Answers commands and requests for access, and keeps the janitor."""

from collections import Counter
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property, partial

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.errors import Denied, Overloaded, Refused, Unavailable, UsageError
from deadreckon.host.locks import Lock
from deadreckon.projections import status
from deadreckon.runtime import rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.ports import Message, Stream
from deadreckon.runtime.roster import Roster
from deadreckon.runtime.service import Endpoint, Metric, Service
from deadreckon.schemas import limits, subjects, work
from deadreckon.schemas.commands import COMMANDS, Acquire, Command, Leased, Reply, Submit
from deadreckon.services.control import attesting, decisions, erasure, forks, issuing, janitor, probing, server_checks
from deadreckon.services.control.admission import Admission, Caller
from deadreckon.services.control.door import Door
from deadreckon.services.control.keys import Keys
from deadreckon.services.control.outside import Exchange
from deadreckon.services.control.tokens import Tokens
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Store

_DEADLINE_SECONDS = 8.0
_REFUSALS = ("unauthenticated", "forbidden", "denied", "overloaded")


def _parse(message: Message) -> Command:
    name = subjects.last_token(message.subject)
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}. There are: {', '.join(COMMANDS)}.")
    if len(message.data) > limits.MESSAGE_BYTES:
        raise UsageError(f"a command may hold {limits.MESSAGE_BYTES} bytes. Put long text in a file in the workspace.")
    try:
        return msgspec.json.decode(message.data, type=COMMANDS[name])
    except RecursionError:
        raise UsageError(f"the {name} command is nested past the limit of {limits.NESTING_LEVELS} levels") from None
    except (msgspec.DecodeError, UnicodeError) as error:
        raise UsageError(f"the {name} command is not valid: {error}") from error


class Control(Service):
    def __init__(self, context: Context, janitors_stream: Stream | None = None) -> None:
        self._context, self._janitors_stream = context, janitors_stream or context.log.stream
        self._keys, self._tokens = Keys(context.home), Tokens(context.home.keys)
        self._admission, self._door = Admission(context, self._tokens), Door(context, self._tokens)
        self._location, role = context.store_location, context.settings.store_role
        self._issuer = issuing.Issuer(self._location, role) if role and locations.is_s3(self._location) else None
        self._cleaning = anyio.Lock()
        self._presence = work.Presence(context.worker, "control", keys=self._keys.folder_id())
        self._roster = Roster(context.bus, lambda: self._presence)
        self._refusals = Counter(dict.fromkeys(_REFUSALS, 0))
        self._commands = Endpoint("commands", subjects.command(subjects.EVERY), "control")
        shared = [subjects.SHARED]
        self._servers = [
            context.server("control", shared, work.ControlRequest, self._serve_person),
            *(context.server(r, shared, work.GrantAccess, partial(self._serve_worker, r)) for r in subjects.GRANTS),
        ]

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        async with self._roster.attending(), task_group() as group:
            if any(other.keys != self._presence.keys for other in self._roster.members("control")):
                raise Refused(
                    f"another control on this server has other keys than {context.home.keys}. "
                    "Give them all the same folder."
                )
            for server in self._servers:
                await group.start(server.serve)
            await group.start(self._door.keep)
            group.start_soon(janitor.keep_schedule, context, self._clean)
            async with context.bus.subscribe(self._commands.subject, self._commands.queue) as messages:
                task_status.started()
                async for message in messages:
                    group.start_soon(self._respond, message)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._commands, *(server.endpoint for server in self._servers)]

    async def measure(self) -> list[Metric]:
        refusals = {**self._refusals, "connection": self._door.turned_away}
        return [Metric("refusals", "counter", "Requests and connections that control turned away", refusals, "cause")]

    def _count(self, error: Exception) -> None:
        if (code := getattr(error, "code", None)) in _REFUSALS:
            self._refusals[code] += 1

    @cached_property
    def _store(self) -> Store:
        """With control's own credentials, which alone may delete."""
        return self._context.open_store(self._location, None)

    def _check_store(self, named: str | None) -> None:
        if named not in (None, self._location):
            raise Refused(
                f"this command names the store {named}, but control runs with {self._location}. "
                "Give all that share a home or a server the same DEADRECKON_STORE."
            )

    async def _serve_worker(self, role: str, request: work.GrantAccess, _: Message) -> work.Access:
        self._check_store(request.store)
        async with self._context.log.open(request.task) as task:
            state = task.state
            if request.role != role:
                why = f"this subject grants the role {role} alone"
            elif state.has_access(request.epoch if role == "snapshots" else state.epoch):
                return await self._access(request)
            elif state.withdrawal is not None:
                why = "its access was withdrawn by stop --all"
            else:
                why = f"only the lease holder may write {role}, and lease {request.epoch or state.epoch} is over"
        self._refusals["denied"] += 1
        raise Denied(f"{request.task}: {why}")

    async def _access(self, request: work.GrantAccess) -> work.Access:
        def access() -> work.Access:
            credentials = self._issuer.issue(request.task, request.role) if self._issuer else None
            return work.Access(self._keys.get(request.task), self._location, credentials)

        return await self._context.machine.in_thread(access)

    async def _serve_person(self, request: work.ControlRequest, message: Message) -> object:
        try:
            caller = self._admission.admit(request, message)
            if isinstance(request, work.GrantAccess):
                return await self._grant_reading(caller, request)
            if isinstance(request, work.Fork):
                await self._fork(caller, request)
                return None
            caller.require(request)
        except Exception as error:
            self._count(error)
            raise
        self._check_store(getattr(request, "store", None))
        return await self._administer(caller.actor, request)

    async def _grant_reading(self, caller: Caller, request: work.GrantAccess) -> work.Access:
        async with self._context.log.open(request.task) as task:
            caller.require(request, task.state.owner)
        if request.role != "read":
            raise Denied(f"only a worker may have the role {request.role}")
        self._check_store(request.store)
        return await self._access(request)

    async def _fork(self, caller: Caller, request: work.Fork) -> None:
        log = self._context.log
        async with log.open(request.task) as parent:
            caller.require(request, parent.state.owner)
        self._check_store(request.store)

        def repository(task: str) -> Repository:
            if task == request.new:
                self._keys.create(task)
            return self._repository(task)

        async with (
            self._as_only_janitor(),
            log.open(request.task) as parent,
            log.open(request.new, must_exist=False) as child,
        ):
            await forks.fork(self._context, parent.state, child, request, caller.actor, repository)

    def _repository(self, task: str) -> Repository:
        return Repository(self._store, task, self._keys.get(task))

    async def _administer(self, actor: str, request: work.ControlRequest) -> object:
        context, machine, tokens = self._context, self._context.machine, self._tokens
        match request:
            case work.Query():
                query = work.Query(request.sql, request.task, request.parquet)  # without the token
                return await context.calls.call("projector", subjects.SHARED, query, work.Rows)
            case work.Attest():
                return await attesting.attest(context, request.task, actor, partial(self._read_value, request.task))
            case work.ShowAuditKey():
                return attesting.public_key(await machine.in_thread(partial(attesting.signing_key, context.home)))
            case work.Reproject():
                return await context.calls.call("projector", subjects.SHARED, work.Reproject(), work.Reprojected)
            case work.RotateKey():
                return await machine.in_thread(self._keys.rotate)
            case work.Probe():
                store = await machine.in_thread(lambda: probing.probe(self._store, self._location, self._issuer))
                return [*await server_checks.check(context), *store]
            case work.Clean():
                return await self._clean(request)
            case work.Erase():
                async with self._as_only_janitor(), context.log.open(request.task) as task:
                    means = self._janitors_stream, await machine.in_thread(lambda: self._store), self._keys
                    return await erasure.erase(context, task, request, actor, *means)
            case work.CreateToken():
                return tokens.create(request.holder, request.roles, request.expires_in, actor, machine.now())
            case work.RevokeTokens():
                revoked = tokens.revoke(request.id_or_holder, actor, machine.now())
                await self._door.cut_off_lapsed()
                return revoked
            case work.ListTokens():
                return tokens.all()
        raise AssertionError(request)

    def _read_value(self, task: str, blob_id: str) -> bytes:
        return Repository(self._store, task, self._keys.get(task)).get_blob(blob_id)

    @asynccontextmanager
    async def _as_only_janitor(self) -> AsyncIterator[None]:
        async with self._cleaning:
            with Lock(self._context.home.keys / ".janitor") as among_controls:
                while not among_controls.acquire():
                    await anyio.sleep(0.1)
                yield

    async def _clean(self, request: work.Clean) -> work.Cleaned:
        context = self._context
        async with self._as_only_janitor(), context.log.open(request.task) as task:
            if task.state.erasure is not None:
                first = await context.log.patiently(lambda: context.log.stream.read(request.task, 0, 1))
                unfinished = bool(first) and first[0].data != task.state.erasure.data
                again = f"its erasure was cut off. Finish it: deadreckon erase {request.task}"
                return work.Cleaned(request.task, damage=(again,) if unfinished else ())
            repository = await context.machine.in_thread(partial(self._repository, request.task))
            return await janitor.Cleanup(context, task, repository, request).run()

    async def _respond(self, message: Message) -> None:
        started = anyio.current_time()
        try:
            command = _parse(message)
            caller = self._admission.admit(command, message)
            with anyio.move_on_after(_DEADLINE_SECONDS) as deadline:
                reply = await self._execute(caller, command)
            if deadline.cancelled_caught:
                trouble = self._context.log.trouble
                raise trouble.error if trouble else Unavailable("the log is slow to answer. Send the command again.")
        except Exception as error:
            self._count(error)
            reply = Reply(ok=False, error=rpc.problem(error))
        self._commands.count(started, reply.error.code if reply.error else None)
        await rpc.answer(self._context.bus, message, msgspec.json.encode(reply))

    def _check_backlog(self, pool: str | None) -> None:
        limit, workers = self._context.settings.queue_limit, self._roster.members("executor", pool) if pool else []
        if min((worker.queued for worker in workers), default=0) >= limit:
            raise Overloaded(
                f"the pool {pool} is at its limit of {limit} tasks that wait for a worker. "
                "Submit again later, add workers, or raise queue_limit."
            )

    async def _execute(self, caller: Caller, command: Command) -> Reply:
        context = self._context
        async with context.log.open(command.task, must_exist=not isinstance(command, Submit)) as task:
            caller.require(command, task.state.owner)
            if isinstance(command, Acquire | Leased):
                return await Exchange(context, task, caller, partial(self._repository, command.task)).answer(command)
            if isinstance(command, Submit) and not task.state.exists:
                self._check_backlog(command.setup.pool)
                await context.machine.in_thread(partial(self._keys.create, command.task))
            credential_seconds = issuing.LIFETIME_SECONDS if self._issuer else None
            event = await task.append(
                caller.actor,
                lambda state: decisions.decide(
                    state, command, caller.actor, context.machine.now(), context.new_key(), credential_seconds
                ),
                command.request_id,
            )
            standing = status.standing(task.state, context.machine.now())
            return Reply(ok=True, n=task.state.n, changed=event is not None, status=standing.status)
