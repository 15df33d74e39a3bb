"""The programs and the model that carry out plans. This is a tools file, as a user would write one."""

import asyncio
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import anyio

from deadreckon.client.program.children import Child
from deadreckon.client.program.task import Task
from deadreckon.errors import BatchFailed, CallFailed, OutcomeUnknown, WaitTimeout
from deadreckon.schemas.contracts import RECEIVE_TOOL, SLEEP_TOOL
from deadreckon.services.agent.model import Answer, OnText, PastReply, Request, ToolCall
from deadreckon.testing.simulator import outside
from deadreckon.testing.simulator.registered.oracle import ProgramOracle
from deadreckon.testing.simulator.registered.plans import AGENT, Act, Plan
from deadreckon.tools.definition import Tool
from deadreckon.tools.programs import agent, program

MODEL = "script:/sim"
TOPIC = "news"


class Stage(NamedTuple):
    """What a worker's programs find around them."""

    plans: dict[str, Plan]
    oracle: ProgramOracle
    strike: Callable[[], None]
    """Kills this worker, unless the cause has been removed."""


current: ContextVar[Stage] = ContextVar("stage")

parallel_keyed = outside.external("parallel_keyed", key_ttl=86_400, parallel=True)
parallel_settled = outside.external("parallel_settled", settle_within=outside.SETTLE_SECONDS, parallel=True)
parallel_settled.lookup(outside.find)


def _tool(name: str) -> Tool[..., Any]:
    found: Tool[..., Any] = agent if name == AGENT else globals().get(name) or getattr(outside, name)
    return found


def _arguments(act: Act) -> dict[str, Any]:
    if act.kind == "call":
        return {"text": act.name}
    return {"prompt": act.name, "model": MODEL} if act.tool == AGENT else {"plan": act.name}


class _Performance:
    """One run of a program. It tells the oracle all that it sees."""

    def __init__(self, task: Task, plan: str) -> None:
        self._task, self._plan, self._oracle = task, current.get().plans[plan], current.get().oracle
        self._to_join: list[tuple[Act, Child]] = []

    async def give(self) -> str:
        for act in self._plan.acts:
            await self._do(act)
        for act, child in self._to_join:
            with self._catching(act.name):
                self._oracle.saw_answer(act.name, await child.result())
        return self._plan.name

    def _bear(self, name: str, error: BaseException) -> None:
        if isinstance(error, OutcomeUnknown) or (isinstance(error, CallFailed) and self._plan.catches):
            return self._oracle.saw(name, type(error).__name__)
        raise error

    @contextmanager
    def _catching(self, name: str) -> Iterator[None]:
        try:
            yield
        except (CallFailed, OutcomeUnknown) as error:
            self._bear(name, error)

    async def _do(self, act: Act) -> None:
        with self._catching(act.name):
            match act.kind:
                case "call":
                    self._oracle.saw(act.name, await self._task.call(act.name, _tool(act.tool), text=act.name))
                case "step":
                    self._oracle.saw(act.name, await self._task.step(act.name, self._step, act.name, act.seconds))
                case "sleep":
                    await self._sleep(act.name, act.seconds or 0.0)
                case "receive":
                    await self._act_on(act, await self._receive(act))
                case "race":
                    await self._act_on(act, await self._race(act))
                case "gather":
                    await self._task.gather(*map(self._do, act.parts))
                case "map" | "children":
                    await self._map(act)
                case "child":
                    await self._spawn(act)

    async def _step(self, text: str, seconds: float) -> float:
        folder = self._task.workspace
        await (outside.write_line(folder, text) if folder else asyncio.sleep(seconds))
        return anyio.current_time()

    async def _sleep(self, name: str, seconds: float) -> None:
        self._oracle.began_to_wait(name)
        await self._task.sleep(name, seconds)
        self._oracle.time_ran_out(name, seconds)

    async def _receive(self, act: Act) -> Any:
        self._oracle.began_to_wait(act.name)
        try:
            return await self._task.receive(act.name, TOPIC, timeout=act.seconds)
        except WaitTimeout:
            self._oracle.time_ran_out(act.name, act.seconds or 0.0)
            return None

    async def _race(self, act: Act) -> Any:
        message = asyncio.ensure_future(self._receive(act._replace(seconds=None)))
        timer = asyncio.ensure_future(self._sleep(f"{act.name} timer", act.seconds or 0.0))
        try:
            done, _ = await asyncio.wait((message, timer), return_when=asyncio.FIRST_COMPLETED)
        finally:
            message.cancel()
            timer.cancel()
            await asyncio.gather(message, timer, return_exceptions=True)
        return (message if message in done else timer).result()

    async def _act_on(self, act: Act, message: Any) -> None:
        self._oracle.received(self._plan.name, act.name, message)
        if act.tool:
            text = act.name + outside.SIDES[message is None]
            await self._do(Act("call", text, act.tool))

    async def _map(self, act: Act) -> None:
        items, failure = [_arguments(each) for each in act.parts], None
        try:
            results = await self._task.map(
                act.name, _tool(act.tool), items, concurrency=act.width, return_exceptions=self._plan.catches
            )
        except BatchFailed as error:
            results, failure = error.results, error
        except OutcomeUnknown:
            return
        for part, result in zip(act.parts, results, strict=True):
            if not isinstance(result, BaseException):
                (self._oracle.saw if act.kind == "map" else self._oracle.saw_answer)(part.name, result)
            elif failure is None:
                self._bear(part.name, result)
        if failure is not None:
            raise failure

    async def _spawn(self, act: Act) -> None:
        child = await self._task.spawn(act.name, _tool(act.tool), **_arguments(act))
        self._oracle.spawned(act.name, child.id)
        if act.joins == "now":
            self._oracle.saw_answer(act.name, await child.result())
        elif act.joins == "last":
            self._to_join.append((act, child))


