"""Answers commands and requests for access, and keeps the janitor and the schedules."""

from collections import Counter
from contextlib import suppress
from functools import partial

import anyio
import msgspec
from anyio.abc import TaskStatus

from deadreckon.bus import rpc
from deadreckon.bus.ports import Message, Stream
from deadreckon.bus.roster import Roster
from deadreckon.bus.service import Endpoint, Metric, Service
from deadreckon.concurrency.groups import task_group
from deadreckon.errors import DeadreckonError, Denied, Overloaded, Refused, Unavailable, UsageError
from deadreckon.log.task_log import TaskLog
from deadreckon.projections.decide import commands, last_checks, status
from deadreckon.projections.state.task import Task
from deadreckon.projections.views.listing import needs_review
from deadreckon.runtime import descendants
from deadreckon.runtime.context import Context
from deadreckon.schemas import limits, subjects, work
from deadreckon.schemas.addresses import recordable
from deadreckon.schemas.commands import (
    COMMANDS,
    Acquire,
    AnyCommand,
    Claim,
    Command,
    Leased,
    Repair,
    Reply,
    Rewind,
    ScheduleCommand,
    Send,
    Submit,
)
from deadreckon.schemas.events import Body, HoldReleased
from deadreckon.services.control.administration import Administration
from deadreckon.services.control.auth.admission import Admission, Sender
from deadreckon.services.control.auth.connections import ConnectionAuth
from deadreckon.services.control.auth.tokens import Tokens
from deadreckon.services.control.families import Families
from deadreckon.services.control.notify.notifier import Notifier, Remembered
from deadreckon.services.control.program_checks import check_program
from deadreckon.services.control.remote_workers import WorkerCommand
from deadreckon.services.control.schedules import Scheduler
from deadreckon.services.control.store import credentials, janitor
from deadreckon.services.control.store.access import StoreAccess
from deadreckon.snapshots import cloning

_DEADLINE_SECONDS = 8.0
_REVIEW_SECONDS = 2.0
_TREE_SECONDS = 4.0
_REFUSALS = ("unauthenticated", "forbidden", "denied", "overloaded")


