"""`deadreckon.connect()`, and the client that it gives."""

import os
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NoReturn, TypedDict, Unpack, get_args

from deadreckon.client import engine, submitted
from deadreckon.client.bridge import Held, blocked_on, to_the_end
from deadreckon.client.engine import Engine
from deadreckon.client.handle import BlockingTaskHandle, TaskHandle
from deadreckon.client.program.entering import RunOptions
from deadreckon.client.program.task import BlockingTask, Task
from deadreckon.concurrency.waiting import awaited
from deadreckon.config import settings as configuration
from deadreckon.config import task_setup
from deadreckon.config.settings import Settings, absolute
from deadreckon.errors import UsageError
from deadreckon.log.task_log import check_id
from deadreckon.schemas.values import FilesChoice
from deadreckon.tools.definition import Tool

PathLike = str | os.PathLike[str]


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


class _Client:
    def __init__(self, held: Held[Engine], settings: Settings) -> None:
        self._engine, self.settings = held, settings

    def _folder(self, workspace: PathLike | None, *, is_here: bool = True) -> str | None:
        folder = None if workspace is None else absolute(os.fspath(workspace))
        if folder is not None and is_here:
            if folder.is_relative_to(self.settings.home) or folder.is_file() or not folder.parent.is_dir():
                raise UsageError(f"the workspace {folder} must be a folder outside DEADRECKON_HOME, or new in one")
            folder.mkdir(exist_ok=True)
        return None if folder is None else str(folder)

    def _submit(self, prompt: str, options: SubmitOptions) -> tuple[str, Future[None]]:
        _refuse_unknown(options, SubmitOptions.__annotations__, "submit")
        task_id, pool = check_id(options.get("id") or submitted.new_id()), options.get("pool")
        if pool is not None and options.get("tools"):
            raise UsageError("a pool's workers bring their own tools. Pass --tools to `up` or `serve executor`.")
        chosen: dict[str, Any] = {
            name: value for name, value in options.items() if name in (*task_setup.LIMITS, "strict")
        }
        if model := options.get("model"):
            chosen["model"] = configuration.anchored_model(model)
        if (workspace := self._folder(options.get("workspace"), is_here=pool is None)) is not None:
            chosen["workspace"] = workspace
        if source := os.fspath(options.get("source") or ""):
            chosen["source"] = str(absolute(source)) if ":" not in source or os.path.isdir(source) else source
        if pool is not None:
            chosen |= {"pool": pool, "tools": ()}
        elif "tools" in options:
            references = submitted.references(task_id, options["tools"])
            chosen |= {"tools": references, "directory": str(configuration.current_directory())}
        return task_id, self._engine.run(lambda ours: submitted.submit(ours, task_id, prompt, chosen))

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
        folder, on_demand = self._folder(options.get("workspace")), options.get("on_demand", False)
        return RunOptions(check_id(task_id), folder, description, (), files, patience, on_demand)

    def _sql(self, query: str) -> Future[list[dict[str, Any]]]:
        async def rows(ours: Engine) -> list[dict[str, Any]]:
            columns, found = await ours.client.sql(query)
            return [dict(zip(columns, row, strict=True)) for row in found]

        return self._engine.run(rows)

    def _ids(self) -> Future[list[str]]:
        return self._engine.run(lambda ours: ours.client.ids())


class Client(_Client):
    async def submit(self, prompt: str, **options: Unpack[SubmitOptions]) -> TaskHandle:
        """Have our agent run a task, or go on with the one that has this id. With no pool, this process works on it."""
        task_id, done = self._submit(prompt, options)
        await awaited(done)
        return TaskHandle(self._engine, task_id, awaited, hosts=True)

    def get(self, task_id: str) -> TaskHandle:
        """To steer and watch a task without working on it."""
        return TaskHandle(self._engine, check_id(task_id), awaited, hosts=False)

    def task(self, task_id: str, **options: Unpack[TaskOptions]) -> Task:
        """A task whose loop is yours. Enter it with `async with`."""
        return Task(self._engine, self._entry(task_id, options), options.get("tools", ()))

    async def ids(self) -> list[str]:
        return await awaited(self._ids())

    async def sql(self, query: str) -> list[dict[str, Any]]:
        return await awaited(self._sql(query))


class BlockingClient(_Client):
    """`Client`, for a program with no event loop."""

    def submit(self, prompt: str, **options: Unpack[SubmitOptions]) -> BlockingTaskHandle:
        task_id, done = self._submit(prompt, options)
        blocked_on(done)
        return BlockingTaskHandle(self._engine, task_id, blocked_on, hosts=True)

    def get(self, task_id: str) -> BlockingTaskHandle:
        return BlockingTaskHandle(self._engine, check_id(task_id), blocked_on, hosts=False)

    def task(self, task_id: str, **options: Unpack[TaskOptions]) -> BlockingTask:
        return BlockingTask(self._engine, self._entry(task_id, options), options.get("tools", ()))

    def ids(self) -> list[str]:
        return blocked_on(self._ids())

    def sql(self, query: str) -> list[dict[str, Any]]:
        return blocked_on(self._sql(query))


class Connection:
    """`async with` gives a Client, and `with` a BlockingClient."""

    _held: Held[Engine]

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def _open(self) -> Held[Engine]:
        closed = "this client is closed. Use it inside the block of deadreckon.connect()."
        self._held = Held(lambda: engine.started(self._settings), closed)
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
        return BlockingClient(self._held, self._settings)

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
