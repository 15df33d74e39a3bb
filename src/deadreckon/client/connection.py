"""`deadreckon.connect()`, and the client that it gives."""

import os
import secrets
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, TypedDict, TypeVar, Unpack, get_args

from deadreckon.client import queries, runs, setups, tasks
from deadreckon.client.bridge import Blocking, Held, blocked_on, blocking, to_the_end
from deadreckon.client.control import ControlClient
from deadreckon.client.engine import Engine, started
from deadreckon.client.handle import BlockingTaskHandle, PathLike, TaskHandle
from deadreckon.client.inventories import of_settings
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.task import BlockingTask, Task
from deadreckon.concurrency.waiting import awaited
from deadreckon.config import settings as configuration
from deadreckon.config import task_setup
from deadreckon.config.settings import Settings
from deadreckon.errors import UsageError
from deadreckon.log.task_log import check_id
from deadreckon.projections.views.inbox import Item
from deadreckon.projections.views.inventory import Inventory
from deadreckon.projections.views.summary import Overview
from deadreckon.schemas.values import FilesChoice
from deadreckon.tools.definition import Tool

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


def _refuse_unknown(options: Iterable[str], known: Iterable[str], function: str) -> None:
    if unknown := sorted(set(options) - set(known)):
        raise UsageError(f"{function} has no option {unknown[0]}. It has: {', '.join(known)}.")


def _path(given: PathLike | None) -> str | None:
    return None if given is None else os.fspath(given)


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
            setups.make_workspace(Path(folder))
        return RunOptions(check_id(task_id), folder, description, (), files, patience, on_demand)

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
    _submit = blocking(Client.submit)

    @property
    def settings(self) -> Settings:
        return self._twin.settings

    def submit(self, prompt: str, **options: Unpack[SubmitOptions]) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._held, self._submit(prompt, **options))

    def get(self, task_id: str) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._held, self._twin.get(task_id))

    def task(self, task_id: str, **options: Unpack[TaskOptions]) -> BlockingTask:
        return BlockingTask(self._held, self._twin._entry(task_id, options), options.get("tools", ()))


class Connection:
    """`async with` gives a Client, and `with` a BlockingClient."""

    _held: Held[Engine]

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def _open(self) -> Held[Engine]:
        closed = "this client is closed. Use it inside the block of deadreckon.connect()."
        self._held = Held(lambda: started(self._settings), closed)
        return self._held

    async def __aenter__(self) -> Client:
        with self._open().entering():
            await awaited(self._held.entered)
        return Client(self._held, self._settings)

    async def __aexit__(self, *_: object) -> None:
        await to_the_end(self._held.leave())

    def __enter__(self) -> BlockingClient:
        with self._open().entering():
            blocked_on(self._held.entered)
        return BlockingClient(self._held, Client(self._held, self._settings))

    def __exit__(self, *_: object) -> None:
        self._held.leave().result()

    def __await__(self) -> NoReturn:
        raise UsageError("write `async with deadreckon.connect() as client:`")


def connect(*, home: PathLike | None = None, **settings: object) -> Connection:
    """Settings are those of deadreckon.toml, and win over the environment. With none, the embedded stack starts."""
    _refuse_unknown(settings, configuration.NAMES, "connect")
    environ = {**os.environ, **({} if home is None else {"DEADRECKON_HOME": os.fspath(home)})}
    given = {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in settings.items()}
    return Connection(configuration.load(environ, **given))