def _parse(message: Message) -> AnyCommand:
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
    def __init__(
        self,
        context: Context,
        janitors_stream: Stream | None = None,
        remembered: Remembered | None = None,
        *,
        fires: bool = True,
    ) -> None:
        """`fires` is off in the simulator's runs that have no schedule, whose seeds count every read."""
        self._fires = fires
        self._context, self._store, tokens = context, StoreAccess(context), Tokens(context.home.keys)
        self._presence = work.Presence(context.worker, "control", keys=self._store.keys.folder_id())
        self._roster = Roster(context.bus, lambda: self._presence)
        self._admission = Admission(context, tokens)
        self._connections = ConnectionAuth(context, tokens, self._roster.is_ours)
        stream = janitors_stream or context.log.stream
        self._administration = Administration(context, self._store, tokens, self._connections, stream)
        self._families = Families(context, self._store, self._roster.is_ours, self._administration.as_only_janitor)
        self._roster.on_change = lambda other: self._families.rescan() if other.service == "control" else None
        self._scheduler = Scheduler(context, self._roster, tokens, self._store.keys)
        self._notifier = Notifier(context, self._scheduler.inbox, remembered)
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
            await group.start(self._notifier.run)
            for server in self._servers:
                await group.start(server.serve)
            await group.start(self._connections.keep)
            group.start_soon(self._families.supervisor.run)
            if self._fires:
                group.start_soon(self._scheduler.run)
            group.start_soon(
                janitor.keep_schedule, context, self._administration.clean, self._administration.pruner.follow_rule
            )
            async with context.bus.subscribe(self._commands.subject, self._commands.queue) as messages:
                task_status.started()
                async for message in messages:
                    group.start_soon(self._respond, message)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._commands, *(server.endpoint for server in self._servers)]

    async def has_more_to_do(self) -> bool:
        return await self._notifier.owes()

    async def measure(self) -> list[Metric]:
        refusals = {**self._refusals, "connection": self._connections.turned_away}
        return [Metric("refusals", "counter", "Requests and connections that control turned away", refusals, "cause")]

    def _count(self, error: Exception) -> None:
        if (code := getattr(error, "code", None)) in _REFUSALS:
            self._refusals[code] += 1

    async def _serve_worker(self, role: str, request: work.GrantAccess, _: Message) -> work.Access:
        self._store.check_store(request.store)
        async with self._context.log.open(request.task) as task:
            state = task.state
            has_lease = state.has_access(request.epoch if role == "snapshots" else state.leases.epoch)
            if request.role != role:
                why = f"this subject grants the role {role} alone"
            elif has_lease or (role == "values" and last_checks.is_under_way(state)):
                return await self._store.access(request, state)
            elif state.leases.withdrawal is not None:
                why = "its access was withdrawn by stop --all"
            else:
                why = f"only the lease holder may write {role}, and lease {request.epoch or state.leases.epoch} is over"
        self._refusals["denied"] += 1
        raise Denied(f"{request.task}: {why}")

    async def _serve_person(self, request: work.ControlRequest, message: Message) -> object:
        try:
            result = await self._administration.serve(self._admission.admit(request, message), request)
            if isinstance(request, work.Probe) and isinstance(result, list):
                result += await self._notifier.findings()
            return result
        except Exception as error:
            self._count(error)
            raise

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

    async def _keep_login(self, task: str, source: str | None) -> None:
        if source is not None and source != recordable(source):
            await self._context.machine.in_thread(lambda: cloning.keep_login(self._store.repository(task), source))

    async def _execute(self, caller: Sender, command: AnyCommand) -> Reply:
        if isinstance(command, ScheduleCommand):
            return await self._scheduler.answer(caller, command)
        assert isinstance(command, Command)
        context = self._context
        # A message is appended whatever the task does, so the append's own guard is enough.
        must_exist, fresh = not isinstance(command, Submit), not isinstance(command, Send)
        async with context.log.open(command.task, must_exist=must_exist, fresh=fresh) as task:
            caller.require(command, task.state.owner)
            if isinstance(command, Acquire | Leased):
                repository = partial(self._store.repository, command.task)
                reply = await WorkerCommand(context, task, caller, repository).answer(command)
                if isinstance(command, Claim) and reply.next and reply.next.do == "perform" and not reply.changed:
                    # The control that claimed may have died before it noted that.
                    await task.witness.note_claim(reply.next.op or "")
                return reply
            if isinstance(command, Submit) and not task.state.exists:
                self._check_backlog(command.setup.pool)
                await check_program(context, self._roster, command)
                await context.machine.in_thread(partial(self._store.keys.create, command.task))
            if task.state.files.snapshot is None and task.state.life.erasure is None:  # it has yet to clone its source
                await self._keep_login(command.task, commands.source_in(task.state, command))
            try:
                return await self._record(caller, command, task)
            except Refused:
                if isinstance(command, Submit) or not needs_review(task.state):
                    raise
            # The refusal may rest on a worker that is dead: its lease, or its attempt that is not yet unknown.
            with anyio.move_on_after(_REVIEW_SECONDS), suppress(Unavailable):
                await context.calls.call("reconciler", subjects.SHARED, work.Review(command.task), type(None))
            await task.refresh()
            return await self._record(caller, command, task)

    async def _record(self, caller: Sender, command: Command, task: TaskLog) -> Reply:
        context, credential_seconds = self._context, credentials.LIFETIME_SECONDS if self._store.issuer else None
        was_broken = isinstance(command, Repair) and bool(task.state.chain.strays)
        below = await descendants.of(context.log, task.state) if isinstance(command, Rewind) else {}

        def decide(state: Task) -> Body | None:
            if isinstance(command, Submit):  # another may have taken the id just now
                caller.require_free_or_own(state)
            given = commands.Circumstances(
                caller.actor, context.machine.now(), context.new_key(), credential_seconds, below
            )
            if isinstance(command, Repair) and state.readable and state.chain.hold and state.chain.hold.reached:
                is_repeat = command.request_id in state.chain.requests and not was_broken
                return None if is_repeat else HoldReleased(command.note)
            return commands.decide(state, command, given)

        event = await task.append(caller.actor, decide, command.request_id)
        if was_broken:  # only now does it show what else is gone
            await task.append(caller.actor, decide, command.request_id)
        if task.state.family.is_in_tree:  # so that its sender sees the whole tree follow
            with anyio.move_on_after(_TREE_SECONDS), suppress(DeadreckonError):
                await self._families.bring_up_to_date(task)
        standing = status.standing(task.state, context.machine.now())
        return Reply(ok=True, n=task.state.chain.n, changed=event is not None, status=standing.status)
