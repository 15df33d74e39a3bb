"""Commands and jobs on virtual time. They report to the real bookkeeper as a watch and a gateway do.

A command is steps joined by `&&` or `;`, as in a shell:

    GET HOST/PATH
    POST HOST/PATH BODY     or another method. `key=K` sends a key, `wait=S` gives up, `tries=N` retries each second
    push HOST/PATH COMMIT   it reads the server's refs first, as `fetch HOST/PATH` does
    connect HOST:PORT TEXT  a plain connection. TEXT, if there is one, takes effect
    sleep SECONDS
    sudo STEP               the watch does not see this command
"""

import asyncio
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from deadreckon.concurrency.groups import task_group
from deadreckon.host import processes
from deadreckon.schemas.answers import Sign
from deadreckon.schemas.gateway import (
    Address,
    Advertised,
    Answered,
    AnyReport,
    Missed,
    Passage,
    Reaching,
    Ref,
    Sending,
    Terms,
)
from deadreckon.schemas.values import HostLookup
from deadreckon.services.executor.builtin.commands import Commands, Ran
from deadreckon.testing.simulator.clock import SimulatedMachine
from deadreckon.testing.simulator.network import Connection
from deadreckon.testing.simulator.web import Arrival, Hosts, Reply, Request
from deadreckon.tools.definition import Call

_PUSH_PATH = "/git-receive-pack"
_NO_DESK = Passage("This job's task is not running, so its writes are held.", 503)


class Told(NamedTuple):
    passage: Passage
    key: str = ""
    """Of the operation that the passage names, for the oracle."""


_Tell = Callable[[AnyReport], Awaitable[Told]]


class Witness:
    """Sees what commands do, apart from the ledger."""

    def on_asking(self, command: Call, address: Address) -> Callable[[], None]:
        """Before a write or a connection is reported. What it returns is called if that passes."""
        return lambda: None

    def on_leaving(self, command: Call, address: Address, told: Told | None) -> None:
        """`told` is None for a plain connection."""

    def on_arrival(self, command: Call, key: str, arrival: Arrival) -> None:
        pass

    def on_over(self, key: str) -> None:
        """This request can no longer arrive."""


class _Desk:
    """It works in its worker, and so is paused with it."""

    def __init__(self, take: Callable[[str, AnyReport], Awaitable[Told]], kept: list[tuple[str, AnyReport]]) -> None:
        self._take, self._kept, self._worker, self._delivering = take, kept, copy_context(), anyio.Lock()
        self._serving: list[asyncio.Task[Told]] = []
        self.closed: asyncio.Future[None] = asyncio.Future()

    async def attend(self, op: str, report: AnyReport | None) -> Told:
        """With no report, it only takes those that were kept."""
        async with self._delivering:
            for each in self._kept[:]:
                if (await self._take(*each)).passage.refusal is None and each in self._kept:
                    self._kept.remove(each)
        return await self._take(op, report) if report else Told(Passage())

    async def ask(self, op: str, report: AnyReport | None) -> Told | None:
        if not self.closed.done():
            self._serving.append(
                answer := asyncio.get_running_loop().create_task(self.attend(op, report), context=self._worker)
            )
            await asyncio.wait((answer, self.closed), return_when=asyncio.FIRST_COMPLETED)
        return None if self.closed.done() else answer.result()

    def close(self, *, has_died: bool) -> None:
        self.closed.set_result(None)
        for each in self._serving if has_died else ():
            each.cancel()


