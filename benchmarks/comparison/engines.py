"""How each engine's servers and worker are started, and its bytes counted. Every run has new servers and new data."""

import importlib.util
import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Self

from comparison import work
from comparison.effects import UNEDITED
from comparison.processes import Process, running
from comparison.work import Job
from measuring import folder_bytes

DEADRECKON = [sys.executable, "-m", "deadreckon"]
TOOLS = "comparison.workers.tools"
_CONDA_PACKAGES = {"initdb": "postgresql", "temporal": "temporalio-cli", "restic": "restic"}


def _worker(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", f"comparison.workers.{name}", *arguments]


def _sqlite_bytes(path: Path) -> int:
    """Unlike the file's size, this counts pages that are still in the WAL."""
    with closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT page_count * page_size FROM pragma_page_count, pragma_page_size").fetchone()[0]


class Engine:
    label: str
    modules: tuple[str, ...] = ()
    programs: tuple[str, ...] = ()

    def __init__(self, area: Path, stack: ExitStack) -> None:
        self.area, self.stack = area, stack
        self.environment: dict[str, str] = {}

    @classmethod
    def lacks(cls, *more_programs: str) -> str | None:
        for module in cls.modules:
            if not importlib.util.find_spec(module.partition(".")[0]) or not importlib.util.find_spec(module):
                return f"it needs {module}: uv run --group bench ..."
        for program in (*cls.programs, *more_programs):
            if not shutil.which(program):
                return f"it needs {program} on PATH (conda-forge: {_CONDA_PACKAGES[program]})"
        return None

    @classmethod
    @contextmanager
    def started(cls, area: Path) -> Iterator[Self]:
        with ExitStack() as stack:
            engine = cls(area, stack)
            engine.start_servers()
            yield engine

    def serve(self, name: str, command: list[str], job: Job | None = None, **options: object) -> Process:
        environment = self.environment | (job.environment if job else {})
        return self.stack.enter_context(running(command, self.area / f"{name}.log", environment, **options))

    def start_servers(self) -> None:
        pass

    def prepare(self, job: Job) -> list[str]:
        """Gives the worker's command."""
        raise NotImplementedError

    def stored(self) -> dict[str, int]:
        """Bytes after a run. The first entry is the log, or what stands for it."""
        raise NotImplementedError

    def run(self, job: Job) -> tuple[float, float]:
        """When the worker was started, and when it said that the job was complete, or died as the job asks."""
        job.record.touch()
        command, environment = self.prepare(job), self.environment | job.environment
        started = time.time()
        with running(command, self.area / "worker.log", environment, stdout=subprocess.PIPE) as worker:
            worker.stdout.readline()
            ended = time.time()
            worker.stdout.read()
            if worker.wait() != (0 if job.kill_at is None else -signal.SIGKILL):
                raise worker.failure("did not end as planned")
        return started, ended


class Ours(Engine):
    def start_servers(self) -> None:
        self.home = self.area / "home"
        self.environment = {
            "DEADRECKON_HOME": str(self.home),
            "DEADRECKON_COMPACT_AT": str(10**9),  # no peer compacts
            "DEADRECKON_DEFAULT_EXCLUDES": "false",  # nor does restic leave anything out
        }
        self.serve_ours("hub", ["nats", "control", "reconciler", "projector"])

    def serve_ours(self, name: str, arguments: list[str], job: Job | None = None) -> Process:
        server = self.serve(name, [*DEADRECKON, "serve", *arguments, "--json"], job, stdout=subprocess.PIPE)
        if not server.stdout.readline():
            raise server.failure("did not start")
        return server

    def stored(self) -> dict[str, int]:
        query = self.serve("sql", [*DEADRECKON, "sql", "SELECT 1"])  # the projector first writes what it still holds
        if query.wait():
            raise query.failure("failed")
        return {name: folder_bytes(self.home / name) for name in ("nats", "store", "projections")}


class OwnLoop(Ours):
    label = "deadreckon, own loop"

    def prepare(self, job: Job) -> list[str]:
        return _worker("own_loop")


class Agent(Ours):
    label = "deadreckon, our agent"

    def prepare(self, job: Job) -> list[str]:
        script = self.area / "script.json"
        if not script.exists():
            script.write_text(json.dumps([*(self._reply(job, turn) for turn in job.numbers), {"text": "Done."}]))
        model = f"script:{script}"
        if job.tasks > 1:
            self.serve_ours("pool", ["agent", "executor", f"--tools={TOOLS}", f"--concurrency={job.tasks}"], job)
            return _worker("submitter", model)
        means = f"--workspace={job.workspace}" if job.workspace else f"--tools={TOOLS}"
        return [*DEADRECKON, "run", "Go", f"--id={job.ids[0]}", f"--model={model}", means, "--json"]

    @staticmethod
    def _reply(job: Job, turn: int) -> dict:
        if not job.workspace:
            call = {"tool": "act", "args": {"turn": turn}}
        elif job.by_command:
            call = {"tool": "shell", "args": {"command": work.edit_command(turn)}}
        else:
            change = {"path": work.edited_file(turn), "old": UNEDITED, "new": UNEDITED + work.text(turn)}
            call = {"tool": "edit_file", "args": change}
        return {"text": work.text("model", turn), "calls": [call]}


class Dbos(Engine):
    label = "DBOS on PostgreSQL"
    modules, programs = ("dbos",), ("initdb",)

    def start_servers(self) -> None:
        programs = Path(shutil.which("initdb")).resolve().parent
        (folder := self.area / "postgres").mkdir()
        user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if user:
            self.area.chmod(0o711)
            shutil.chown(folder, "nobody")
        initdb = self.serve(
            "initdb", [f"{programs}/initdb", "-N", "-A", "trust", "-U", "dbos", "-E", "UTF8", str(folder)], **user
        )
        if initdb.wait():
            raise initdb.failure("failed")
        os.sync()
        server = self.serve(
            "postgres", [f"{programs}/postgres", "-D", str(folder), "-h", "", "-k", str(folder)], **user
        )
        server.await_ready(lambda: "ready to accept connections" in server.log.read_text())
        self.environment = {"POSTGRES_URL": f"postgresql://dbos@/postgres?host={folder}"}

    def prepare(self, job: Job) -> list[str]:
        return _worker("on_dbos")

    def stored(self) -> dict[str, int]:
        import psycopg

        # Less what the same tables take when they are empty.
        size = "SELECT sum(pg_total_relation_size(relid))::bigint FROM pg_stat_user_tables"
        with psycopg.connect(self.environment["POSTGRES_URL"]) as database:
            (full,) = database.execute(size).fetchone()
            database.execute("TRUNCATE dbos.workflow_status, dbos.operation_outputs CASCADE")
            return {"tables and indexes": full - database.execute(size).fetchone()[0]}


class LangGraph(Engine):
    label = "LangGraph, reducer"
    modules, channel = ("langgraph.graph", "langgraph.checkpoint.sqlite"), "reducer"

    def prepare(self, job: Job) -> list[str]:
        return _worker("on_langgraph", self.channel)

    def stored(self) -> dict[str, int]:
        return {"database": _sqlite_bytes(self.area / "langgraph.db")}


class LangGraphDelta(LangGraph):
    label, channel = "LangGraph, delta channel", "delta"


class Temporal(Engine):
    label = "Temporal, dev server"
    modules, programs = ("temporalio", "uvloop"), ("temporal",)

    def start_servers(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.environment = {"TEMPORAL_ADDRESS": f"127.0.0.1:{port}"}
        command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", f"--port={port}"]
        command += [f"--db-filename={self.area}/temporal.db"]
        command += ["--sqlite-pragma=journal_mode=WAL", "--sqlite-pragma=synchronous=FULL"]
        command += ["--dynamic-config-value=system.enableActivityEagerExecution=true"]
        server = self.serve("temporal", command)
        server.await_ready(lambda: f":{port}" in server.log.read_text())

    def prepare(self, job: Job) -> list[str]:
        return _worker("on_temporal")

    def stored(self) -> dict[str, int]:
        return {"database": _sqlite_bytes(self.area / "temporal.db")}


ENGINES: dict[str, type[Engine]] = {
    "agent": Agent,
    "own-loop": OwnLoop,
    "dbos": Dbos,
    "langgraph": LangGraph,
    "langgraph-delta": LangGraphDelta,
    "temporal": Temporal,
}
