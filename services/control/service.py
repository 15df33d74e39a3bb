"""Answers commands and requests for access, and keeps the janitor."""

from functools import cached_property, partial

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.errors import Denied, Refused, Unavailable, UsageError
from deadreckon.projections import status
from deadreckon.runtime import rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.ports import Message
from deadreckon.schemas import limits, subjects, work
from deadreckon.schemas.commands import COMMANDS, Command, Reply, Submit
from deadreckon.services.control import decisions, janitor, probing
from deadreckon.services.control.issuing import Issuer
from deadreckon.services.control.keys import Keys
from deadreckon.storage import locations
from deadreckon.storage.repository import Repository
from deadreckon.storage.store import Store

_DEADLINE_SECONDS = 8.0


def _parse(message: Message) -> Command:
    name = subjects.last_token(message.subject)
    if name not in COMMANDS:
        raise UsageError(f"there is no command {name!r}. There are: {', '.join(COMMANDS)}.")
    if len(message.data) > limits.MESSAGE_BYTES:
        raise UsageError(f"a command may hold {limits.MESSAGE_BYTES} bytes. Put long text in a file in the workspace.")
    try:
        return msgspec.json.decode(message.data, type=COMMANDS[name])
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise UsageError(f"the {name} command is not valid: {error}") from error


class Control:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._keys = Keys(context.home)
        self._location, role = context.store_location, context.settings.store_role
        self._issuer = Issuer(self._location, role) if role and locations.is_s3(self._location) else None
        self._cleaning = anyio.Lock()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        async with (
            context.bus.subscribe(subjects.command(subjects.EVERY), "control") as messages,
            task_group() as group,
        ):
            server = rpc.Server(context.bus, context.worker, work.ControlRequest, self._serve)
            await group.start(server.serve, "control", [subjects.SHARED])
            group.start_soon(janitor.keep_schedule, context, self._clean)
            task_status.started()
            async for message in messages:
                group.start_soon(self._respond, message)

    @cached_property
    def _store(self) -> Store:
        """With control's own credentials, which alone may delete."""
        return self._context.open_store(self._location, None)

    async def _serve(self, request: work.ControlRequest) -> object:
        machine = self._context.machine
        if isinstance(request, work.RotateKey):
            return await machine.in_thread(self._keys.rotate)
        if request.store not in (None, self._location):
            raise Refused(
                f"this command names the store {request.store}, but control runs with {self._location}. "
                "Give all that share a home or a server the same DEADRECKON_STORE."
            )
        if isinstance(request, work.Probe):
            return await machine.in_thread(lambda: probing.probe(self._store, self._location, self._issuer))
        return await (self._clean(request) if isinstance(request, work.Clean) else self._grant(request))

    async def _grant(self, request: work.GrantAccess) -> work.Access:
        if request.role == "snapshots":
            async with self._context.log.open(request.task) as task:
                if not task.state.holds(request.epoch):
                    raise Denied(
                        f"{request.task}: only the lease holder may write snapshots, and lease {request.epoch} is over"
                    )

        def access() -> work.Access:
            credentials = self._issuer.issue(request.task, request.role) if self._issuer else None
            return work.Access(self._keys.get(request.task), self._location, credentials)

        return await self._context.machine.in_thread(access)

    async def _clean(self, request: work.Clean) -> work.Cleaned:
        context = self._context
        async with self._cleaning, context.log.open(request.task) as task:
            repository = await context.machine.in_thread(
                lambda: Repository(self._store, request.task, self._keys.get(request.task))
            )
            return await janitor.Cleanup(context, task, repository, request).run()

    async def _respond(self, message: Message) -> None:
        try:
            with anyio.move_on_after(_DEADLINE_SECONDS) as deadline:
                reply = await self._execute(_parse(message))
            if deadline.cancelled_caught:
                trouble = self._context.log.trouble
                raise trouble.error if trouble else Unavailable("the log is slow to answer. Send the command again.")
        except Exception as error:
            reply = Reply(ok=False, error=rpc.problem(error))
        await rpc.answer(self._context.bus, message, msgspec.json.encode(reply))

    async def _execute(self, command: Command) -> Reply:
        context = self._context
        async with context.log.open(command.task, must_exist=not isinstance(command, Submit)) as task:
            if not task.state.exists:
                await context.machine.in_thread(partial(self._keys.create, command.task))
            event = await task.append(
                command.actor,
                lambda state: decisions.decide(state, command, context.machine.now(), context.new_key()),
                command.request_id,
            )
            standing = status.standing(task.state, context.machine.now())
            return Reply(ok=True, n=task.state.n, changed=event is not None, status=standing.status)