class Surroundings:
    """What outlives a worker: the hosts, and the jobs with their keepers."""

    def __init__(self, hosts: Hosts, witness: Witness) -> None:
        self.hosts, self.witness, self.context = hosts, witness, copy_context()
        self.desks: dict[Path, _Desk] = {}
        self.kept: dict[Path, list[tuple[str, AnyReport]]] = defaultdict(list)
        self.keepers: dict[asyncio.Task[None], Path] = {}
        """With the home of each."""
        self._bugs: list[BaseException] = []
        current.set(self)

    def end_keepers(self, home: Path) -> None:
        """As a reboot does."""
        for keeper in [keeper for keeper, its_home in self.keepers.items() if its_home == home]:
            keeper.cancel()

    def raise_any_bug(self) -> None:
        if self._bugs:
            raise self._bugs[0]

    def start_keeper(self, keep: Coroutine[None, None, None], home: Path) -> None:
        def on_end(keeper: asyncio.Task[None]) -> None:
            if not keeper.cancelled() and (bug := keeper.exception()) is not None:
                self._bugs.append(bug)

        keeper = asyncio.get_running_loop().create_task(keep, context=self.context)
        keeper.add_done_callback(on_end)
        self.keepers[keeper] = home

    async def tell_desk(self, spool: Path, op: str, report: AnyReport) -> Told:
        """As `DeskClient` does."""
        told = await desk.ask(op, report) if (desk := self.desks.get(spool)) else None
        if isinstance(report, Sending | Advertised):
            return told or Told(_NO_DESK)
        if told is not None and (isinstance(report, Reaching) or told.passage.refusal is None):
            return told
        self.kept[spool].append((op, replace(report, is_past=True) if isinstance(report, Reaching) else report))
        if (later := self.desks.get(spool)) is not None and later is not desk:
            await later.ask(op, None)
        return Told(Passage())


current: ContextVar[Surroundings] = ContextVar("surroundings")


class _Failure(Exception):
    pass


class _Process:
    def __init__(self, around: Surroundings, call: Call, command: processes.Command, tell: _Tell) -> None:
        self._hosts, self._witness = around.hosts, around.witness
        self._call, self._command, self._tell = call, command, tell
        self._abandoned: list[anyio.Event] = []
        self.scope, self.remarks = anyio.CancelScope(), list[str]()
        self.status: int | None = None
        command.stem.parent.mkdir(parents=True, exist_ok=True)
        command.stem.with_suffix(".out").write_text("")

    def _print(self, line: str) -> None:
        with open(self._command.stem.with_suffix(".out"), "a") as output:
            output.write(f"{line}\n")

    async def run(self, gateway: TaskGroup) -> None:
        """Its writes are seen through in `gateway`, even if it has been ended."""
        with self.scope:
            for chain in self._command.text.removeprefix("sudo").split(";"):
                status = 1
                with suppress(_Failure):
                    for step in chain.split("&&"):
                        await self._step(gateway, *step.split())
                    status = 0
            self.status = status

    async def _step(self, gateway: TaskGroup, verb: str, target: str, *words: str) -> None:
        if verb == "sleep":
            return await anyio.sleep(float(target))
        host, _, path = target.partition("/")
        address, path = Address(host if ":" in host else f"{host}:443"), f"/{path}"
        options = dict(word.split("=") for word in words if "=" in word)
        request = Request(verb, host, path, " ".join(word for word in words if "=" not in word), options.get("key"))
        if verb == "connect":
            return await self._connect(address, request)
        if verb in ("GET", "fetch", "push"):
            await self._ask(Reaching(address, "read"))
        if verb in ("fetch", "push"):
            head = self._hosts.head(host, path := path + _PUSH_PATH)
            await self._tell(Advertised(address, path, {"main": head}))
            request = request._replace(method="POST", path=path, refs=(Ref("main", head, request.body),))
        if verb in ("GET", "fetch") or (verb == "push" and head == request.body):
            return self._print(f"{verb} {target}: 200")
        for _ in range(int(options.get("tries", 1)) - 1):
            with suppress(_Failure):
                return await self._write(gateway, address, request, float(options.get("wait", math.inf)))
            await anyio.sleep(1)
        return await self._write(gateway, address, request, float(options.get("wait", math.inf)))

    async def _ask(self, report: Reaching | Sending) -> Told:
        is_read = isinstance(report, Reaching) and report.how == "read"
        passed = None if is_read else self._witness.on_asking(self._call, report.address)
        told = await self._tell(report)
        if (refusal := told.passage.refusal) is not None:
            self.remarks += [refusal] if refusal not in self.remarks else []
            self._print(f"refused: {told.passage.status}" + (f" {refusal}" if self._command.is_job else ""))
            raise _Failure
        if passed is not None:
            passed()
        return told

    async def _connect(self, address: Address, request: Request) -> None:
        if not self._command.text.startswith("sudo"):
            await self._ask(Reaching(address, "connection"))
            self._witness.on_leaving(self._call, address, None)
        if request.body:
            self._hosts.take(request, partial(self._witness.on_arrival, self._call, self._call.key))
        self._print(f"connect {address.name}: done")

    async def _write(self, gateway: TaskGroup, address: Address, request: Request, patience: float) -> None:
        ended, replies, has_gone = anyio.Event(), list[Reply](), anyio.Event()

        async def see_through(earlier: list[anyio.Event]) -> None:
            for each in earlier:
                await each.wait()
            with suppress(_Failure):
                replies.append(await self._exchange(gateway, address, request, has_gone))
            ended.set()

        gateway.start_soon(see_through, self._abandoned[:])
        try:
            with anyio.move_on_after(patience):
                await ended.wait()
        finally:
            has_gone.set()
        if not ended.is_set():
            self._abandoned.append(ended)
            self._print("gave up")
        elif replies:
            self._print(f"{request.method} {request.host}{request.path}: {replies[0].problem or replies[0].status}")
        if not replies or replies[0].status != 201:
            raise _Failure

    async def _exchange(self, gateway: TaskGroup, address: Address, request: Request, has_gone: anyio.Event) -> Reply:
        body = request.body
        sending = Sending(address, "https", request.method, request.path, body, len(body), request.key, request.refs)
        told = await self._ask(replace(sending, body=body.encode()))
        passage = told.passage
        self._witness.on_leaving(self._call, address, told)
        request = request._replace(key=next(iter(passage.headers.values()), request.key))

        async def tell_once_gone() -> None:
            await has_gone.wait()
            if not is_answered:
                await self._tell(Missed(passage.op))

        is_answered = False
        gateway.start_soon(tell_once_gone)
        try:
            reply = await self._hosts.serve(request, partial(self._witness.on_arrival, self._call, told.key))
        finally:
            is_answered = True
            self._witness.on_over(told.key)
        answer = reply.status, reply.text.encode(), reply.problem, reply.sent, has_gone.is_set()
        await self._tell(Answered(passage.op, passage.attempt, *answer))
        if has_gone.is_set() and not answer[-1]:
            await self._tell(Missed(passage.op))
        return reply