@program
async def with_files(task: Task, plan: str) -> str:
    return await _Performance(task, plan).give()


@program(files=False)
async def without_files(task: Task, plan: str) -> str:
    return await _Performance(task, plan).give()


@program(approval=True)
async def with_approval(task: Task, plan: str) -> str:
    return await _Performance(task, plan).give()


@program
async def on_schedule(task: Task) -> str:
    return await _Performance(task, current.get().oracle.name_of(task.id)).give()


@program
async def fatal(task: Task, plan: str) -> str:
    await outside.current.get().take_time()
    current.get().strike()
    await anyio.lowlevel.checkpoint()
    return await _Performance(task, plan).give()


def _as_call(act: Act) -> ToolCall:
    if act.kind == "sleep":
        return ToolCall(act.name, SLEEP_TOOL, {"seconds": act.seconds})
    if act.kind == "receive":
        return ToolCall(act.name, RECEIVE_TOOL, {"topic": TOPIC, "timeout_seconds": act.seconds})
    return ToolCall(act.name, act.tool, {"prompt": act.name} if act.tool == AGENT else _arguments(act))


class PlannedModel:
    """Its prompt names its plan. It takes a turn for each act."""

    def __init__(self, chance: random.Random) -> None:
        self._chance = chance

    async def answer(self, request: Request, on_text: OnText) -> Answer:
        await anyio.sleep(0.2 * self._chance.random())
        (prompt, *messages), stage = await request.messages(), current.get()
        plan, turn = stage.plans[str(prompt).split()[0]], request.turn or 1
        results = {call.id: call for reply in messages if isinstance(reply, PastReply) for call in reply.calls}
        for act in plan.single_acts:
            if (call := results.get(act.name)) is not None and not call.error:
                stage.oracle.model_was_told(plan.name, act, call.result)
        if turn > len(plan.acts):
            return Answer(plan.name)
        acts = plan.acts[turn - 1].parts or plan.acts[turn - 1 : turn]
        for act in acts:
            stage.oracle.began_to_wait(act.name)
        return Answer("", [_as_call(act) for act in acts])
