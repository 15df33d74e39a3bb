"""Takes a turn when the lease holder asks for one."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from weakref import WeakValueDictionary

import anyio
from anyio.abc import TaskStatus

from deadreckon.errors import DeadreckonError, ModelError, StoreError, Unavailable
from deadreckon.projections.budget import limit_reached
from deadreckon.projections.task import Task
from deadreckon.runtime.context import Context
from deadreckon.runtime.log import TaskLog
from deadreckon.runtime.ports import Message
from deadreckon.runtime.service import Endpoint, Service
from deadreckon.schemas import events as ev
from deadreckon.schemas.signals import Live
from deadreckon.schemas.values import shorten
from deadreckon.schemas.work import TakeTurn
from deadreckon.services.agent import compaction, prompt, providers, recording
from deadreckon.services.agent.model import Answer, Model, Overflow, Request, Transient

ACTOR = "agent"
TRIES = 5
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 120.0
_LIVE_CHARS = 16_000


def is_due(task: Task, turn: int, rewound_n: int | None = None) -> bool:
    """`rewound_n` is the last rewind that the asker knew of."""
    answered = all(op.told is not None for op in task.batch)
    same_turn = task.turns + 1 == turn and rewound_n in (None, task.rewound_n)
    return (
        task.readable and not task.setup.own_loop and same_turn and answered and not (task.exchange_over or task.paused)
    )


class Agent(Service):
    def __init__(
        self, context: Context, scopes: Sequence[str] = (), open_model: Callable[[str], Model] = providers.open_model
    ) -> None:
        self._context, self._open_model = context, open_model
        self._server = context.server("agent", scopes, TakeTurn, self._handle)
        self._asking = asyncio.Semaphore(context.settings.concurrency)
        self._models: dict[str, Model] = {}
        self._busy: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def run(self, *, task_status: TaskStatus[None] = anyio.TASK_STATUS_IGNORED) -> None:
        await self._server.serve(task_status=task_status)

    @property
    def endpoints(self) -> list[Endpoint]:
        return [self._server.endpoint]

    async def drain(self) -> None:
        await self._server.drain()

    async def _handle(self, request: TakeTurn, _: Message) -> None:
        # A new lease holder asks for the turn that we may still be taking for the old one.
        turnstile = self._busy.setdefault(request.task, asyncio.Lock())
        async with turnstile, self._context.log.open(request.task, fresh=False) as task:
            if task.state.seq < request.seq:
                await task.refresh()
            due = partial(is_due, turn=request.turn, rewound_n=task.state.rewound_n)
            if not due(task.state):
                return
            failure = None
            if reason := limit_reached(task.state):
                failure = ev.TaskFailed("limit", reason)
            else:
                try:
                    await self._take_turn(task, due)
                except (Unavailable, StoreError):
                    raise
                except DeadreckonError as error:
                    failure = ev.TaskFailed("model", shorten(str(error)))
            if failure is not None:
                await task.append(ACTOR, lambda state: failure if due(state) else None)

    async def _take_turn(self, task: TaskLog, due: Callable[[Task], bool]) -> None:
        state, answer = task.state, None
        with task.interrupted_when(lambda state: not due(state)):
            if state.context_tokens > state.setup.compact_at:
                await self._compact(task, "threshold", due)
            while answer is None:
                turn, seen, spec = state.turns + 1, state.n, state.setup.model
                try:
                    answer = await self._ask(state, spec, await prompt.build(self._context, state))
                except Overflow as error:
                    if not await self._compact(task, "overflow", due):
                        raise ModelError(
                            f"{error}. Nothing is left to compact; use a model with more context."
                        ) from error
        while answer is not None and due(state):
            generation = state.generation  # a clean-up that begins meanwhile may take what we store for an orphan
            if (reply := await self._store(task, due, answer, turn, seen, spec)) is not None:
                await task.append(ACTOR, lambda s: reply(s) if due(s) and s.generation == generation else None)  # noqa: B023

    async def _store(
        self, task: TaskLog, due: Callable[[Task], bool], answer: Answer, turn: int, seen: int, spec: str
    ) -> Callable[[Task], ev.ModelReplied] | None:
        """None if it is to be tried again: the answer is paid for, so it waits for a store that is out of order."""
        try:
            return await recording.prepare(self._context, task.state, answer, turn, seen, spec)
        except (StoreError, Unavailable) as error:
            if task.state.lease is None:  # the next holder asks again
                raise
            stalled = ev.TaskStalled("store", shorten(str(error)))
            await task.append(ACTOR, lambda state: stalled if due(state) and not state.stall else None)
            await anyio.sleep(1)
            return None

    async def _compact(self, task: TaskLog, cause: compaction.Cause, due: Callable[[Task], bool]) -> bool:
        if (keep_from := compaction.cut(task.state, overflowed=cause == "overflow")) is None:
            return False
        ask = partial(self._ask, task.state, task.state.setup.model)
        compacted = await compaction.summarize(task.state, keep_from, cause, ask)
        return await task.append(ACTOR, lambda state: compacted if due(state) else None) is not None

    async def _ask(self, task: Task, spec: str, request: Request) -> Answer:
        context = self._context
        if spec not in self._models:
            self._models[spec] = await context.machine.in_thread(partial(self._open_model, spec))

        async def on_text(text: str) -> None:
            if request.turn is not None:
                await context.show_live(task.id, Live(1, "text", shorten(text, _LIVE_CHARS), task.turns + 1))

        tries = 0
        while True:
            try:
                async with self._asking:
                    return await self._models[spec].answer(request, on_text)
            except Transient as error:
                tries += 1
                jitter = 0.5 + context.machine.random_bytes(1)[0] / 510
                pause = max(_FIRST_PAUSE_SECONDS * 2 ** (tries - 1) * jitter, error.retry_after or 0.0)
                if tries == TRIES or pause > _LONGEST_PAUSE_SECONDS:
                    raise ModelError(f"{error} (tried {tries} times)") from error
                await context.show_live(task.id, Live(1, "retry", shorten(f"{error}; trying again in {pause:.1f} s")))
                await anyio.sleep(pause)