class SimulatedCommands(Commands):
    _own_desk: _Desk | None = None

    @staticmethod
    def find_receipts(lookup: HostLookup, sources: Mapping[str, Any], error_if: Sign | None) -> list[Any]:
        hosts = current.get().hosts
        return hosts.find(sources["key"]) if lookup.match is None else hosts.entries()

    async def _take(self, command: str, report: AnyReport) -> Told:
        passage = await self._books.take(command, report)
        return Told(passage, self._lease.state.ledger.operations[passage.op].key if passage.op else "")

    async def _run(self, call: Call, command: processes.Command, terms: Terms | None, timeout: float) -> Ran:
        process = _Process(current.get(), call, command, partial(self._take, call.op))
        async with task_group() as gateway:
            gateway.start_soon(process.run, gateway)
            cut_short = await self._watch(lambda: process.status, call, command.stem, timeout)
            process.scope.cancel()
        return Ran(process.status, cut_short, remarks=process.remarks)

    async def _open_desk(self) -> None:
        if self._own_desk is None:
            self._own_desk = current.get().desks[self._lease.spool] = _Desk(
                self._take, current.get().kept[self._lease.spool]
            )
            await self._own_desk.attend("", None)

    def close(self) -> None:
        bus = self._lease.context.bus
        if self._own_desk is not None and isinstance(bus, Connection):
            self._own_desk.close(has_died=not bus.up)

    async def _launch(self, call: Call, job: processes.Command, terms: Terms | None) -> None:
        around, machine = current.get(), self._machine
        assert isinstance(machine, SimulatedMachine)
        process = _Process(around, call, job, partial(around.tell_desk, self._lease.spool, call.op))
        machine.jobs[job.owner] = process.scope

        async def keep() -> None:
            async with task_group() as gateway:
                try:
                    await process.run(gateway)
                finally:
                    machine.jobs.pop(job.owner, None)
                if process.status is not None:
                    job.stem.with_suffix(".exit").write_text(str(process.status))

        around.start_keeper(keep(), job.home)
