"""`deadreckon.connect()`, and the client that it gives."""

import asyncio
import logging
import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack, get_args

from deadreckon.client import queries, runs, schedules, setups, starts, tasks
from deadreckon.client.bridge import Blocking, Held, blocked_on, blocking, settled, to_the_end
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine, started
from deadreckon.client.handle import BlockingTaskHandle, PathLike, TaskHandle
from deadreckon.client.hosting import ProgramHost
from deadreckon.client.inventories import of_settings
from deadreckon.client.program import recording
from deadreckon.client.program.blocking_task import BlockingTask
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.task import Task
from deadreckon.concurrency.waiting import awaited
from deadreckon.config import settings as configuration
from deadreckon.config import task_setup
from deadreckon.config.settings import Settings
from deadreckon.errors import DeadreckonError, UsageError
from deadreckon.host import folder_claim
from deadreckon.log.task_log import check_id
from deadreckon.projections.views.inbox import Item
from deadreckon.projections.views.inventory import Inventory
from deadreckon.projections.views.summary import Overview
from deadreckon.schemas.schedules import ScheduleSummary
from deadreckon.schemas.values import FilesChoice
from deadreckon.tools import results
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import Program, with_companions

logger = logging.getLogger(__name__)
T = TypeVar("T")


class SubmitOptions(TypedDict, total=False):
    """As the flags of `deadreckon run`. `source` is its --from."""

    id: str
    model: str
    workspace: PathLike | None
    source: PathLike | None
    tools: Sequence[Tool[..., Any] | str | Path]
    pool: str | None
    strict: bool
    max_turns: int | None
    max_tokens: int | None
    max_cost: float | None


_START_OPTIONS = ("args", "pool", "workspace", "source", "strict", *task_setup.LIMITS)
_AGENT_SCHEDULE_OPTIONS = ("prompt", "model", *_START_OPTIONS[1:])


class TaskOptions(TypedDict, total=False):
    workspace: PathLike | None
    """Restored on entry, and committed after each call that may change it, each step, and the last line."""
    tools: Iterable[Tool[..., Any]]
    """Offered from the start, so that they can settle or undo what this run does not call again."""
    description: str
    files: FilesChoice | None
    wait_for_person: float
    """Seconds that a call waits for an approval or a verdict before it raises."""
    on_demand: bool
    """The program only passes on others' calls, as a proxy does. It has no path, and nothing waits for it to run."""
    typed: bool
    """Results come back as their functions' annotations say, as in a registered program, and not as JSON."""


def _refuse_unknown(options: Iterable[str], known: Iterable[str], function: str) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise UsageError(f"{function} has no option {unknown[0]}. It has: {', '.join(known)}.")


def _path(given: PathLike | None) -> str | None:
    return None if given is None else os.fspath(given)


