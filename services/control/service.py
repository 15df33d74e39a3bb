"""Answers commands and requests for keys."""

from functools import partial

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.errors import Unavailable, UsageError
from deadreckon.projections import status
from deadreckon.runtime import rpc
from deadreckon.runtime.context import Context
from deadreckon.runtime.groups import task_group
from deadreckon.runtime.ports import Message
from deadreckon.schemas import limits, subjects
from deadreckon.schemas.commands import COMMANDS, Command, Reply, Submit
from deadreckon.schemas.work import Access, GrantAccess
from deadreckon.services.control import decisions
from deadreckon.services.control.keys import Keys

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

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        context = self._context
        async with (
            context.bus.subscribe(subjects.command(subjects.EVERY), "control") as messages,
            task_group() as group,
        ):
            server = rpc.Server(context.bus, context.worker, GrantAccess, self._grant)
            await group.start(server.serve, "control", [subjects.SHARED])
            task_status.started()
            async for message in messages:
                group.start_soon(self._respond, message)

    async def _grant(self, request: GrantAccess) -> Access:
        return Access(self._keys.get(request.task))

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