def _call_of(program: Program[..., Any] | str, given: dict[str, Any]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Its name, its arguments, and the keywords that are not its own."""
    if not isinstance(program, Program | str):
        what = getattr(program, "name", None) or getattr(program, "__name__", repr(program))
        raise UsageError(f"{what} is not a program. Put @deadreckon.program on it, and pass it without calling it.")
    own = () if isinstance(program, str) else program.signature.parameters
    options = {name: given.pop(name) for name in _START_OPTIONS if name in given and name not in own}
    given |= options.pop("args", {})
    if isinstance(program, str):
        return program, recording.as_json(given, "the arguments"), options
    return program.name, recording.arguments_for(program, given, program.name), options


class Serving:
    """For `async with`, or `with`. At its end what is in flight finishes, and the tasks go to other workers."""

    def __init__(self, manager: Callable[[], AbstractAsyncContextManager[None]]) -> None:
        self._manager = manager

    def _open(self) -> Held[None]:
        self._held = Held(self._manager, "it is no longer served")
        return self._held

    async def __aenter__(self) -> None:
        with self._open().entering():
            await awaited(self._held.entered)

    async def __aexit__(self, *_: object) -> None:
        await to_the_end(self._held.leave())

    def __enter__(self) -> None:
        with self._open().entering():
            blocked_on(self._held.entered)

    def __exit__(self, *_: object) -> None:
        self._held.leave().result()


class Client:
    def __init__(self, held: Held[Engine], settings: Settings) -> None:
        self._engine, self.settings = held, settings

    async def _use(self, use_case: Callable[[ControlClient], Awaitable[T]]) -> T:
        return await awaited(self._engine.run(lambda ours: use_case(ours.client)))

    async def submit(self, prompt: str, **options: Unpack[SubmitOptions]) -> TaskHandle:
        """Have our agent run a task, or go on with the one that has this id. With no pool, this process works on it."""
        _refuse_unknown(options, SubmitOptions.__annotations__, "submit")
        task_id = check_id(options.get("id") or f"t-{secrets.token_hex(4)}")
        chosen = {name: value for name, value in options.items() if name in (*task_setup.LIMITS, "strict")}
        if model := options.get("model"):
            chosen["model"] = configuration.anchored_model(model)
        if "tools" in options:
            references = setups.tool_references(task_id, options["tools"])
            chosen |= {"tools": references, "directory": str(configuration.current_directory())}
        places = _path(options.get("workspace")), _path(options.get("source")) or None, options.get("pool")
        chosen |= setups.placement(self.settings, *places, names_tools=bool(options.get("tools")))

        async def start(ours: Engine) -> None:
            await ours.host(await runs.start(ours.client, prompt, chosen, task_id))

        await awaited(self._engine.run(start))
        return TaskHandle(self._engine, task_id, hosts=True)

    async def start(self, program: Program[..., Any] | str, /, *, id: str | None = None, **given: Any) -> TaskHandle:
        """Start a registered program, or attach to the task that has this id.

        A keyword that is no parameter of the program is `pool`, `workspace`, `source`, a limit, or `args`.
        With no pool, it goes to the one in which this client serves it, or else this process works on it.
        """
        name, arguments, options = _call_of(program, given)
        task_id, served = check_id(id or f"t-{secrets.token_hex(4)}"), self._engine.value.served
        if isinstance(program, str):
            pool, returns = options.pop("pool", None) or served.get(name, "default"), Any
        else:
            pool, returns = options.pop("pool", None) or served.get(name), results.returned_by(program.body)
            options |= {} if pool else {"tools": setups.tool_references(task_id, with_companions([program]))}
        places = _path(options.pop("workspace", None)), _path(options.pop("source", None)), pool
        chosen = options | setups.placement(self.settings, *places, names_tools=False)

        async def start(ours: Engine) -> None:
            await starts.start(ours.client, name, arguments, chosen, task_id, is_checked=not isinstance(program, str))
            if pool is None:
                await ours.host(task_id)

        await awaited(self._engine.run(start))
        return TaskHandle(self._engine, task_id, hosts=pool is None, returns=returns)

    async def add_schedule(
        self,
        name: str,
        cron: str,
        program: Program[..., Any] | str | None = None,
        /,
        *,
        tz: str | None = None,
        **given: Any,
    ) -> ScheduleSummary:
        """At each time of this cron line, start a program. The other keywords are those of `start`, less `id`.

        With no program our agent runs, and they are `prompt` and those of `submit`, less `id` and `tools`.
        """
        if program is None:
            _refuse_unknown(given, _AGENT_SCHEDULE_OPTIONS, "add_schedule")
            use_case, options, pool = partial(schedules.add_run, prompt=given.pop("prompt", "")), given, "default"
            if model := options.pop("model", None):
                options["model"] = configuration.anchored_model(model)
        else:
            called, arguments, options = _call_of(program, given)
            terms: dict[str, Any] = {
                "program": called,
                "arguments": arguments,
                "is_checked": isinstance(program, Program),
            }
            use_case, pool = partial(schedules.add_start, **terms), self._engine.value.served.get(called, "default")
        places = (
            _path(options.pop("workspace", None)),
            _path(options.pop("source", None)),
            options.pop("pool", None) or pool,
        )
        chosen = options | setups.placement(self.settings, *places, names_tools=False)
        added = await self._use(lambda ours: use_case(ours, name, cron, tz, chosen=chosen))
        if not added.live:
            logger.warning("the schedule %s is not live: %s. Run: %s", name, added.problem, added.commands[0])
        return added

    async def schedules(self) -> list[ScheduleSummary]:
        return await self._use(schedules.listing)

    async def remove_schedule(self, name: str) -> None:
        """Its runs stay, and one that is under way goes on."""
        await self._use(partial(schedules.remove, name=name))

    def serve(self, *programs: Tool[..., Any], pool: str = "default") -> "Serving":
        """Be a worker for these programs meanwhile. The other programs and the tools of their modules come along."""
        if not any(isinstance(each, Program) for each in programs) or not all(
            isinstance(each, Tool) for each in programs
        ):
            raise UsageError(
                "serve takes one or more @deadreckon.program, and any tools: client.serve(release, review)"
            )
        return Serving(partial(self._engine.value.serving, with_companions(programs), check_id(pool)))

    def get(self, task_id: str) -> TaskHandle:
        """To steer and watch a task without working on it."""
        return TaskHandle(self._engine, check_id(task_id), hosts=False)

    def task(self, task_id: str, **options: Unpack[TaskOptions]) -> Task:
        """A task whose loop is yours. Enter it with `async with`."""
        return Task(self._engine, self._entry(task_id, options), options.get("tools", ()))

    def _entry(self, task_id: str, options: TaskOptions) -> RunOptions:
        _refuse_unknown(options, TaskOptions.__annotations__, "task")
        description = options.get("description") or f"The program's own loop, {check_id(task_id)}"
        files, patience = options.get("files"), options.get("wait_for_person", 0)
        if files not in (None, *get_args(FilesChoice)):
            raise UsageError(f"files is one of {', '.join(get_args(FilesChoice))}, not {files!r}")
        if not isinstance(patience, int | float):
            raise UsageError(f"wait_for_person is a number of seconds, or math.inf, not {patience!r}")
        if isinstance(options.get("tools"), Tool):
            raise UsageError("tools is a list, even of one: tools=[my_tool]")
        folder, on_demand = _path(options.get("workspace")), options.get("on_demand", False)
        if folder is not None:
            folder = str(setups.workspace_folder(folder, self.settings.home))
            folder_claim.make_workspace(Path(folder))
        return RunOptions(
            check_id(task_id), folder, description, (), files, patience, on_demand, options.get("typed", False)
        )

    async def ids(self) -> list[str]:
        return await self._use(ControlClient.ids)

    async def tasks(self) -> list[Overview]:
        """Every task in brief, newest first."""
        return [brief.overview() for brief in await self._use(tasks.listing)]

    async def inbox(self) -> list[Item]:
        """What needs a person, oldest first."""
        return await self._use(tasks.inbox)

    async def inventory(self) -> Inventory:
        """Every connection that would leave the recovery boundary with these settings."""
        return await self._use(lambda ours: ours.context.machine.in_thread(partial(of_settings, self.settings)))

    async def sql(self, query: str) -> list[dict[str, Any]]:
        """One SELECT, or the name of a shipped query."""
        return queries.as_dicts(*await self._use(partial(queries.rows, query=query)))


class BlockingClient(Blocking[Client]):
    """`Client`, for a program with no event loop."""

    ids = blocking(Client.ids)
    tasks = blocking(Client.tasks)
    inbox = blocking(Client.inbox)
    inventory = blocking(Client.inventory)
    sql = blocking(Client.sql)
    add_schedule = blocking(Client.add_schedule)
    schedules = blocking(Client.schedules)
    remove_schedule = blocking(Client.remove_schedule)
    _submit = blocking(Client.submit)
    _start = blocking(Client.start)

    @property
    def settings(self) -> Settings:
        return self._twin.settings

    def submit(self, prompt: str, **options: Unpack[SubmitOptions]) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._held, self._submit(prompt, **options))

    def start(self, program: Program[..., Any] | str, /, *, id: str | None = None, **given: Any) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._held, self._start(program, id=id, **given))

    def serve(self, *programs: Tool[..., Any], pool: str = "default") -> Serving:
        return self._twin.serve(*programs, pool=pool)

    def get(self, task_id: str) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._held, self._twin.get(task_id))

    def task(self, task_id: str, **options: Unpack[TaskOptions]) -> BlockingTask:
        return BlockingTask(self._held, self._twin._entry(task_id, options), options.get("tools", ()))


class Connection:
    """`async with` gives a Client, and `with` a BlockingClient."""

    _held: Held[Engine]

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def _open(self, loop: asyncio.AbstractEventLoop | None = None) -> Held[Engine]:
        closed = "this client is closed. Use it inside the block of deadreckon.connect()."
        self._held = Held(lambda: started(self._settings, ProgramHost(loop)), closed)
        return self._held

    async def __aenter__(self) -> Client:
        with self._open(asyncio.get_running_loop()).entering():
            await awaited(self._held.entered)
        return Client(self._held, self._settings)

    def _last_checks(self, error: object) -> Future[None]:
        """Only this process has the tools of its blocks."""
        if error is not None or self._held.is_inherited:
            return settled(None)
        return self._held.run(lambda engine: engine.checker.finish(self._settings.wait))

    async def __aexit__(self, error: object, *_: object) -> None:
        try:
            with suppress(DeadreckonError):
                await awaited(self._last_checks(error))
        finally:
            await to_the_end(self._held.leave())

    def __enter__(self) -> BlockingClient:
        with self._open().entering():
            blocked_on(self._held.entered)
        return BlockingClient(self._held, Client(self._held, self._settings))

    def __exit__(self, error: object, *_: object) -> None:
        try:
            with suppress(DeadreckonError):
                blocked_on(self._last_checks(error))
        finally:
            self._held.leave().result()

    def __await__(self) -> NoReturn:
        raise UsageError("write `async with deadreckon.connect() as client:`")


def connect(*, home: PathLike | None = None, **settings: object) -> Connection:
    """Settings are those of deadreckon.toml, and win over the environment. With none, the embedded stack starts."""
    _refuse_unknown(settings, configuration.NAMES, "connect")
    environ = {**os.environ, **({} if home is None else {"DEADRECKON_HOME": os.fspath(home)})}
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    return Connection(configuration.load(environ, **given))
